"""The cases of the kernels that have a limit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...catalog.operations import OPERATIONS
from ...catalog.spec import KernelSpec
from ...ops.loss.products import LIMITED_GEMM, SOFTMAX_MOMENTS, SOFTMAX_TERMS
from ..intervals import Interval
from . import fused, gemm
from .case import Case, Draw, Shape, Size, Storage, Tensors

# Rows of `out` are padded to a multiple of this.
PADDING = 8


def _limit(count: int | None, like: Tensor) -> Tensor | None:
    return None if count is None else like.new_full((1,), count, dtype=torch.int32)


@dataclass(frozen=True)
class LimitedCase(Case):
    """Adds the product to `c`. Only the rows below the limit count, or all if it cuts K."""

    axis: str = "m"
    limit: int = 0

    def __call__(self, tensors: Tensors) -> list[Tensor]:
        a, b, out = tensors["a"], tensors["b"], tensors["c"].clone()
        LIMITED_GEMM(out, a, b, None, _limit(self.limit, a), axis=self.axis, alpha=2.0, beta=1.0)
        return [out[: self.limit] if self.axis == "m" else out]

    def value(self, name: str, draw: Draw) -> Tensor:
        x = super().value(name, draw)
        if name == "b" and self.axis == "k":
            x[self.limit :] = 0
        return x

    def randomise(self, tensors: Tensors) -> None:
        super().randomise({name: x for name, x in tensors.items() if name != "b"})


@dataclass(frozen=True)
class SoftmaxCase(fused.FusedCase):
    limit: int | None = None

    def __call__(self, tensors: Tensors) -> list[Tensor]:
        (m, n, *_), a, out = self.size, tensors["a"], None
        if self.wanted:
            out = a.new_empty(m, n + -n % PADDING)
        vectors = {name: tensors[name][:, 0] for name in ("shift", "target")}
        given = {"bias": None, "gain": None} | tensors | vectors
        op = SOFTMAX_MOMENTS if self.wanted else SOFTMAX_TERMS
        sums = op(**given, limit=_limit(self.limit, a), out=out)
        results = sums if out is None else (out[:, :n].contiguous(), *sums)
        return [x[: self.limit] for x in results]

    def shape(self, name: str) -> Shape:
        return (1,) if name in ("scale", "gain") else super().shape(name)

    def value(self, name: str, draw: Draw) -> Tensor:
        if name == "classes":
            return torch.arange(self.size.n, dtype=torch.float32)
        ranges = {"target": (-1, self.size.n), "scale": (2, 2), "gain": (1, 1)}
        if name in ranges:
            return draw(name, self.shape(name), *ranges[name])
        return super().value(name, draw)

    def bounds(self, values: Tensors) -> list[Interval]:
        return [tuple(x[: self.limit] for x in ends) for ends in super().bounds(values)]


def softmax_case(
    op: str, size: Size, storage: Storage, saves: bool, limit: int | None
) -> SoftmaxCase:
    plain = fused.case_of(op, OPERATIONS[op].epilogue, size, storage, saves)
    name = "_softmax_moments" if saves else "_softmax_terms"
    return replace(SoftmaxCase(**vars(plain)), op=name, limit=limit)


def cases_of(spec: KernelSpec) -> Iterator[Case]:
    """With a limit that leaves no work, some of it, and all."""
    storage, (many_waves, unaligned, _, long_k) = Storage.of(spec), gemm.LARGE
    if spec.operation.is_linear:
        axis = str(spec.limited_axis)
        case = LimitedCase(
            "_limited_gemm_", many_waves, ("a", "b", "c"), storage=storage, axis=axis
        )
        for size in (many_waves, unaligned, long_k):
            yield replace(case, size=size, limit=getattr(size, axis) * 2 // 5)
        yield replace(case, limit=getattr(many_waves, axis) + 1)
        yield replace(case, size=long_k, limit=0)
        return
    # Its chain of sums is short enough for a kernel that cannot split K.
    deep = long_k._replace(k=long_k.k // 3)
    for size, saves, limit in (
        (many_waves, True, many_waves.m * 2 // 5),
        (unaligned, True, None),
        (deep, False, deep.m + 1),
        (deep, False, 0),
    ):
        yield softmax_case(spec.op, size, storage, saves, limit)
