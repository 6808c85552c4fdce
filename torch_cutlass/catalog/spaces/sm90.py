"""The SM90 enumerator: instruction shapes x tile multipliers x clusters x schedules."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import product

from ..dtypes import HALF_TYPES, RESULT_TYPES, SCALED_PAIRS, SCALED_RESULTS, WEIGHT_TYPES
from ..geometry import WGMMA_ROWS, geometry
from ..layouts import LAYOUTS
from ..levels import Level, RulesOf, WhyPruned, legal, up_to
from ..operations import GROUPED, OPERATIONS
from ..quantized import BLOCKWISE, GROUPWISE, SCALE_BLOCK, WEIGHT_GROUPS
from ..rule import first_broken
from ..rules import blocking_rules, kind_rules
from ..rules.hopper import WGMMA_TYPES
from ..rules.hopper_variants import ASYNC_BYTES
from ..spec import EXTENDED, FAMILIES, HOPPER_SCHEDULES, K_BLOCKS, KernelSpec, Shape
from ..variants import DIRECT, HALF_SOURCE, HALF_SUMS, TRANSPOSED

# Each table lists what every level adds to the one before it.
# Nothing enters later than it does in CUTLASS's own generator.
INSTRUCTION_WIDTHS = (
    (128,),
    (256,),
    (64, 32, 16, 8),
    (192, 96, 160, 224, *(n for n in range(24, 256, 8) if n % 32 and n > 16)),
)
# Instructions in a tile along its 64-row axis, and along K.
TILE_MULTIPLIERS = (
    ((2, 4),),
    ((1, 4),),
    ((4, 4), (3, 4)),
    ((1, 8), (2, 8)),
    ((3, 8), (4, 8)),
    ((1, 16), (2, 16), (4, 16)),
)
CLUSTERS = (
    ((1, 1), (2, 1), (1, 2)),
    (),
    ((2, 2),),
    ((4, 1), (1, 4)),
    ((4, 2), (2, 4), (8, 1), (1, 8)),
    ((4, 4), (8, 2), (2, 8), (16, 1), (1, 16)),
)
# Fewer stages cannot hide the latency of a load.
LEAST_STAGES = 3
# Shorter pipelines leave shared memory to the epilogue, or to a second block.
SHORT_PIPELINES = (3, 4)


def why_pruned(spec: KernelSpec) -> str | None:
    """Why a legal kernel is not worth building, or None."""
    if spec.cluster_size > 4:
        return "clusters of 8 or more leave SMs idle"
    if spec.family == "dsl" and geometry(spec).stages < LEAST_STAGES:
        return "two stages cannot hide the latency of a load"
    if spec.family == "cutlass" and spec.tile[1] < 32:
        return "so narrow a tile reloads `a` for almost no work"
    if spec.schedule == "swapped" and spec.tile[0] % WGMMA_ROWS:
        return "a wider swapped kernel runs this tile too"
    if spec.gathers and spec.epilogue.reads_matrices:
        return "a gradient's rows are in their groups' order already"
    if DIRECT in spec.traits and not (spec.alignment or spec.schedule == "plain"):
        return "a persistent kernel hides its TMA stores, and not its direct ones"
    return None


def enumerate_sm90(level: Level, ops: Collection[str]) -> Iterator[KernelSpec]:
    for kind in legal_kinds(ops):
        yield from blockings(kind, level)


def legal_kinds(ops: Collection[str]) -> Iterator[KernelSpec]:
    """Specs that lack only a tile and a cluster."""
    kinds = (x for op in OPERATIONS if op in ops for kind in _kinds(op) for x in _variants(kind))
    return legal(kinds, kind_rules)


def blockings(
    kind: KernelSpec, level: Level, rules: RulesOf = blocking_rules, prunes: WhyPruned = why_pruned
) -> Iterator[KernelSpec]:
    widths = up_to(INSTRUCTION_WIDTHS, level.instructions)
    multipliers = up_to(TILE_MULTIPLIERS, level.multipliers)
    clusters = up_to(CLUSTERS, level.clusters)
    tiled = (_tiled(kind, width, *times) for width, times in product(widths, multipliers))
    # No cluster makes an illegal tile legal, so most of the space is never looked at.
    for tile in level.keeps(tiled, rules, prunes):
        for spec in (tile, *(_shortened(tile) if level.varies_stages else ())):
            clustered = (replace(spec, cluster=(m, n, 1)) for m, n in clusters)
            yield from level.keeps(clustered, rules, prunes)


def _shortened(spec: KernelSpec) -> Iterator[KernelSpec]:
    """With fewer stages than it has."""
    for stages in SHORT_PIPELINES:
        if spec.family == "dsl":
            has_more = geometry(spec).stages > stages
        else:
            has_more = not first_broken(blocking_rules(replace(spec, stages=stages + 1)))
        if has_more:
            yield replace(spec, stages=stages)


def _kinds(op: str) -> Iterator[KernelSpec]:
    """The rules refuse many of these."""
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
        results = SCALED_RESULTS if OPERATIONS[op].is_quantized else RESULT_TYPES[a]
        for out, (scale_block, fast_accum), gathers in product(results, scalings, gatherings):
            kind = KernelSpec(op, family, 90, a, b, out, layout, (1, 1, 1), schedule)
            yield replace(kind, scale_block=scale_block, fast_accum=fast_accum, gathers=gathers)


def _variants(kind: KernelSpec) -> Iterator[KernelSpec]:
    if kind.family != "cutlass":
        yield from (replace(kind, traits=traits) for traits in ((), (EXTENDED,), (K_BLOCKS,)))
        return
    alignments = (None, *(size // kind.operand.bytes for size in reversed(ASYNC_BYTES)))
    choices = ((), (DIRECT,), (TRANSPOSED,)), ((), (HALF_SUMS,)), ((), (HALF_SOURCE,))
    combinations = [stores + sums + source for stores, sums, source in product(*choices)]
    for scheduler in (None, "streamk"):
        yield (plain := replace(kind, scheduler=scheduler))
        for alignment, no_source, traits in product(alignments, (False, True), combinations):
            if kind.op == "gemm" and (alignment or no_source or traits):
                yield replace(plain, alignment=alignment, no_source=no_source, traits=traits)


def _tiled(kind: KernelSpec, width: int, times_m: int, times_k: int) -> KernelSpec:
    is_mixed = kind.op == "mixed_gemm"
    step_k = 256 // kind.operand.bits
    if is_mixed and kind.scale_block:
        # Four steps make the least tile: one group for CUTLASS, and the largest group for us.
        step_k = (kind.scale_block[2] if kind.family == "cutlass" else SCALE_BLOCK) // 4
    rows, depth = WGMMA_ROWS * times_m, step_k * times_k
    # These kernels swap their operands: the tokens are the instruction's width.
    tile = (width, rows, depth) if is_mixed or kind.swaps_operands else (rows, width, depth)
    spec = replace(kind, tile=tile)
    if is_mixed and kind.schedule == "decode" and geometry(spec).stages < LEAST_STAGES:
        # Half an SM holds too few of these deep tiles, so the block takes more.
        return replace(spec, stages=LEAST_STAGES + 1)
    return spec
