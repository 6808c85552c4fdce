"""All that follows from an epilogue for one call: its check, its values and its problem.

A call's tensors are `a`, `b`, then `b_up` if the epilogue has two products, then its inputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from math import prod

import torch
from torch import Tensor

from ...catalog.dtypes import DTYPES, DType
from ...catalog.epilogues.graph import (
    ACCUMULATOR,
    BYTE_TYPES,
    COLUMN,
    INDEX_TYPES,
    MIRROR,
    OPERAND,
    PAIRS,
    RESULT,
    ROW,
    SCALAR,
    Epilogue,
    Input,
    Output,
)
from ...catalog.epilogues.stages import stages
from ...catalog.operations import CUSTOM, OPERATIONS, shipped_finishes
from ...planner.problem import Problem
from ...planner.views import View
from ...runtime.dtypes import REAL_DTYPES, storage_type, torch_dtype
from ..dense.gemm import GEMM
from ..dispatch.arithmetic import wide_dtype, wide_product
from ..dispatch.checks import Checks, shape_of
from ..dispatch.epilogues import run_epilogue
from ..dispatch.library import Result


@dataclass(frozen=True, eq=False)
class EpilogueCall:
    epilogue: Epilogue
    # The optional outputs to write.
    wanted: tuple[str, ...] = ()
    activation: str | None = None

    def __post_init__(self) -> None:
        ports: tuple[Input | Output, ...] = (*self.epilogue.inputs, *self.epilogue.outputs)
        is_linear = any(port.kind in (SCALAR, MIRROR) for port in ports)
        if is_linear or any(port.is_optional for port in self.epilogue.inputs):
            raise ValueError("no op is derived from scalars, optional inputs or a mirrored output")
        if self.epilogue.products and any(port.kind == PAIRS for port in self.epilogue.inputs):
            raise ValueError("no op is derived from an input of pairs")

    @cached_property
    def operation(self) -> str:
        derived = (name for name, each in OPERATIONS.items() if each.is_derived)
        return next((x for x in derived if OPERATIONS[x].epilogue == self.epilogue), CUSTOM)

    @cached_property
    def is_shipped(self) -> bool:
        """Whether the launcher has its `finish`."""
        return self.epilogue in shipped_finishes()

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Of the call's tensors."""
        operands = ("a", "b", "b_up")[: 1 + max(1, self.epilogue.products)]
        return *operands, *(port.name for port in self.epilogue.inputs)

    @cached_property
    def operand_count(self) -> int:
        return len(self.names) - len(self.epilogue.inputs)

    @cached_property
    def outputs(self) -> list[Output]:
        return [x for x in self.epilogue.outputs if not x.is_optional or x.name in self.wanted]

    def result_type(self, operand: DType) -> DType:
        """The problem's `out_dtype`. A gradient beside fp16 operands needs the range of FP32."""
        if self.epilogue.products:
            is_narrow = stages(self.epilogue).takes_narrow_products
        else:
            is_narrow = operand.name != "f16"
        return operand if is_narrow else DTYPES[operand.accumulator]

    def dtype_of(self, port: Input | Output, operand_dtype: torch.dtype) -> torch.dtype:
        operand = storage_type(operand_dtype)
        named = {OPERAND: operand.name, ACCUMULATOR: operand.accumulator}
        named[RESULT] = self.result_type(operand).name
        return torch_dtype(named.get(port.dtype, port.dtype))

    def check(self, *tensors: Tensor) -> list[Result]:
        checks = Checks(self.operation)
        if len(tensors) != len(self.names):
            checks.fail(f"it takes the tensors {self.names}, but got {len(tensors)}")
        (a, b, *ups), inputs = tensors[: self.operand_count], tensors[self.operand_count :]
        shape = product_shape(checks, a, b)
        for b_up in ups:
            checks.operands(a=a, b_up=b_up)
            checks.exact_shape("b_up", b_up, b.shape, "b's")
        checks.activation(self.activation, a)
        if self.epilogue.has_pairs and shape[-1] % 2:
            checks.fail(f"it pairs neighbouring columns, so N must be even, not {shape[-1]}")
        for port, x in zip(self.epilogue.inputs, inputs, strict=True):
            dtype = self.dtype_of(port, a.dtype)
            checks.dtype(port.name, x.dtype, [dtype, *[torch.bool] * (port.dtype == "u8")])
            full = _input_shape(port, shape)
            sizes = zip(x.shape[::-1], full[::-1], strict=False)
            if x.dim() > len(full) or not all((own == 1) | (own == size) for own, size in sizes):
                checks.fail(
                    f"{port.name} has shape {shape_of(x)}, but must broadcast to {full}, "
                    f"since the product has shape {shape}"
                )
        for output in self.outputs:
            reduced = shape[:-1] if output.kind == ROW else shape[-1:]
            if output.reduction == "max" and any(size == 0 for size in reduced):
                checks.fail(f"the product has shape {shape}, but a maximum needs an element")
        return [Result(output_shape(x, shape), self.dtype_of(x, a.dtype)) for x in self.outputs]

    def reference(self, *tensors: Tensor) -> list[Tensor]:
        """Unrounded, for the CPU."""
        return self._values(wide_product, tensors)

    def unfused(self, *tensors: Tensor) -> list[Tensor]:
        """Unrounded, from our GEMM and PyTorch's ops."""
        return self._values(_wide_gemm, tensors)

    def composed(self, *tensors: Tensor) -> list[Tensor]:
        """The results from ops that have every derivative and transform."""
        pairs = zip(self.check(*tensors), self.unfused(*tensors), strict=True)
        packed = torch.contiguous_format
        return [x.to(result.dtype, memory_format=packed, copy=True) for result, x in pairs]

    def problem(self, *views: View) -> Problem:
        given = dict(zip(self.names, views, strict=True))
        a, b = given.pop("a"), given.pop("b")
        return Problem(
            self.operation,
            a,
            b,
            self.result_type(a.dtype),
            b_up=given.pop("b_up", None),
            inputs=given,
            wanted=self.wanted,
            custom=self.epilogue if self.operation == CUSTOM else None,
            activation=self.activation,
        )

    def products(self, a: Tensor, b: Tensor) -> int:
        """Its multiplications."""
        shape = Checks(self.operation).product(a, b)
        return self.epilogue.products * prod(shape) * a.shape[-1]

    def _values(
        self, multiply: Callable[[Tensor, Tensor], Tensor], tensors: Sequence[Tensor]
    ) -> list[Tensor]:
        (a, *weights), inputs = tensors[: self.operand_count], tensors[self.operand_count :]
        wide = wide_dtype(a.dtype)
        if self.epilogue.products:
            products = [multiply(a, weight) for weight in weights]
        else:
            shape = Checks(self.operation).product(a, weights[0])
            products = [torch.zeros((), dtype=wide, device=a.device).expand(shape)]
        widened = {
            port.name: x.to(torch.int64 if port.dtype in INDEX_TYPES else wide)
            for port, x in zip(self.epilogue.inputs, inputs, strict=True)
        }
        values = run_epilogue(self.epilogue, products, widened, self.activation, self.wanted)
        return [_saturated(x, port.dtype) for port, x in zip(self.outputs, values, strict=True)]


@cache
def call_of(graph: str, wanted: str = "", activation: str | None = None) -> EpilogueCall:
    """From the arguments of `_epilogue`."""
    return EpilogueCall(Epilogue.parse(graph), tuple(wanted.split()), activation)


def product_shape(checks: Checks, a: Tensor, b: Tensor) -> tuple[int, ...]:
    checks.operands(REAL_DTYPES, a=a, b=b)
    if b.dim() < 2:
        checks.fail("b is a vector, but must be (..., K, N); pass b[:, None]")
    return checks.product(a, b)


def output_shape(port: Output, shape: tuple[int, ...]) -> tuple[int, ...]:
    if port.kind == PAIRS:
        return *shape[:-1], shape[-1] // 2
    return {ROW: shape[-1:], COLUMN: shape[:-1]}.get(port.kind, shape)


def _input_shape(port: Input, shape: tuple[int, ...]) -> tuple[int, ...]:
    *rows, n = shape
    if port.kind == ROW:
        return *[1] * len(rows), n
    return *rows, 1 if port.kind == COLUMN else n // 2 if port.kind == PAIRS else n


def _wide_gemm(a: Tensor, b: Tensor) -> Tensor:
    return GEMM(a, b, out_dtype=wide_dtype(a.dtype))


def _saturated(x: Tensor, dtype: str) -> Tensor:
    if dtype not in BYTE_TYPES:
        return x
    if dtype == "s8":
        return x.nan_to_num(0).round().clamp(-128, 127)
    limit = torch.finfo(torch_dtype(dtype)).max
    return x.clamp(-limit, limit)
