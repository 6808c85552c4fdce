"""The groups of a matmul, and what can be said of a routing that the host never sees."""

from dataclasses import dataclass
from math import expm1

from .matrices import Matrix

# The workspace that holds the routing table.
TABLE = "table"


@dataclass(frozen=True)
class Grouping:
    # "m" or "k". A ragged N is the ragged M of the transposed product.
    ragged: str
    count: int
    # Each is one row.
    offs: Matrix
    index: Matrix | None = None
    # Each group of `offs` is cut into this many, which `count` counts.
    parts: int = 1


def most_entries(ragged: str, groups: int, extent: int, tile_rows: int) -> int:
    """That a routing table can have after its first, whatever the routing."""
    return groups if ragged == "k" else min(extent, extent // tile_rows + groups)


def filled_groups(groups: int, extent: int) -> float:
    """How many groups are expected not to be empty, if each row picks one at random."""
    return max(1, -groups * expm1(-extent / groups))


def expected_tiles(groups: int, extent: int, tile: int) -> float:
    """Of a group that is not empty. On average it leaves half of its last tile unused."""
    if groups == 1:
        return -(-extent // tile)
    return max(1, extent / filled_groups(groups, extent) / tile + 0.5)
