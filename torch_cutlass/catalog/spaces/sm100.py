"""The SM100 enumerator: instruction shapes x tile depths x clusters x schedules."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product

from ..dtypes import HALF_TYPES, RESULT_TYPES, SCALED_PAIRS, SCALED_RESULTS
from ..layouts import LAYOUTS
from ..levels import Level, legal, up_to
from ..microscaling import FORMATS
from ..operations import GROUPED, OPERATIONS
from ..quantized import BLOCKWISE, GROUPWISE
from ..rules import blocking_rules, kind_rules
from ..spec import BLACKWELL_SCHEDULES, FAMILIES, SCHEDULERS, KernelSpec, Shape

# The types of `a`, `b` and the result, then `scale_block` and `scale_type`.
Numerics = tuple[str, str, str, Shape | None, str | None]

# What the kernels compute, for one product or for each group, and their types without scales.
DENSE_OPS = (
    *(name for name, x in OPERATIONS.items() if x.pack == "gemm" and not x.has_limit),
    "scaled_gemm",
)
PLAIN_TYPES = (*HALF_TYPES, "tf32", "s8", "u8")

# Each table lists what every level adds to the one before it.
INSTRUCTION_WIDTHS = (
    (128,),
    (256,),
    (64, 32),
    (192,),
    (96, 160, 224),
    tuple(n for n in range(48, 256, 16) if n % 32),
    tuple(n for n in range(40, 256, 8) if n % 16),
)
# The rows of a block, and the bytes of K in its tile.
TILE_MULTIPLIERS = (((128, 128),), ((64, 128),), ((128, 256), (64, 256)))
# These count tiles, so a pair of blocks is one.
CLUSTERS = (
    ((1, 1),),
    ((2, 1), (1, 2)),
    ((2, 2),),
    ((4, 1), (1, 4)),
    ((4, 2), (2, 4)),
    ((4, 4), (8, 1), (1, 8), (8, 2), (2, 8), (16, 1), (1, 16)),
)


def why_pruned(spec: KernelSpec) -> str | None:
    """Why a legal kernel is not worth building, or None."""
    if spec.cluster_size > 4 and not spec.dynamic_cluster:
        return "clusters of 8 leave SMs idle, unless they can fall back"
    if spec.cluster_size <= 2 and spec.dynamic_cluster:
        return "any two SMs that share a TPC form a cluster, so nothing falls back"
    if spec.scheduler == "streamk" and spec.block_rows * spec.tile[1] < 128 * 128:
        return "small tiles fill the last wave without stream-K"
    if spec.promotes and not (spec.scheduler or spec.ragged):
        return "beside the blockwise main loop, CUTLASS's static scheduler spills"
    if spec.op == "gemm" and spec.no_source:
        return "the kernel with `c` serves the same products"
    if spec.operand.bits <= 8 and spec.layout != "rc":
        return "8-bit and 4-bit operands are seldom transposed"
    if spec.gathers and spec.epilogue.reads_matrices:
        return "a gradient's rows are in their groups' order already"
    return None


def enumerate_sm100(level: Level, ops: Collection[str]) -> Iterator[KernelSpec]:
    known = (op for op in OPERATIONS if op in ops and op.removeprefix(GROUPED) in DENSE_OPS)
    kinds = (kind for op in known for kind in _kinds(op))
    widths = up_to(INSTRUCTION_WIDTHS, level.instructions)
    multipliers = up_to(TILE_MULTIPLIERS, level.multipliers)
    clusters = up_to(CLUSTERS, level.clusters)
    for kind in legal(kinds, kind_rules):
        blocks, bits = kind.mma_blocks, kind.operand.bits
        blocked = (
            replace(
                kind, tile=(rows * blocks, width, 8 * depth // bits), cluster=(m * blocks, n, 1)
            )
            for width, (rows, depth), (m, n) in product(widths, multipliers, clusters)
        )
        yield from level.keeps(blocked, blocking_rules, why_pruned)


def _kinds(op: str) -> Iterator[KernelSpec]:
    """Specs of `op` that lack only a tile and a cluster. The rules refuse many of them."""
    for family, (a, b, out, scale_block, scale_type), layout, schedule in product(
        FAMILIES, _numerics(op), LAYOUTS, BLACKWELL_SCHEDULES
    ):
        kind = KernelSpec(op, family, 100, a, b, out, layout, (1, 1, 1), schedule)
        yield from _variants(replace(kind, scale_block=scale_block, scale_type=scale_type))


def _numerics(op: str) -> Iterator[Numerics]:
    if op.removeprefix(GROUPED) != "scaled_gemm":
        for operand in PLAIN_TYPES:
            yield from ((operand, operand, out, None, None) for out in RESULT_TYPES[operand])
        return
    for (a, b), out, block in product(SCALED_PAIRS, SCALED_RESULTS, (None, BLOCKWISE, GROUPWISE)):
        yield a, b, out, block, None
    for found in FORMATS:
        for a, b, out in product(found.elements, found.elements, SCALED_RESULTS):
            yield a, b, out, (1, 1, found.block), found.scale_type


def _variants(kind: KernelSpec) -> Iterator[KernelSpec]:
    """The compile-time options of the kind's family, in every combination."""
    either = (False, True)
    if kind.family == "dsl":
        yield from (replace(kind, gathers=gathers) for gathers in either[: 1 + bool(kind.ragged)])
        return
    sources = either if kind.op == "gemm" else (True,)
    for scheduler, is_dynamic, no_source in product((None, *SCHEDULERS), either, sources):
        yield replace(kind, scheduler=scheduler, dynamic_cluster=is_dynamic, no_source=no_source)
