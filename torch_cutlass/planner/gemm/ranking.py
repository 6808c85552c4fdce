"""Orders the candidates of the kernels that may run a matmul."""

from collections.abc import Iterator
from functools import lru_cache
from math import inf
from typing import NamedTuple

from ...catalog.spec import KernelSpec
from ..support import NO_SCHEDULE, why_slower
from .candidates import Candidate, Search
from .long_sums import DRIFTS
from .requirements import requirements

# Each kernel that may run, with the reason why it should only if no other can.
Entrants = tuple[tuple[KernelSpec, str | None], ...]

# Once this many kernels have candidates, one tile fits well, so those that need more copies are
# not priced. That makes planning much quicker.
ENOUGH_KERNELS = 12
CACHED_ENTRANTS = 64
NEEDS_MORE = "it needs a copy or a finish that many others do not"
UNMEASURED = "it needs a copy or a finish, for a gain that was never measured"


class _Kind(NamedTuple):
    """Kernels that need the same copies and finishes."""

    specs: list[KernelSpec]
    names: list[str]
    why_second: str | None


@lru_cache(CACHED_ENTRANTS)
def _sorted_into_kinds(entrants: Entrants) -> tuple[list[_Kind], dict[str, int]]:
    """With each kernel's position, which breaks ties."""
    kinds: dict[object, _Kind] = {}
    for spec, why_second in entrants:
        key = requirements(spec), spec.schedule == "small", why_second
        kind = kinds.setdefault(key, _Kind([], [], why_second))
        kind.specs.append(spec)
        kind.names.append(spec.name)
    return [*kinds.values()], {spec.name: index for index, (spec, _) in enumerate(entrants)}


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


def _entries(search: Search, kind: _Kind, is_complete: bool, best: float) -> Iterator[_Entry]:
    """Copies and finishes are slow to work out, so they are only for kernels that can win."""
    floors = [0.0] * len(kind.specs) if is_complete else search.floors(kind.specs)
    overhead = inf if min(floors) > best else search.overhead(kind.specs[0])
    for spec, floor in zip(kind.specs, floors, strict=True):
        yield _Entry(bool(kind.why_second), overhead, floor, spec, kind.why_second)


def rank(search: Search, entrants: Entrants, is_complete: bool = True) -> Ranking:
    """Unless it `is_complete`, kernels that cannot be the best are not priced."""
    ranked: list[Candidate] = []
    rejected: dict[str, str] = {}
    overheads: list[float] = []
    has_first_choice, unmeasured_overhead, best = False, inf, inf

    kinds, order = _sorted_into_kinds(entrants)
    direct = [not kind.why_second and search.is_direct(kind.specs[0]) for kind in kinds]
    for is_direct in (True, False):
        present = [kind for kind, each in zip(kinds, direct, strict=True) if each == is_direct]
        if len(overheads) >= ENOUGH_KERNELS:
            for kind in present:
                rejected |= dict.fromkeys(kind.names, kind.why_second or NEEDS_MORE)
            break
        entries = (entry for kind in present for entry in _entries(search, kind, is_complete, best))
        for _, overhead, floor, spec, why_second in sorted(entries, key=lambda each: each[:3]):
            if has_first_choice and why_second:
                rejected[spec.name] = why_second
            elif len(overheads) >= ENOUGH_KERNELS and overhead > overheads[-1]:
                rejected[spec.name] = NEEDS_MORE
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
    return Ranking(sorted(ranked, key=lambda x: (x.seconds, order[x.spec.name])), rejected)
