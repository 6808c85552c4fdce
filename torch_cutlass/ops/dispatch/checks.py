"""The parts that the ops' argument checks are made of.

Sizes may be symbolic, so nothing here asks more of a size than whether two of them agree.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import ClassVar, NoReturn

import torch
from torch import Tensor

from ...catalog.epilogues.activations import CODES
from ...runtime.dtypes import RESULT_DTYPES

_INT32 = torch.iinfo(torch.int32)


def either(choices: Iterable[object]) -> str:
    return " or ".join(dict.fromkeys(map(repr, choices)))


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape)


def known(condition: bool | torch.SymBool) -> bool:
    """Whether `condition` always holds. A choice made for speed must not guard a compiled graph."""
    if not isinstance(condition, torch.SymBool):
        return bool(condition)
    # Slow to import, but already loaded wherever sizes are symbolic.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


class Checks:
    """Raises errors in the name of one op."""

    # What an error adds when it refuses one of these dtypes.
    remarks: ClassVar[Mapping[torch.dtype, str]] = {}

    def __init__(self, op: str) -> None:
        self.op = op

    def fail(self, message: str) -> NoReturn:
        raise RuntimeError(f"cutlass.{self.op}: {message}")

    def dtype(self, name: str, dtype: torch.dtype, allowed: Collection[torch.dtype]) -> None:
        if dtype not in allowed:
            self.fail(
                f"{name} is {dtype}, but must be {either(allowed)}{self.remarks.get(dtype, '')}"
            )

    def operands(
        self, allowed: Collection[torch.dtype] = RESULT_DTYPES, /, **operands: Tensor
    ) -> torch.dtype:
        """Returns the operands' default result type."""
        (first_name, first), *_ = operands.items()
        self.dtype(first_name, first.dtype, allowed)
        for name, operand in operands.items():
            if operand.dtype != first.dtype:
                self.fail(
                    f"{name} is {operand.dtype} and {first_name} is {first.dtype}; "
                    "cast them to one dtype"
                )
            if operand.dim() == 0:
                self.fail(f"{name} has no axes, but must have at least one")
        return RESULT_DTYPES[first.dtype][0]

    def result_dtype(self, name: str, dtype: torch.dtype, operand: Tensor) -> None:
        allowed = RESULT_DTYPES[operand.dtype]
        if dtype not in allowed:
            self.fail(f"{name} is {dtype}, but {operand.dtype} operands give {either(allowed)}")

    def product(self, a: Tensor, b: Tensor, b_name: str = "b") -> tuple[int, ...]:
        """Returns the shape of `a @ b`."""
        if a.shape[-1] != b.shape[-min(b.dim(), 2)]:
            self.mismatch(a, b, "they must be (..., M, K) and (..., K, N) with one K", b_name)
        columns = b.shape[-1:] if b.dim() > 1 else ()
        return (*self.batch(a, b, b_name), *a.shape[-2:-1], *columns)

    def batch(self, a: Tensor, b: Tensor, b_name: str = "b") -> tuple[int, ...]:
        """Returns the sizes that the axes before their last two broadcast to."""
        sizes: list[int] = []
        for left, right in zip_longest(a.shape[:-2][::-1], b.shape[:-2][::-1], fillvalue=1):
            if not (left == 1) | (right == 1) | (left == right):
                self.mismatch(a, b, "each pair of batch sizes must be equal or hold a 1", b_name)
            sizes.insert(0, left if right == 1 else right)
        return tuple(sizes)

    def mismatch(self, a: Tensor, b: Tensor, reason: str, b_name: str = "b") -> NoReturn:
        self.fail(f"a has shape {shape_of(a)} and {b_name} has shape {shape_of(b)}, but {reason}")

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
        self.dtype(name, addend.dtype, allowed)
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
        if activation not in CODES:
            known = either(name for name in CODES if name)
            self.fail(f"activation is {activation!r}, but must be {known}")
        if activation and not operand.dtype.is_floating_point:
            self.fail(
                f"activation is {activation!r}, but {operand.dtype} operands take none; "
                "apply it to the result, or use floating-point operands"
            )
