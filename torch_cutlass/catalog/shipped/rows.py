"""The notation of the tables of shipped kernels."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from ..dtypes import DTYPES, HALF_TYPES, RESULT_TYPES, SCALED_PAIRS
from ..spec import BLACKWELL_SCHEDULES, KernelSpec, Shape

Types = tuple[str, ...]

ALL_SCALED = tuple((*pair, out) for pair in SCALED_PAIRS for out in HALF_TYPES)
FP8 = tuple(types for types in ALL_SCALED if types[0] != "s8")
E4M3 = tuple(("e4m3", "e4m3", out) for out in HALF_TYPES)
INT8 = tuple(("s8", "s8", out) for out in HALF_TYPES)


@dataclass(frozen=True)
class Row:
    """Every listed tile in every listed layout.

    A tile reads MxN[xK][/cluster M x cluster N][:stages]. K defaults to 128 bytes, and the
    cluster to the least one.
    """

    family: str
    op: str
    layouts: str
    schedule: str
    tiles: str
    # Each is one type for both operands, or those of `a`, `b` and the result.
    dtypes: tuple[str | Types, ...] = HALF_TYPES
    # From here on, the fields are a KernelSpec's.
    scale_block: Shape | None = None
    fast_accum: bool = False
    gathers: bool = False
    scale_type: str | None = None
    scheduler: str | None = None
    dynamic_cluster: bool = False
    no_source: bool = False
    traits: tuple[str, ...] = ()


def _sizes(text: str) -> list[int]:
    return [int(size) for size in text.split("x")]


def expand(row: Row) -> Iterator[KernelSpec]:
    names = list(vars(row))
    options = {name: getattr(row, name) for name in names[names.index("scale_block") :]}
    for types, layout, entry in product(row.dtypes, row.layouts.split(), row.tiles.split()):
        a, b, out = (types, types, RESULT_TYPES[types][0]) if isinstance(types, str) else types
        shapes, _, stages = entry.partition(":")
        tile, _, cluster = shapes.partition("/")
        tile_m, tile_n, tile_k = [*_sizes(tile), 1024 // DTYPES[a].bits][:3]
        cluster_m, cluster_n = _sizes(cluster or ("2x1" if row.schedule == "2sm" else "1x1"))
        yield KernelSpec(
            *(row.op, row.family, 100 if row.schedule in BLACKWELL_SCHEDULES else 90, a, b, out),
            *(layout, (tile_m, tile_n, tile_k), row.schedule, (cluster_m, cluster_n, 1)),
            stages=int(stages) if stages else None,
            **options,
        )
