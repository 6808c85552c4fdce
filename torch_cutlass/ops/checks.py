"""The parts that the ops' argument checks are made of.

Sizes may be symbolic, so nothing here asks more of a size than whether two of them agree.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NoReturn

import torch
from torch import Tensor

from ..catalog.dtypes import DTYPES, RESULT_TYPES
from ..catalog.epilogues import ACTIVATIONS


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES[name].torch_name)
    return dtype


_RESULT_DTYPES = {
    torch_dtype(operand): tuple(map(torch_dtype, results))
    for operand, results in RESULT_TYPES.items()
}
_INT32 = torch.iinfo(torch.int32)


def either(choices: Iterable[object]) -> str:
    return " or ".join(dict.fromkeys(map(repr, choices)))


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape)


def known(condition: bool | torch.SymBool) -> bool:
    """Whether `condition` always holds. A choice made for speed must not guard a compiled graph."""
    if isinstance(condition, bool):
        return condition
    # Slow to import, but already loaded wherever sizes are symbolic.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


@dataclass(frozen=True)
class Checks:
    """Raises errors in the name of one op."""

    op: str

    def fail(self, message: str) -> NoReturn:
        raise RuntimeError(f"cutlass.{self.op}: {message}")

    def operands(self, **operands: Tensor) -> torch.dtype:
        """Returns the operands' default result type."""
        (first_name, first), *_ = operands.items()
        if first.dtype not in _RESULT_DTYPES:
            self.fail(f"{first_name} is {first.dtype}, but must be {either(_RESULT_DTYPES)}")
        for name, operand in operands.items():
            if operand.dtype != first.dtype:
                self.fail(
                    f"{name} is {operand.dtype} and {first_name} is {first.dtype}; "
                    "cast them to one dtype"
                )
            if operand.dim() == 0:
                self.fail(f"{name} has no axes, but must have at least one")
        return _RESULT_DTYPES[first.dtype][0]

    def result_dtype(self, name: str, dtype: torch.dtype, operand: Tensor) -> None:
        allowed = _RESULT_DTYPES[operand.dtype]
        if dtype not in allowed:
            self.fail(f"{name} is {dtype}, but {operand.dtype} operands give {either(allowed)}")

    def product(self, a: Tensor, b: Tensor, b_name: str = "b") -> tuple[int, ...]:
        """Returns the shape of `a @ b`."""

        def mismatch(reason: str) -> NoReturn:
            self.fail(
                f"a has shape {shape_of(a)} and {b_name} has shape {shape_of(b)}, but {reason}"
            )

        if a.shape[-1] != b.shape[-min(b.dim(), 2)]:
            mismatch("they must be (..., M, K) and (..., K, N) with one K")
        batch: list[int] = []
        for left, right in zip_longest(a.shape[:-2][::-1], b.shape[:-2][::-1], fillvalue=1):
            if not (left == 1) | (right == 1) | (left == right):
                mismatch("each pair of batch sizes must be equal or hold a 1")
            batch.insert(0, left if right == 1 else right)
        columns = b.shape[-1:] if b.dim() > 1 else ()
        return (*batch, *a.shape[-2:-1], *columns)

    def exact_shape(self, name: str, tensor: Tensor, shape: Sequence[int], meaning: str) -> None:
        if tensor.dim() != len(shape) or shape_of(tensor) != tuple(shape):
            self.fail(
                f"{name} has shape {shape_of(tensor)}, but must have {meaning}, {tuple(shape)}"
            )

    def addend(
        self,
        name: str,
        addend: Tensor,
        operand: Tensor,
        shape: tuple[int, ...],
        dtype: torch.dtype,
    ) -> None:
        """Checks a tensor that is added to a product of this shape and dtype."""
        allowed = (operand.dtype, dtype) if dtype.is_floating_point else (dtype,)
        if addend.dtype not in allowed:
            self.fail(f"{name} is {addend.dtype}, but must be {either(allowed)}")
        sizes = zip(addend.shape[::-1], shape[::-1], strict=False)
        if addend.dim() > len(shape) or not all((own == 1) | (own == full) for own, full in sizes):
            self.fail(
                f"{name} has shape {shape_of(addend)}, but must broadcast to the result's, {shape}"
            )

    def scalars(self, operand: Tensor, **scalars: float) -> None:
        if operand.dtype.is_floating_point or operand.dtype.is_complex:
            return
        for name, value in scalars.items():
            if not (_INT32.min <= value <= _INT32.max and value == int(value)):
                self.fail(
                    f"{name} is {value}, but with {operand.dtype} operands it must be "
                    "a whole number that fits int32"
                )

    def complex_scalars(self, operand: Tensor, **scalars: complex) -> None:
        for name, value in scalars.items():
            if value.imag and not operand.dtype.is_complex:
                self.fail(f"{name} is {value}, but with {operand.dtype} operands it must be real")

    def activation(self, activation: str | None, operand: Tensor) -> None:
        if activation not in ACTIVATIONS:
            known = either(name for name in ACTIVATIONS if name)
            self.fail(f"activation is {activation!r}, but must be {known}")
        if activation and not operand.dtype.is_floating_point:
            self.fail(
                f"activation is {activation!r}, but {operand.dtype} operands take none; "
                "apply it to the result, or use floating-point operands"
            )

    def backward_product(
        self, a: Tensor, b: Tensor, activation: str, **saved: Tensor
    ) -> tuple[int, ...]:
        """Checks a product whose epilogue reads what a forward pass saved. Returns its shape."""
        self.operands(a=a, b=b, **saved)
        shape = self.product(a, b)
        for name, tensor in saved.items():
            self.exact_shape(name, tensor, shape, "the product's")
        self.activation(activation, a)
        return shape
