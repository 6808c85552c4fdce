"""What the backend did with each product.

The outcomes are kept as Inductor's counters, which its caches store and replay on a hit.
"""

import json
from collections import Counter
from dataclasses import astuple, dataclass

from ..compat import inductor

_PREFIX = "cutlass "


@dataclass(frozen=True)
class Outcome:
    # "forward" or "backward".
    graph: str
    # Such as "addmm bfloat16 (64, 768) @ (768, 3072)".
    product: str
    # None if the product became one of our ops.
    why_left: str | None = None
    # What the op took in, such as "bias" and "gelu".
    fused: tuple[str, ...] = ()
    # What could have been taken in, and why it was not.
    unfused: tuple[str, ...] = ()

    def __str__(self) -> str:
        fate = f"left: {self.why_left}" if self.why_left else "replaced"
        if self.fused:
            fate = f"fused with {', '.join(self.fused)}"
        return "\n        not fused: ".join((f"{self.graph} {self.product}: {fate}", *self.unfused))


@dataclass(frozen=True)
class Report:
    """An outcome for each product. Print it to read it."""

    outcomes: tuple[Outcome, ...]

    @property
    def replaced(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if not outcome.why_left]

    @property
    def fused(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.fused]

    @property
    def left(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.why_left]

    def __str__(self) -> str:
        totals = (
            f"{len(self.replaced)} products replaced, {len(self.fused)} of them fused; "
            f"{len(self.left)} left to Inductor"
        )
        lines = (f"{count:3} x {outcome}" for outcome, count in Counter(self.outcomes).items())
        return "\n".join((totals, *lines))


def compile_report(*, clear: bool = False) -> Report:
    """The products of all graphs that `backend="cutlass"` has compiled, or loaded from a cache.

    A backward graph is compiled when it first runs. With `clear`, the next report starts afresh.
    """
    counters = _counters()
    outcomes = []
    for key in [key for key in counters if key.startswith(_PREFIX)]:
        graph, product, why_left, fused, unfused = json.loads(key.removeprefix(_PREFIX))
        count = counters.pop(key) if clear else counters[key]
        outcomes += count * [Outcome(graph, product, why_left, tuple(fused), tuple(unfused))]
    return Report(tuple(outcomes))


def record(outcome: Outcome) -> None:
    _counters()[_PREFIX + json.dumps(astuple(outcome))] += 1


def _counters() -> Counter[str]:
    counters: Counter[str] = inductor.counters["inductor"]
    return counters
