"""How much of an architecture's space to enumerate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Level:
    """How much of the space to enumerate."""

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


def up_to(table: Sequence[Sequence[T]], level: int) -> list[T]:
    """A table lists what every level adds to the one before it."""
    return [entry for row in table[: level + 1] for entry in row]
