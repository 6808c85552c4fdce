"""How much of an architecture's space to enumerate."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from .rule import Rules, first_broken
from .spec import KernelSpec

T = TypeVar("T")
Specs = Iterable[KernelSpec]
RulesOf = Callable[[KernelSpec], Rules]
WhyPruned = Callable[[KernelSpec], str | None]


@dataclass(frozen=True)
class Level:
    instructions: int
    multipliers: int
    clusters: int
    prune: bool
    # Whether tiles also come with fewer stages than fit.
    varies_stages: bool = False

    @classmethod
    def parse(cls, text: str) -> "Level":
        """Digits, from the right: instruction shapes, tile multipliers, clusters, pruning off."""
        digits = "9999" if text == "max" else text
        if not (digits.isascii() and digits.isdigit() and len(digits) <= 4):
            raise ValueError(f"level must be 'default', 'max' or up to four digits, not {text!r}")
        unpruned, clusters, multipliers, instructions = map(int, digits.zfill(4))
        return cls(instructions, multipliers, clusters, not unpruned, unpruned > 1)

    def keeps(self, specs: Specs, rules: RulesOf, why_pruned: WhyPruned) -> Iterator[KernelSpec]:
        return (spec for spec in legal(specs, rules) if not (self.prune and why_pruned(spec)))


def legal(specs: Specs, rules: RulesOf) -> Iterator[KernelSpec]:
    return (spec for spec in specs if first_broken(rules(spec)) is None)


def up_to(table: Sequence[Sequence[T]], level: int) -> list[T]:
    """A table lists what every level adds to the one before it."""
    return [entry for row in table[: level + 1] for entry in row]
