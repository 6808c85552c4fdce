"""Orders the candidates of the kernels that may run a matmul."""

from math import inf
from typing import NamedTuple

from ...catalog.spec import KernelSpec
from ..support import NO_SCHEDULE, why_slower
from .candidates import Candidate, Search
from .long_sums import DRIFTS

# Each kernel that may run, with the reason why it should only if no other can.
Entrants = tuple[tuple[KernelSpec, str | None], ...]

# Once this many kernels have candidates, one tile fits well, so those that need more copies are
# not priced. That makes planning much quicker.
ENOUGH_KERNELS = 12
UNMEASURED = "it needs a copy or a finish, for a gain that was never measured"


class _Entry(NamedTuple):
    """Kernels are priced in the order of the first three fields."""

    is_second: bool
    overhead: float
    floor: float
    spec: KernelSpec
    why_second: str | None


class Ranking(NamedTuple):
    # Best first.
    candidates: list[Candidate]
    # The reason against each kernel that has none.
    rejected: dict[str, str]

    def reasons(self, winner: KernelSpec) -> dict[str, str]:
        """Against every other kernel, nearest first."""
        losers: dict[str, str] = {}
        for each in self.candidates:
            if each.spec is not winner and each.spec.name not in losers:
                losers[each.spec.name] = why_slower(each.seconds, self.candidates[0].seconds)
        return losers | self.rejected


def rank(search: Search, entrants: Entrants, is_complete: bool = True) -> Ranking:
    """Unless it `is_complete`, kernels that cannot be the best are not priced."""
    ranked: list[Candidate] = []
    rejected: dict[str, str] = {}
    overheads: list[float] = []
    has_first_choice, unmeasured_overhead, best = False, inf, inf

    def entry(spec: KernelSpec, why_second: str | None, is_settled: bool) -> _Entry:
        """Copies and finishes are slow to work out, so they are only for kernels that can win."""
        floor = 0 if is_complete or is_settled else search.floor(spec)
        overhead = inf if is_settled or floor > best else search.overhead(spec)
        return _Entry(bool(why_second), overhead, floor, spec, why_second)

    direct = {spec for spec, why_second in entrants if not why_second and search.is_direct(spec)}
    for is_direct in (True, False):
        is_settled = len(overheads) >= ENOUGH_KERNELS
        entries = [entry(x, why, is_settled) for x, why in entrants if (x in direct) == is_direct]
        for _, overhead, floor, spec, why_second in sorted(entries, key=lambda each: each[:3]):
            if has_first_choice and why_second:
                rejected[spec.name] = why_second
            elif len(overheads) >= ENOUGH_KERNELS and overhead > overheads[-1]:
                rejected[spec.name] = "it needs a copy or a finish that many others do not"
            elif overhead > unmeasured_overhead:
                rejected[spec.name] = UNMEASURED
            elif floor > best:
                rejected[spec.name] = "estimated slower, even with its work spread evenly"
                overheads.append(overhead)
            elif found := list(search.candidates(spec)):
                ranked += found
                best = min(best, *(each.seconds for each in found))
                overheads.append(overhead)
                has_first_choice |= not why_second
                unmeasured_overhead = overhead if spec.is_blackwell else unmeasured_overhead
            else:
                rejected[spec.name] = DRIFTS if search.drifts(spec) else NO_SCHEDULE
    order = {spec.name: index for index, (spec, _) in enumerate(entrants)}
    return Ranking(sorted(ranked, key=lambda x: (x.seconds, order[x.spec.name])), rejected)
