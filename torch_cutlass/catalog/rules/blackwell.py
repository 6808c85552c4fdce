"""What tcgen05, TMA and clusters ask of both families."""

from ..dtypes import COMPLEX_TYPES
from ..layouts import LAYOUTS
from ..microscaling import ATOM_ROWS
from ..rule import Rules
from ..spec import KernelSpec
from .blackwell_cutlass import cutlass_blocking, cutlass_kind
from .blackwell_dsl import dsl_blocking, dsl_kind

BLOCK_ROWS = (64, 128)
MICROSCALED_WIDTHS = (64, 128, 192, 256)
CLUSTER_SIZES = (1, 2, 4, 8, 16)


def blackwell_kind(spec: KernelSpec) -> Rules:
    yield spec.arch == 100, "tcgen05 exists on sm_100a alone"
    yield spec.dense_op != "mixed_gemm", "tcgen05 reads no packed weight, so a plan expands it"
    yield (
        spec.dtype_a not in ("f32", "f64", *COMPLEX_TYPES),
        "tcgen05 multiplies neither FP32 nor FP64, real or complex",
    )
    yield not spec.traits, "a Blackwell kernel has no traits"
    yield (
        (spec.warp_tile, spec.instruction, spec.alignment) == (None, None, None),
        "a Blackwell kernel's tile implies its warp tile, instruction and alignment",
    )
    yield not spec.fast_accum, "tcgen05 has one way to sum FP8, which serves fast_accum too"
    yield spec.operand.bits >= 8 or spec.layout == "rc", "tcgen05 cannot transpose FP4"
    yield from dsl_kind(spec) if spec.family == "dsl" else cutlass_kind(spec)


def blackwell_blocking(spec: KernelSpec) -> Rules:
    (tile_m, tile_n, tile_k), blocks = spec.tile, spec.mma_blocks
    yield (
        tile_m in (rows * blocks for rows in BLOCK_ROWS),
        "tcgen05 multiplies 64 or 128 rows on one SM, and 128 or 256 on a pair",
    )
    yield tile_n <= 256, "tcgen05 is at most 256 columns wide"
    is_byte_transposed = spec.operand.bits == 8 and not LAYOUTS[spec.layout].b_is_k_major
    step = 8 * blocks * (2 if is_byte_transposed or spec.operand.is_integer else 1)
    yield tile_n % step == 0, f"for these operands tcgen05's width is a multiple of {step}"
    if spec.scale_type:
        yield spec.block_rows == ATOM_ROWS, "an atom of scales covers a block's 128 rows"
        yield (
            tile_n in MICROSCALED_WIDTHS,
            f"a tile must start at half an atom of scales, so N is one of {MICROSCALED_WIDTHS}",
        )
    yield tile_k * spec.operand.bits % 1024 == 0, "tile K must fill a 128-byte swizzle"
    yield spec.cluster[2] == 1, "a cluster's extent in K is 1"
    yield spec.cluster_size in CLUSTER_SIZES, "a cluster has 1, 2, 4, 8 or 16 blocks"
    yield spec.cluster[0] % blocks == 0, "the blocks of a pair are neighbours along M in a cluster"
    yield spec.stages is None or spec.stages >= 2, "a pipeline needs two stages"
    yield from dsl_blocking(spec) if spec.family == "dsl" else cutlass_blocking(spec)
