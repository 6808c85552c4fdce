"""A case is an op's name and named choices, such as `gemm m=3 dtype=float16 a.offset=1`.

A choice that is left out has its simplest value. So the text replays the case, and deleting words
shrinks it.
"""

import math
import random
from collections.abc import Mapping, Sequence
from typing import TypeVar

Option = TypeVar("Option")
Span = tuple[int, int]

# A child takes so many random cases in a row, of which the last varies the one before it.
RUN = 5
# In one run of so many, each case varies the one before it, and has another M.
TOKEN_RUN_PERIOD = 4
TILE_EDGES = (8, 16, 32, 64, 128, 192, 256)
# The spans of M, N and K, with how often they come. The reference's time limits the large ones.
REGIMES: dict[tuple[Span, Span, Span], float] = {
    ((1, 40), (1, 40), (1, 70)): 20,
    ((1, 270), (1, 270), (1, 300)): 54,
    ((100, 700), (100, 700), (1, 400)): 7,
    ((1, 200), (1, 200), (500, 4000)): 7,  # K splits.
    ((1, 40), (1, 100), (3000, 8000)): 3,
    ((1, 64), (500, 2500), (1, 600)): 3,
    ((1000, 9000), (1, 100), (1, 100)): 2,
    ((250, 520), (250, 520), (600, 1600)): 1.5,
    ((1500, 2400), (1500, 2400), (1, 130)): 0.3,  # Several waves of a whole GPU.
}


def is_token_run(index: int) -> bool:
    return index // RUN % TOKEN_RUN_PERIOD == 0


def word(value: object) -> str:
    return str(value).removeprefix("torch.").replace(" ", "").strip("()")


def written(op: str, choices: Mapping[str, str]) -> str:
    return " ".join([op, *(f"{name}={value}" for name, value in choices.items())])


def parsed(case: str) -> tuple[str, dict[str, str]]:
    op, *words = case.split() or [""]
    if malformed := [each for each in words if "=" not in each]:
        raise ValueError(f"a case is an op and then NAME=VALUE words, not {malformed[0]!r}")
    return op, dict(each.split("=", 1) for each in words)


class Draw:
    """Takes each choice from `given` if that is valid, else from `rng`, else the simplest."""

    def __init__(self, given: Mapping[str, str], rng: random.Random | None = None) -> None:
        self.given, self.rng = given, rng
        self.taken: dict[str, str] = {}
        # Those of `taken` that are not the simplest.
        self.unusual: dict[str, str] = {}
        # Random sizes are multiples of this, or the paths that copy nothing would be rare.
        self.step = rng.choice((1, 1, 1, 8, 16)) if rng else 1

    def pick(self, name: str, options: Sequence[Option], chance: float | None = None) -> Option:
        """The first option is the simplest. `chance` is that of all the others together."""
        by_word = {word(option): option for option in options}
        if self.given.get(name) in by_word:
            value = by_word[self.given[name]]
        elif self.rng and chance is None:
            value = self.rng.choice(options)
        elif self.rng and len(options) > 1 and self.rng.random() < chance:
            value = self.rng.choice(options[1:])
        else:
            value = options[0]
        return self._take(name, value, options[0])

    def flag(self, name: str, chance: float = 0.5) -> bool:
        return self.pick(name, (False, True), chance)

    def text(self, name: str, fresh: str) -> str:
        return self._take(name, self.given.get(name, fresh), "")

    def seed(self, name: str) -> str:
        """A word, since a smaller number would be no simpler."""
        return self.text(name, f"s{self.rng.randrange(10_000)}" if self.rng else "")

    def size(self, name: str, span: Span, least: int = 0, is_stepped: bool = True) -> int:
        """`span` steers only random sizes. None is below `least`."""
        if self.given.get(name, "").isdigit():
            value = int(self.given[name])
        else:
            value = _sample(self.rng, *span, self.step if is_stepped else 1) if self.rng else 1
        return self._take(name, max(value, least), max(1, least))

    def span(self, weights: Mapping[Option, float]) -> Option:
        """Where random sizes come from. It is no part of the case."""
        spans = list(weights)
        return self.rng.choices(spans, list(weights.values()))[0] if self.rng else spans[0]

    def mnk(self) -> tuple[int, int, int]:
        m, n, k = map(self.size, "mnk", self.span(REGIMES))
        return m, n, k

    def _take(self, name: str, value: Option, simplest: object) -> Option:
        assert name not in self.taken, name
        self.taken[name] = word(value)
        if word(value) != word(simplest):
            self.unusual[name] = word(value)
        return value


def _sample(rng: random.Random, low: int, high: int, step: int) -> int:
    roll = rng.random()
    if high <= 1 or (low <= 1 and roll < 0.07):
        return int(roll > 0.012)
    low = max(low, 2)
    size = round(low * (high / low) ** rng.random()) if roll < 0.5 else rng.randint(low, high)
    style, tiles = rng.random(), [tile for tile in TILE_EDGES if tile <= high]
    if style < 0.35 and tiles:
        tile = rng.choice(tiles)
        size = max(1, round(size / tile)) * tile + rng.choice((-1, 0, 0, 1))
    elif style < 0.5:
        while any(size % factor == 0 for factor in range(2, math.isqrt(size) + 1)):
            size += 1
    return size + -size % step
