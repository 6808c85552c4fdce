"""The SM90 enumerator: instruction shapes x tile multipliers x clusters x schedules."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse, product

from .dtypes import HALF_TYPES, RESULT_TYPES, SCALED_PAIRS, WEIGHT_TYPES
from .epilogues import GROUPED, OPERATIONS
from .geometry import WGMMA_ROWS, geometry
from .layouts import LAYOUTS
from .levels import Level, up_to
from .narrow import BLOCKWISE, GROUPWISE, SCALE_BLOCK, WEIGHT_GROUPS
from .rules import WGMMA_TYPES, why_illegal_kind
from .spec import FAMILIES, HOPPER_SCHEDULES, KernelSpec, Shape

# Each table lists what every level adds to the one before it.
INSTRUCTION_WIDTHS = (
    (128,),
    (256,),
    (64, 32),
    (192, 16, 8),
    (96, 160, 224),
    tuple(n for n in range(48, 256, 16) if n % 32),
    tuple(n for n in range(24, 256, 8) if n % 16),
)
# Instructions in a tile along its 64-row axis, and along K.
TILE_MULTIPLIERS = (((2, 4),), ((1, 4),), ((4, 4), (3, 4)), ((1, 8), (2, 8)), ((3, 8), (4, 8)))
CLUSTERS = (((1, 1), (2, 1)), ((1, 2),), ((2, 2),), ((4, 1), (1, 4)), ((4, 2), (2, 4)))
# Fewer stages cannot hide the latency of a load.
LEAST_STAGES = 3


def why_pruned(spec: KernelSpec) -> str | None:
    """Why a legal kernel is not worth building, or None."""
    if spec.cluster_size > 4:
        return "clusters of 8 leave SMs idle"
    if spec.family == "dsl" and geometry(spec).stages < LEAST_STAGES:
        return "two stages cannot hide the latency of a load"
    if spec.schedule != "decode" and spec.tile[1] < 32:
        return "so narrow a tile reloads `a` for almost no work"
    if spec.gathers and spec.dense_op.endswith("_grad"):
        return "a gradient's rows are in their groups' order already"
    return None


def enumerate_sm90(level: Level, ops: Collection[str] = OPERATIONS) -> Iterator[KernelSpec]:
    kinds = (kind for op in OPERATIONS if op in ops for kind in _kinds(op))
    widths = up_to(INSTRUCTION_WIDTHS, level.instructions)
    multipliers = up_to(TILE_MULTIPLIERS, level.multipliers)
    clusters = up_to(CLUSTERS, level.clusters)
    for kind in filterfalse(why_illegal_kind, kinds):
        tiled = (_tiled(kind, width, *times) for width, times in product(widths, multipliers))
        # No cluster mends a tile, so most of the space is never looked at.
        for spec in level.wanted(tiled, why_pruned):
            clustered = (replace(spec, cluster=(m, n, 1)) for m, n in clusters)
            yield from level.wanted(clustered, why_pruned)


def _kinds(op: str) -> Iterator[KernelSpec]:
    """Specs of `op` that lack only a tile. The rules refuse many of them."""
    operands: Sequence[tuple[str, ...]] = [(dtype, dtype) for dtype in WGMMA_TYPES]
    scalings: list[tuple[Shape | None, bool]] = [(None, False)]
    if op.removeprefix(GROUPED) == "scaled_gemm":
        operands = SCALED_PAIRS
        scalings += [(None, True), (BLOCKWISE, False), (GROUPWISE, False)]
    elif op == "mixed_gemm":
        operands = list(product(HALF_TYPES, WEIGHT_TYPES))
        scalings = [((1, 1, group), False) for group in WEIGHT_GROUPS]
    gatherings = (False, True) if OPERATIONS[op].is_grouped else (False,)
    for family, (a, b), layout, schedule in product(FAMILIES, operands, LAYOUTS, HOPPER_SCHEDULES):
        results = (*HALF_TYPES, "f32") if OPERATIONS[op].is_quantized else RESULT_TYPES[a]
        for out, (scale_block, fast_accum), gathers in product(results, scalings, gatherings):
            kind = KernelSpec(op, family, 90, a, b, out, layout, (1, 1, 1), schedule)
            yield replace(kind, scale_block=scale_block, fast_accum=fast_accum, gathers=gathers)


def _tiled(kind: KernelSpec, width: int, times_m: int, times_k: int) -> KernelSpec:
    is_mixed = kind.op == "mixed_gemm"
    step_k = 256 // kind.operand.bits
    if is_mixed and kind.scale_block:
        # Four steps make the least tile: one group for CUTLASS, and the largest group for us.
        step_k = (kind.scale_block[2] if kind.family == "cutlass" else SCALE_BLOCK) // 4
    rows, depth = WGMMA_ROWS * times_m, step_k * times_k
    # These kernels swap their operands: the tokens are the instruction's width.
    tile = (width, rows, depth) if is_mixed or kind.schedule == "decode" else (rows, width, depth)
    spec = replace(kind, tile=tile)
    if is_mixed and kind.family == "dsl" and geometry(spec).stages < LEAST_STAGES:
        # Half an SM holds too few of these deep tiles, so the block takes more.
        return replace(spec, stages=LEAST_STAGES + 1)
    return spec
