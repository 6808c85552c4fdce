"""The cases of the fused operations, derived from their epilogues."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ...catalog.epilogues.definitions.mlp import GATE
from ...catalog.epilogues.graph import COLUMN, INDEX_TYPES, ROW, Epilogue
from ...catalog.epilogues.nodes import PRODUCT, UP_PRODUCT
from ...catalog.operations import CUSTOM
from ...catalog.spec import KernelSpec
from ...ops.fused.epilogue_call import call_of
from ...ops.fused.epilogue_op import EPILOGUE
from ...ops.fused.hidden import RECOMPUTING_GATE_GRAD
from ..intervals import Interval, bounds
from ..operands import laid_out
from ..reference import rounded
from .case import RELU, Case, Draw, Factor, Shape, Size, Storage, Tensors
from .gemm import sizes_of

# Of the operations whose ops are written by hand: the op, and the one with the optional outputs.
_OPS = {
    "gated_gemm": ("gated_gemm", "_gated_gemm_saving"),
    "activation_grad": ("_activation_grad", "_activation_bias_grad"),
    "gate_grad": ("_gate_grad", "_gate_grad"),
    "recomputing_gate_grad": ("_recomputing_gate_grad", "_recomputing_gate_grad"),
}
# The other tensors have the names of their ports.
FACTORS = ("a", "b", "b_up")


@dataclass(frozen=True)
class FusedCase(Case):
    epilogue: Epilogue = GATE
    # The optional outputs.
    wanted: tuple[str, ...] = ()

    def __call__(self, tensors: Tensors) -> list[Tensor]:
        a, b, *others = tensors.values()
        if self.op == "_epilogue":
            settings = (
                self.epilogue.text,
                " ".join(self.wanted),
                dict(self.scalars).get("activation"),
            )
            return list(EPILOGUE(a, b, others, *settings))
        if self.op == "_recomputing_gate_grad":
            pre, form = torch.cat(others, 1), {**dict(self.scalars), "halves": "gate_first"}
            grad, hidden = RECOMPUTING_GATE_GRAD(a, b, pre, **form)
            return [*(x.contiguous() for x in grad.tensor_split(2, 1)), hidden]
        results = getattr(torch.ops.cutlass, self.op)(a, b, *others, **dict(self.scalars))
        return [results] if isinstance(results, Tensor) else list(results)

    def side(self, name: str) -> int | None:
        return min(FACTORS.index(name), 1) if name in FACTORS else None

    def shape(self, name: str) -> Shape:
        if name in FACTORS:
            return super().shape(name)
        (m, n, _, batch), kind = self.size, self.epilogue.ports[name].kind
        return (n,) if kind == ROW else (*batch, m, 1 if kind == COLUMN else n)

    def dtype_of(self, name: str) -> torch.dtype:
        if self.epilogue == GATE:  # No op is derived from it, and all its ports have one type.
            return self.storage.a
        return call_of(self.epilogue.text).dtype_of(self.epilogue.ports[name], self.storage.a)

    def value(self, name: str, draw: Draw) -> Tensor:
        if name in FACTORS:
            return super().value(name, draw)
        limits = {"u8": (0, 1), "s32": (0, 7), "s64": (0, 7)}.get(self.epilogue.ports[name].dtype)
        return draw(name, self.shape(name), *limits or (-3, 3))

    def placed(self, name: str, x: Tensor) -> Tensor:
        return super().placed(name, x) if name in FACTORS else laid_out(x.to(self.dtype_of(name)))

    def bounds(self, values: Tensors) -> list[Interval]:
        """Rounded. The factors may be in any type in which their sums are exact."""
        a, *weights = (values[name] for name in FACTORS if name in values)
        known = {x: (a @ b).double() for x, b in zip((PRODUCT, UP_PRODUCT), weights, strict=False)}
        for port in self.epilogue.inputs:
            known[port.node] = values.get(port.name, a.new_zeros(())).to(
                torch.long if port.dtype in INDEX_TYPES else torch.double
            )
        outputs = [x for x in self.epilogue.outputs if not x.is_optional or x.name in self.wanted]
        results = bounds(outputs, known, self.storage.a, dict(self.scalars).get("activation"))
        pairs = zip(outputs, results, strict=True)
        return [tuple(rounded(x, self.dtype_of(port.name)) for x in ends) for port, ends in pairs]

    def expected(self, device: torch.device) -> list[Interval]:
        return [tuple(x.to(device) for x in ends) for ends in _bounds(self, self.storage.a)]


@cache
def _bounds(case: FusedCase, _: torch.dtype) -> list[Interval]:
    return case.bounds(case.values())


def case_of(
    op: str, epilogue: Epilogue, size: Size, storage: Storage, saves: bool = False
) -> FusedCase:
    """Products lie near 1, where functions bend and nothing overflows.

    It has the optional inputs and outputs if it `saves`.
    """
    size = size.rounded_up(1 + epilogue.has_pairs, "n")
    if op == "recomputing_gate_grad":  # Its op takes only matrices.
        size = size._replace(batch=())
    inputs = (port.name for port in epilogue.inputs if saves or not port.is_optional)
    tensors = (*FACTORS[: 1 + epilogue.products], *inputs)
    factors = Factor(), Factor(unit=2.0 ** -(size.k.bit_length() // 2))
    op = _OPS.get(op, ("_epilogue" if op == CUSTOM else op, "_epilogue"))[saves]
    wanted = tuple(x.name for x in epilogue.outputs if x.is_optional and saves)
    call = op, size, tensors, RELU * epilogue.takes_activation, None, storage, factors
    return FusedCase(*call, epilogue=epilogue, wanted=wanted)


def cases_of(spec: KernelSpec) -> Iterator[Case]:
    for size in sizes_of(spec):
        yield case_of(spec.op, spec.epilogue, size, Storage.of(spec), saves=not size.batch)
