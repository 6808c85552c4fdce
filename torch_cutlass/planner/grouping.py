"""The groups of a grouped GEMM, with bounds and estimates, since the host never sees `offs`."""

from dataclasses import dataclass
from math import e

from .matrices import Matrix
from .tracing import least, most

# The workspace that holds the routing table.
TABLE = "table"


@dataclass(frozen=True)
class Grouping:
    # "m" or "k". A ragged N is the ragged M of the transposed product.
    ragged: str
    count: int
    # Both are matrices of one row.
    offs: Matrix
    index: Matrix | None = None
    # A split of a ragged K cuts each group of `offs` into so many. `count` counts the parts.
    parts: int = 1


def most_entries(ragged: str, groups: int, extent: int, tile_rows: int) -> int:
    """The most entries that a routing table can have after its header, whatever `offs` holds."""
    return groups if ragged == "k" else least(extent, extent // tile_rows + groups)


def filled_groups(groups: int, extent: int) -> float:
    """How many groups are expected not to be empty, if each row picks one at random."""
    return most(1, groups * (1 - e ** (-extent / groups)))


def expected_tiles(groups: int, extent: int, tile: int) -> float:
    """The tiles of a group that is not empty. On average half of its last tile is unused."""
    if groups == 1:
        return -(-extent // tile)
    return most(1, extent / filled_groups(groups, extent) / tile + 0.5)
