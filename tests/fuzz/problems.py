"""What each op's file builds: operands, the call, and the right answers."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tests.support import reference

from .bounds import ACTIVATIONS, Arithmetic, Ball, Expected, Formula, answers
from .draws import Draw
from .layouts import Layout, Shape, draw_layout

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32, torch.float64)
COMPLEX = (torch.complex64, torch.complex128)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# The operand that holds the result's gradient.
GRAD = "grad"
# With more inexact terms in a sum, their rounding could hide the loss of one.
MOST_INEXACT_TERMS = 128


@dataclass(frozen=True)
class Operand:
    # In FP64 or complex128.
    values: Tensor
    layout: Layout
    # True where memory holds NaN instead, since the op must not read there.
    unread: Tensor | None = None


@dataclass(frozen=True)
class Problem:
    operands: Mapping[str, Operand]
    # Takes all operands but GRAD by name. Only its first result is differentiated.
    call: Callable[..., Tensor | Sequence[Tensor]]
    # For each result, and then for the gradient of each leaf.
    expect: Callable[[], list[Expected]]
    leaves: Sequence[str] = ()
    # The operand that the op writes.
    written: str | None = None


@dataclass
class Builder:
    draw: Draw
    allows_tf32: bool
    # The CPU takes some arguments that GPUs do not.
    is_reference: bool
    has_microscaling: bool
    operands: dict[str, Operand] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._seed = self.draw.seed("data")

    def generator(self, name: str) -> torch.Generator:
        """Each tensor has its own, and so keeps its values while the others shrink."""
        return torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))

    def integers(
        self, name: str, shape: Shape, low: int, high: int, is_complex: bool = False
    ) -> Tensor:
        shape = (*shape, 2) if is_complex else shape
        x = torch.randint(low, high + 1, shape, generator=self.generator(name), dtype=torch.float64)
        return torch.view_as_complex(x) if is_complex else x

    def add(
        self,
        name: str,
        values: Tensor,
        dtype: torch.dtype,
        order: str = "rows",
        may_repeat: bool = True,
    ) -> Tensor:
        """Returns the values that the operand has, which an axis of stride 0 changes."""
        layout = draw_layout(self.draw, name, tuple(values.shape), dtype, order, may_repeat)
        values = layout.distinct(values).expand(values.shape).contiguous()
        self.operands[name] = Operand(values, layout)
        return values

    def addend(self, name: str, shape: Shape, dtype: torch.dtype, may_repeat: bool = True) -> None:
        values = self.integers(name, shape, -4, 4, dtype.is_complex)
        self.add(name, values, dtype, may_repeat=may_repeat)

    def scales(self, name: str, shape: Shape, dtype: torch.dtype, unit: float = 1) -> Tensor:
        choices = unit * torch.tensor([1, 0.5, 2, -1, -0.5, -2], dtype=torch.float64)
        return self.add(name, choices[self.integers(name, shape, 0, 5).long()], dtype)

    def factors(self, arithmetic: Arithmetic, orders: str, **shapes: Shape) -> None:
        """Adds operands of -1, 0 and 1, but for one that may use more of its type's bits.

        Those would show sums in too narrow a type. With an activation the later operands are
        scaled, so that the products fall where it bends.
        """
        dtype = arithmetic.operand
        fine = self.draw.pick("fine", (None, *shapes), 0 if arithmetic.activation else 0.5)
        for index, ((name, shape), order) in enumerate(
            zip(shapes.items(), orders.split(), strict=True)
        ):
            if not (dtype.is_floating_point or dtype.is_complex):
                values = self.integers(name, shape, torch.iinfo(dtype).min, torch.iinfo(dtype).max)
            else:
                bits = _fine_bits(arithmetic) if name == fine and not arithmetic.activation else 0
                values = self.integers(name, shape, -(2**bits), 2**bits, dtype.is_complex)
                values *= unit_of(arithmetic) if index and arithmetic.activation else 2.0**-bits
            self.add(name, values, dtype, order)

    def spoil(self, name: str, unread: Tensor | bool = True) -> None:
        """Puts NaN where the op must not read, unless that place is also another."""
        operand = self.operands[name]
        is_able = operand.layout.dtype.is_floating_point or operand.layout.dtype.is_complex
        if is_able and (unread is True or not operand.layout.repeats):
            self.operands[name] = Operand(operand.values, operand.layout, torch.as_tensor(unread))

    def spoil_factors(self, alpha: complex, *names: str) -> None:
        if alpha == 0:
            for name in names:
                self.spoil(name)

    def activation(self, chance: float = 0.35) -> str | None:
        return self.draw.pick("activation", (None, *ACTIVATIONS), chance)

    def scalar(self, name: str, dtype: torch.dtype) -> complex:
        fractions = (0.5, -0.25) if dtype.is_floating_point or dtype.is_complex else ()
        imaginary = (1j, 1 - 2j, 2 + 0j) if dtype.is_complex else ()
        return self.draw.pick(name, (1, 0, -1, 2, 3, *fractions, *imaginary), 0.45)

    def broadcast(self, name: str, shape: Shape) -> Shape:
        """A shape that broadcasts to this one."""
        start = self.draw.pick(f"{name}.lacks", range(len(shape) + 1), 0.25)
        ones = self.draw.pick(f"{name}.ones", range(2 ** len(shape[start:])), 0.25)
        return tuple(1 if ones >> axis & 1 else size for axis, size in enumerate(shape[start:]))

    def batches(self, m: int, n: int, k: int) -> tuple[Shape, Shape]:
        """The batch axes of two operands, as many as the reference has time for."""
        room = min(2**24 // max(1, m * n * k), 2**18 // max(1, m * n + m * k + n * k))
        shape = []
        for axis in range(self.draw.pick("batch_axes", (0, 1, 1, 1, 2, 2, 3), 0.3)):
            most = min(room, self.draw.span({4: 6, 300: 3, 80_000: 1}))
            shape.append(self.draw.size(f"batch{axis}", (1, most), is_stepped=False))
            room //= max(1, shape[-1])
        return self.broadcast("a", tuple(shape)), self.broadcast("b", tuple(shape))

    def product(
        self,
        call: Callable[..., Tensor | Sequence[Tensor]],
        formula: Formula,
        arithmetic: Arithmetic,
        shape: Shape,
        differentiable: Sequence[str] = (),
        constants: Mapping[str, Tensor | complex] | None = None,
        also: Sequence[Expected] = (),
        memory_format: torch.memory_format | None = torch.contiguous_format,
        written: str | None = None,
    ) -> Problem:
        """`formula` gets the operands' values and the `constants`. `also` are further results."""
        inputs = {name: operand.values for name, operand in self.operands.items()}
        for name, x in (constants or {}).items():
            wide = torch.complex128 if isinstance(x, complex) else torch.float64
            inputs[name] = x if isinstance(x, Tensor) else torch.tensor(x, dtype=wide)
        leaves = self.leaves(differentiable)
        grad = self._gradient(shape, arithmetic, memory_format) if leaves else None

        def expect() -> list[Expected]:
            result, *gradients = answers(formula, arithmetic, inputs, leaves, grad)
            return [
                Expected("the result", result, arithmetic.result, memory_format),
                *also,
                *(
                    Expected(f"the gradient of {name}", ball, self.operands[name].layout.dtype)
                    for name, ball in zip(leaves, gradients, strict=True)
                ),
            ]

        return Problem(self.operands, call, expect, leaves, written)

    def same_as(self, name: str, what: str) -> Expected:
        operand = self.operands[name]
        return Expected(what, Ball(operand.values), operand.layout.dtype)

    def leaves(self, names: Sequence[str]) -> list[str]:
        dtypes = {name: self.operands[name].layout.dtype for name in names if name in self.operands}
        able = [name for name, dtype in dtypes.items() if dtype in (*FLOATS, *COMPLEX)]
        if not (able and self.draw.flag("backward")):
            return []
        return [name for name in able if not self.draw.flag(f"{name}.frozen", 0.15)]

    def _gradient(
        self, shape: Shape, arithmetic: Arithmetic, memory_format: torch.memory_format | None
    ) -> Tensor:
        values = self.integers(GRAD, shape, -1, 1, arithmetic.result.is_complex)
        if not arithmetic.is_exact and (thinning := arithmetic.longest // MOST_INEXACT_TERMS):
            values *= self.integers("thinning", shape, 0, thinning) == 0
        if arithmetic.is_exact and arithmetic.result == torch.float32 != arithmetic.operand:
            values *= self.draw.pick("grad.size", (1, 2.0**-26, 2.0**17))  # Both are past fp16.
        order = "rows" if memory_format == torch.contiguous_format else "channels_last"
        return self.add(GRAD, values, arithmetic.result, order)


def formula_of(op: str, **keywords: object) -> Formula:
    """For an op that rounds no gradient midway."""
    return lambda _, **tensors: getattr(reference, op)(**tensors, **keywords)


def unit_of(arithmetic: Arithmetic) -> float:
    """A power of two that brings a sum of random signs near to 1."""
    return 2.0 ** -(arithmetic.depth.bit_length() // 2)


def _fine_bits(arithmetic: Arithmetic) -> int:
    """As many as the type holds and as leave each sum exact, with four to spare for the scalars."""
    dtype = arithmetic.operand
    own, of_sums = (
        1 - round(math.log2(torch.finfo(each).eps))
        for each in (dtype, torch.promote_types(dtype, torch.float32))
    )
    terms = arithmetic.longest * (4 if dtype.is_complex else 1)
    return max(0, min(11 if arithmetic.uses_tf32 else own, of_sums - 4 - terms.bit_length()))


def batch_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    padded = ((1,) * (rank - len(shape)) + shape for shape in shapes)
    return tuple(max(sizes) if all(sizes) else 0 for sizes in zip(*padded, strict=True))
