"""The Hopper kernels that a default build compiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from .dtypes import DTYPES, HALF_TYPES, RESULT_TYPES
from .spec import KernelSpec


@dataclass(frozen=True)
class Row:
    """Every listed tile in every listed layout.

    A tile reads MxN[xK][/cluster M x cluster N][:stages]. K defaults to 128 bytes.
    """

    family: str
    op: str
    layouts: str
    schedule: str
    tiles: str
    dtypes: tuple[str, ...] = HALF_TYPES


NARROW_AND_TF32 = ("tf32", "s8", "u8")

ROWS = (
    Row("cutlass", "gemm", "rc rr cr cc", "cooperative", "128x256/2x1"),
    Row("cutlass", "gemm", "rc rr cr cc", "pingpong", "128x128/2x1"),
    Row("cutlass", "gemm", "rc", "cooperative", "128x256/2x1", NARROW_AND_TF32),
    Row("cutlass", "gemm", "rc", "pingpong", "128x128/2x1", NARROW_AND_TF32),
    Row("dsl", "gemm", "rc rr cr cc", "cooperative", "128x256/2x1"),
)


def _sizes(text: str) -> list[int]:
    return [int(size) for size in text.split("x")]


def expand(row: Row) -> Iterator[KernelSpec]:
    for dtype, layout, entry in product(row.dtypes, row.layouts.split(), row.tiles.split()):
        shapes, _, stages = entry.partition(":")
        tile, _, cluster = shapes.partition("/")
        tile_m, tile_n, tile_k = [*_sizes(tile), 128 // DTYPES[dtype].bytes][:3]
        cluster_m, cluster_n = _sizes(cluster or "1x1")
        yield KernelSpec(
            op=row.op,
            family=row.family,
            arch=90,
            dtype_a=dtype,
            dtype_b=dtype,
            dtype_out=RESULT_TYPES[dtype][0],
            layout=layout,
            tile=(tile_m, tile_n, tile_k),
            schedule=row.schedule,
            cluster=(cluster_m, cluster_n, 1),
            stages=int(stages) if stages else None,
        )


def shipped_sm90() -> Iterator[KernelSpec]:
    for row in ROWS:
        yield from expand(row)
