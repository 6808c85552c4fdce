"""The 2:4-sparse kernels: those that ship, all that there are, and their C++."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ..dtypes import DTYPES, FP8_TYPES, HALF_TYPES
from ..geometry import WGMMA_ROWS
from ..layouts import CPP_LAYOUTS, LAYOUTS
from ..levels import Level, up_to
from ..rule import Rules, first_broken
from ..spaces.sm90 import CLUSTERS, INSTRUCTION_WIDTHS, TILE_MULTIPLIERS
from ..spec import KernelSpec
from ..variants import HALF_SUMS
from .format import FORMATS, RESULTS
from .rules import OP, SCHEDULES, blocking_rules, kind_rules, why_pruned

HEADER = "kernels/sparse_gemm.cuh"
BATCHING = (5, 3.2, 0.85)
_SCHEDULE_TAGS = {"cooperative": "Cooperative", "pingpong": "Pingpong", "plain": "SparsePlain"}

# A tile's rows and columns, a cluster's, and the schedule.
Blocking = tuple[int, int, int, int, str]
# A row of the sparse operand costs half the bytes of a column of `b`, so large tiles are tall.
# CUTLASS waits for each stage's MMAs, and only a second warp group can fill that gap.
LARGEST: Blocking = (256, 192, 2, 1, "cooperative")
LARGE: Blocking = (256, 128, 2, 1, "cooperative")
MEDIUM: Blocking = (128, 128, 2, 1, "cooperative")
# For few columns, reading `values` takes the time, and short tiles put more SMs to it.
SMALL: Blocking = (64, 64, 1, 1, "pingpong")
NARROW: Blocking = (64, 16, 1, 1, "pingpong")


def rules(spec: KernelSpec) -> Rules:
    yield from kind_rules(spec)
    yield from blocking_rules(spec)


def blocked(a: str, b: str, layout: str, *shapes: Blocking) -> Iterator[KernelSpec]:
    """With the default result, and the least tile K."""
    depth = FORMATS[DTYPES[a].bytes].block_k
    for rows, columns, along_m, along_n, schedule in shapes:
        tile, cluster = (rows, columns, depth), (along_m, along_n, 1)
        yield KernelSpec(OP, "cutlass", 90, a, b, RESULTS[a, b][0], layout, tile, schedule, cluster)


def shipped(arch: int) -> Iterator[KernelSpec]:
    if arch != 90:
        return
    for half in HALF_TYPES:
        yield from blocked(half, half, "rc", LARGEST, LARGE, MEDIUM, SMALL, NARROW)
        yield from blocked(half, half, "rr", LARGEST, LARGE, SMALL)
        # It also writes the terms of a long sum.
        yield from (replace(spec, dtype_out="f32") for spec in blocked(half, half, "rc", SMALL))
    for a, b in product(FP8_TYPES, FP8_TYPES):
        yield from blocked(a, b, "rc", MEDIUM)
    yield from blocked("e4m3", "e4m3", "rc", SMALL)
    yield from (replace(spec, fast_accum=True) for spec in blocked("e4m3", "e4m3", "rc", LARGE))
    yield from blocked("s8", "s8", "rc", LARGE, SMALL)


def space(arch: int, level: Level) -> Iterator[KernelSpec]:
    for kind in legal_kinds(arch):
        yield from blockings(kind, level)


def blockings(kind: KernelSpec, level: Level) -> Iterator[KernelSpec]:
    def is_wanted(spec: KernelSpec) -> bool:
        return not (first_broken(blocking_rules(spec)) or (level.prune and why_pruned(spec)))

    widths = up_to(INSTRUCTION_WIDTHS, level.instructions)
    multipliers = up_to(TILE_MULTIPLIERS, level.multipliers)
    clusters = up_to(CLUSTERS, level.clusters)
    for width, (times_m, times_k) in product(widths, multipliers):
        # The multipliers count dense instructions, which take 32 bytes of K.
        tile = (WGMMA_ROWS * times_m, width, 32 // kind.operand.bytes * times_k)
        # No cluster makes an illegal tile legal.
        if is_wanted(spec := replace(kind, tile=tile)):
            yield from filter(is_wanted, (replace(spec, cluster=(m, n, 1)) for m, n in clusters))


def legal_kinds(arch: int) -> Iterator[KernelSpec]:
    """Legal specs that lack only a tile."""
    variants = ((False, ()), (True, ()), (False, (HALF_SUMS,)))
    for (a, b), layout, schedule in product(RESULTS, LAYOUTS, SCHEDULES):
        for out, (fast_accum, traits) in product(RESULTS[a, b], variants):
            kind = KernelSpec(OP, "cutlass", arch, a, b, out, layout, (1, 1, 1), schedule)
            kind = replace(kind, fast_accum=fast_accum, traits=traits)
            if not first_broken(kind_rules(kind)):
                yield kind


def instance(spec: KernelSpec) -> str:
    layout_a, layout_b = (CPP_LAYOUTS[letter] for letter in spec.layout)
    accumulator = DTYPES["f16"] if HALF_SUMS in spec.traits else spec.accumulator
    arguments = (
        *(spec.operand.cpp, layout_a, DTYPES[spec.dtype_b].cpp, layout_b),
        *(DTYPES[spec.dtype_out].cpp, accumulator.cpp, str(spec.fast_accum).lower()),
        FORMATS[spec.operand.bytes].block_k,
        *(f"tc::Shape<{', '.join(map(str, shape))}>" for shape in (spec.tile, spec.cluster)),
        f"tc::{_SCHEDULE_TAGS[spec.schedule]}",
        spec.stages or 0,
    )
    return f"tc::Sm90SparseGemm<{', '.join(map(str, arguments))}>"
