"""An op's axes, written as for `torch.einsum`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from ...compat import OpOverload, schema_of
from .microscaling import values_per_element

# A letter, or the place of a batch axis counted from the last one, which is -1.
Label = str | int
Labels = tuple[Label, ...]
_UNNAMED = "_"


class Pattern(NamedTuple):
    has_batch: bool
    letters: tuple[str, ...]

    @classmethod
    def parse(cls, term: str) -> "Pattern":
        return cls("..." in term, tuple(term.lstrip("+*.")))

    def named_sizes(self, shape: Sequence[int]) -> Sequence[int]:
        return shape[: len(self.letters)] if self.letters[-1:] == (_UNNAMED,) else shape

    def labels(self, batch_rank: int, without: Sequence[str] = ()) -> Labels:
        batch = range(-batch_rank, 0) if self.has_batch else ()
        return (*batch, *(letter for letter in self.letters if letter not in without))


@dataclass(frozen=True)
class LabelledCall:
    """The label of each axis of the tensors in one call."""

    operands: dict[str, Labels]
    results: list[Labels]
    sizes: dict[Label, int]
    batch_rank: int


class Axes:
    """Reads an equation such as "...mk, ...kn, +n -> ...mn": a term for each tensor and result.

    "..." is any number of batch axes, which broadcast. The *factors* are the arguments with a
    letter that the first result lacks: the first factor is multiplied by each of the others, and
    a factor that is a vector has that letter alone, as in `torch.matmul`. "+" marks an *addend*,
    which is broadcast and added to the product. An op that writes in place lists no result.

    Quantized ops need more. A capital letter counts blocks of the small letter's axis, and a last
    "_" is one or more axes that nothing else has. "*" marks a *scale*, which is no factor, repeats
    along an axis of size 1, and may be one value of any rank. A letter that no argument has names
    an `int` argument.
    """

    def __init__(self, op: OpOverload, equation: str, activated: bool) -> None:
        operands, results = (side.replace(",", " ").split() for side in equation.split("->"))
        tensors = [x for x in schema_of(op).arguments if "Tensor" in str(x.type)]
        terms = dict(zip((x.name for x in tensors), operands, strict=True))
        self.op = op
        self.activated = activated
        self.operands = {name: Pattern.parse(term) for name, term in terms.items()}
        self.results = [Pattern.parse(term) for term in results]
        self.addends = [name for name, term in terms.items() if term.startswith("+")]
        self.scales = [name for name, term in terms.items() if term.startswith("*")]
        self.quantized = [name for name, term in terms.items() if term != term.lower()]
        self.written = [x.name for x in tensors if x.is_write]
        self.product = self.results[0] if results else self.operands[self.written[0]]
        self.factors = [
            name
            for name, pattern in self.operands.items()
            if name not in self.scales and not set(pattern.letters) <= set(self.product.letters)
        ]

    def products(self, arguments: Mapping[str, Any]) -> int:
        """How many multiplications a call makes."""
        packing = values_per_element(arguments[self.factors[0]].dtype)
        return packing * prod(self.label(arguments).sizes.values()) * (len(self.factors) - 1)

    def label(self, arguments: Mapping[str, Any]) -> LabelledCall:
        """Takes arguments that pass the op's check. Of a tensor it needs only the `shape`."""
        shapes = {
            name: pattern.named_sizes(arguments[name].shape)
            for name, pattern in self.operands.items()
            if arguments[name] is not None
        }
        dropped = [
            letter
            for name in self.factors
            for letter in self.operands[name].letters
            if len(shapes[name]) == 1 and letter in self.product.letters
        ]
        batch_rank = max(
            len(shape) - len(self.operands[name].labels(0, dropped))
            for name, shape in shapes.items()
            if name not in self.scales
        )
        operands: dict[str, Labels] = {}
        sizes: dict[Label, int] = {}
        for name, shape in shapes.items():
            labels = self.operands[name].labels(batch_rank, dropped)
            if name in self.scales and len(shape) != len(labels):
                labels = len(shape) * (_UNNAMED,)
            operands[name] = labels[len(labels) - len(shape) :]
            for label, size in zip(operands[name], shape, strict=True):
                is_whole = isinstance(label, int) or label.islower()
                if is_whole and (label not in sizes or sizes[label] == 1):
                    sizes[label] = size
        results = [pattern.labels(batch_rank, dropped) for pattern in self.results]
        for letter in self.product.letters:
            if letter not in sizes and letter not in dropped:
                sizes[letter] = arguments[letter]
        return LabelledCall(operands, results, sizes, batch_rank)
