"""The cases of extended kernels: those of their plain twins, with K cut in two."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...catalog.spec import KernelSpec
from ...ops.dense.extended_gemm import EXTENDED_GEMM
from ...ops.fused.hidden import HIDDEN, HIDDEN_GRAD
from ..intervals import Interval
from .case import RELU, Case, Size, Storage, Tensors
from .fused import case_of
from .gemm import sizes_of


@dataclass(frozen=True)
class ExtendedCase(Case):
    whole: Case = field(kw_only=True)
    depth: int = 0

    def __str__(self) -> str:
        return f"{self.whole}, with {self.depth} of K in an extension"

    def operands(self, device: torch.device) -> Tensors:
        return self.whole.operands(device)

    def expected(self, device: torch.device) -> list[Interval]:
        return self.whole.expected(device)

    def __call__(self, tensors: Tensors) -> list[Tensor]:
        k, get = self.size.k - self.depth, tensors.get
        (a, a2), (b, b2) = (tensors[x].tensor_split([k], i) for x, i in (("a", 1), ("b", 0)))
        if self.op == "gemm":
            return [EXTENDED_GEMM(a, b, a2, b2, get("bias"), get("c"))]
        if self.op == "_gemm_saving":
            return list(HIDDEN(a, b, None, get("bias"), a2, b2, activation="relu"))
        if self.op == "activation_grad":
            return [HIDDEN_GRAD(a, b, tensors["pre"], a2, b2, activation="relu")]
        settings = {"activation": "relu", "halves": "gate_first"}
        if self.op == "gate_grad":
            pre = torch.cat([tensors["pre"], tensors["pre_up"]], 1)
            return list(HIDDEN_GRAD(a, b, pre, a2, b2, **settings).chunk(2, 1))
        b_up, b2_up = tensors["b_up"].tensor_split([k])
        bias = torch.cat([tensors["bias"], tensors["bias_up"]])
        hidden, pre = HIDDEN(a, b, b_up, bias, a2, torch.cat([b2, b2_up], 1), **settings)
        return [hidden, *pre.chunk(2, 1)]


def _whole_cases(spec: KernelSpec, size: Size) -> Iterator[tuple[str, Case]]:
    storage = Storage.of(spec)
    if spec.op != "gemm":
        yield spec.op, case_of(spec.op, spec.epilogue, size, storage, spec.op == "gated_gemm")
        return
    everything = ("a", "b", "bias", "c")
    yield "gemm", Case("gemm", size, everything, storage=storage)
    wide = storage._replace(addend=torch.float32)
    yield "gemm", Case("gemm", size, everything, out_dtype="f32", storage=wide)
    yield "_gemm_saving", Case("_gemm_saving", size, everything[:3], RELU, storage=storage)


def cases_of(spec: KernelSpec) -> Iterator[Case]:
    waves, unaligned, _, long_k = sizes_of(spec)
    # The extension is a part of one step, ends off 16 bytes, and holds whole parts of a split K.
    for size, depth in ((waves, 16), (unaligned, unaligned.k // 2), (long_k, long_k.k // 24 * 8)):
        for op, whole in _whole_cases(spec, size):
            yield ExtendedCase(op, size, whole=whole, depth=depth)
