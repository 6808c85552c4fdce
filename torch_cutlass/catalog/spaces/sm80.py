"""The enumerator of SM80-style kernels: instructions x warp tiles x warps x stages x alignments."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product

from ..dtypes import COMPLEX_TYPES, DTYPES, HALF_TYPES, RESULT_TYPES
from ..layouts import LAYOUTS
from ..levels import Level, up_to
from ..rules.sm80 import (
    DP4A,
    GEMV_TYPES,
    TENSOR_OP_TRAITS,
    WARP_INSTRUCTIONS,
    WARP_THREADS,
    alignments_of,
    sm80_style,
    thread_tile,
)
from ..shipped.sm80 import TMA_ARCHS, Blocking, shipped_sm80_style
from ..spec import KernelSpec

# Each table lists what every level adds to the one before it. The first digit of a level adds
# the sides of a warp's tile, and older instructions from OLDER_INSTRUCTIONS on.
WARP_SIDES = ((64, 32), (16,))
OLDER_INSTRUCTIONS = 2
# The second adds warps along M and N.
WARP_GRIDS = (((2, 2), (4, 2)), ((2, 4),), ((4, 1), (1, 4)), ((2, 1), (1, 2)))
# These kernels have no clusters, so the third adds stages, and as many reduced alignments.
STAGES = ((2, 3), (4,), (5,), (6,))
# Threads, by 1, by loads in flight. The second digit adds them.
GEMV_TILES = (((256, 1, 4), (256, 1, 8)), ((128, 1, 4), (128, 1, 8)), ((512, 1, 2), (512, 1, 4)))
TMA_TYPES = (*HALF_TYPES, "tf32", "s8", "u8")
# With fewer multiply-adds for each value that it loads, a thread waits for shared memory.
LEAST_SIMT_REUSE = 2


def why_pruned(spec: KernelSpec) -> str | None:
    """Why a legal kernel is not worth building, or None."""
    if spec.warp_tile is None:
        return None
    if spec.schedule == "simt":
        down, across = thread_tile(spec.warp_tile)
        if down * across < LEAST_SIMT_REUSE * (down + across):
            return "so small a thread tile waits for shared memory"
        if _has_tensor_cores(spec.dtype_a, spec.arch):
            return "the tensor cores multiply this type"
    elif spec.warp_tile[0] * spec.warp_tile[1] * spec.accumulator.bytes < 128 * WARP_THREADS:
        return "so small a warp tile waits for shared memory"
    could_be_deep = spec.arch >= 80 and spec.operand_alignment * spec.operand.bytes >= 4
    if spec.stages == 2 and could_be_deep and spec.instruction != DP4A:
        return "two stages cannot use cp.async"
    return None


def _has_tensor_cores(dtype: str, arch: int) -> bool:
    """Whether the tensor cores multiply this type with no loss of accuracy."""
    is_exact = () in TENSOR_OP_TRAITS.get(dtype, ((),))
    instructions = WARP_INSTRUCTIONS.get(("tensorop", dtype), {})
    return is_exact and any(since <= arch for since in instructions.values())


def enumerate_sm80_style(
    arch: int, level: Level | None, ops: Collection[str]
) -> Iterator[KernelSpec]:
    """The kernels of a default build, and then those that `level` adds."""
    shipped = dict.fromkeys(spec for spec in shipped_sm80_style(arch) if spec.op in ops)
    yield from shipped
    if level is None:
        return
    for dtype in RESULT_TYPES:
        op = "complex_gemm" if dtype in COMPLEX_TYPES else "gemm"
        if op in ops and not (arch in TMA_ARCHS and dtype in TMA_TYPES):
            specs = level.keeps(_space(op, arch, dtype, level), sm80_style, why_pruned)
            yield from (spec for spec in specs if spec not in shipped)


def _space(op: str, arch: int, dtype: str, level: Level) -> Iterator[KernelSpec]:
    """The rules refuse many of these."""
    for kind in _kinds(op, arch, dtype, level):
        for tiled in _tiles(kind, level):
            alignments = alignments_of(tiled)[: 1 + level.clusters]
            for stages, alignment in product(up_to(STAGES, level.clusters), alignments):
                yield replace(tiled, stages=stages, alignment=alignment)
    if dtype in GEMV_TYPES:
        for tile, out in product(up_to(GEMV_TILES, level.multipliers), RESULT_TYPES[dtype]):
            yield from Blocking((dtype,), "gemv", tile, layouts="rc cr", dtype_out=out).specs(arch)


def _kinds(op: str, arch: int, dtype: str, level: Level) -> Iterator[KernelSpec]:
    """Specs that lack only their tiles, stages and alignment."""
    layouts = ("rc",) if DTYPES[dtype].is_integer else LAYOUTS
    for schedule in ("tensorop", "simt"):
        choices = WARP_INSTRUCTIONS.get((schedule, dtype), {})
        known = sorted((shape for shape, since in choices.items() if since <= arch), reverse=True)
        instructions = known if level.instructions >= OLDER_INSTRUCTIONS else known[:1]
        variants = TENSOR_OP_TRAITS.get(dtype, ((),)) if schedule == "tensorop" else ((),)
        for instruction, traits, out, layout in product(
            instructions, variants, RESULT_TYPES[dtype], layouts
        ):
            kind = KernelSpec(op, "cutlass", arch, dtype, dtype, out, layout, (1, 1, 1), schedule)
            yield replace(kind, instruction=instruction, traits=traits)


def _tiles(kind: KernelSpec, level: Level) -> Iterator[KernelSpec]:
    bits = kind.operand.bits
    # Wide sums fill the registers sooner.
    sides = up_to(WARP_SIDES, level.instructions + (kind.accumulator.bits > 64))
    if kind.schedule == "simt":
        depths = [32 if kind.instruction == DP4A else 8]
    else:
        depths = [line // bits for line in (512, 1024, 2048) if line // bits >= 8][:2]
    grids = up_to(WARP_GRIDS, level.multipliers)
    for rows, columns, (down, across), depth in product(sides, sides, grids, depths):
        tile = (rows * down, columns * across, depth)
        yield replace(kind, tile=tile, warp_tile=(rows, columns, depth))
