"""The limits of our own Hopper kernels."""

from ..dtypes import HALF_TYPES
from ..geometry import PARTIAL_PADDING, SPARE_REGISTERS, WGMMA_ROWS, geometry, token_step
from ..layouts import LAYOUTS
from ..quantized import BLOCKWISE, SCALE_BLOCK
from ..rule import Rules
from ..spec import EXTENDED, K_BLOCKS, KernelSpec
from .dsl import pipeline

SM_REGISTERS = 1 << 16
EXTENDED_OPS = ("gemm", "gated_gemm", "activation_grad", "gate_grad")


def dsl_kind(spec: KernelSpec) -> Rules:
    is_scaled = spec.dense_op == "scaled_gemm"
    yield is_scaled or spec.dtype_a in HALF_TYPES, "the dsl family multiplies 16-bit operands"
    yield spec.dtype_out in HALF_TYPES, "a dsl kernel takes FP32 output as a run-time argument"
    yield spec.schedule != "plain", "only the cutlass family has the plain schedule"
    yield not spec.alignment, "a dsl kernel loads with TMA"
    yield (
        spec.traits in ((), (EXTENDED,), (K_BLOCKS,)),
        f"a dsl kernel has no traits but {EXTENDED} or {K_BLOCKS}",
    )
    if spec.has_k_blocks:
        yield spec.schedule == "cooperative", "a kernel that takes K in blocks is cooperative"
        yield spec.scale_block != BLOCKWISE, "a weight's gradient has no square blocks"
    if spec.is_extended:
        yield spec.op in EXTENDED_OPS, f"an extended kernel computes one of {list(EXTENDED_OPS)}"
        yield spec.schedule == "cooperative", "an extended kernel is cooperative"
        yield LAYOUTS[spec.layout].a_is_k_major, "an extended kernel's tokens are row-major"
    if spec.dense_op == "mixed_gemm":
        yield spec.swaps_operands, "WGMMA takes only its rows from registers"
    if spec.schedule == "swapped":
        yield not spec.ragged, "a swapped kernel takes no groups"
        yield not (is_scaled and spec.scale_block), "block scales cost too much along its columns"
        yield LAYOUTS[spec.layout].a_is_k_major, "a swapped kernel's tokens are row-major"


def dsl_blocking(spec: KernelSpec) -> Rules:
    if spec.dense_op == "mixed_gemm":
        yield spec.tile[2] % SCALE_BLOCK == 0, "tile K must hold whole groups and packed blocks"
    shape = geometry(spec)
    yield not spec.has_k_blocks or spec.tile[2] == SCALE_BLOCK, "a K step takes a group's block"
    yield (
        spec.scale_block != BLOCKWISE or spec.tile[2] == SCALE_BLOCK,
        "a K step takes one row of the table of scales",
    )
    if spec.promotes:
        yield (
            shape.promoted_columns % 16 == 0 or spec.schedule == "decode",
            "the sums are promoted in pieces of a multiple of 16 columns",
        )
    yield (
        spec.dtype_a != "s8" or shape.mma_columns % 16 == 0 or shape.mma_columns < 32,
        "an integer WGMMA is 8, 24 or a multiple of 16 columns wide",
    )
    yield shape.mma_rows % WGMMA_ROWS == 0, "each warp group takes a multiple of 64 rows"
    yield shape.mma_columns % 8 == 0, "WGMMA's width is a multiple of 8"
    yield (
        shape.accumulator_registers + SPARE_REGISTERS <= shape.math_registers,
        "the accumulators would spill",
    )
    at_launch = SM_REGISTERS // (shape.threads * shape.resident_blocks) // 8 * 8
    yield (
        (shape.promoted_columns or shape.mma_columns) // 2 + SPARE_REGISTERS <= at_launch,
        "one WGMMA's sums must fit the registers that a thread starts with",
    )
    yield from pipeline(spec)
    own = {"decode": _dsl_decode, "swapped": _dsl_swapped}.get(spec.schedule, _dsl_persistent)
    yield from own(spec)


def _dsl_swapped(spec: KernelSpec) -> Rules:
    shape, step = geometry(spec), token_step(spec)
    yield spec.stages is None, "a swapped kernel counts its stages at run time"
    yield spec.tile[0] % step == 0, f"its tokens come in steps of {step}"
    yield shape.strips % spec.epilogue.products == 0, "a warp group takes rows of both weights"
    yield not spec.operation.is_quantized or shape.strips == 1, "a warp group scales 64 rows"
    yield spec.block_columns % (8 * spec.cluster[0]) == 0, "peers load whole 8-row swizzle groups"


def _dsl_persistent(spec: KernelSpec) -> Rules:
    columns = geometry(spec).out_columns
    yield columns % 16 == 0, "stmatrix stores 16 columns at a time"
    yield (
        spec.op != "triangular_gemm"
        or spec.tile[0] * spec.cluster[0] == spec.tile[1] * spec.cluster[1],
        "a cluster's tile of a triangle is square",
    )
    layout = LAYOUTS[spec.layout]
    yield (
        (not layout.a_is_k_major or spec.tile[0] % (8 * spec.cluster[1]) == 0)
        and (not layout.b_is_k_major or columns % (8 * spec.cluster[0]) == 0),
        "each block of a cluster loads whole 8-row swizzle groups",
    )


def _dsl_decode(spec: KernelSpec) -> Rules:
    tokens, weights, _ = spec.tile
    shape = geometry(spec)
    yield (
        spec.scale_block != BLOCKWISE,
        "a thread has two columns of `b`, so GROUPWISE costs no more",
    )
    yield spec.cluster_size == 1, "a decode kernel's cluster is its K split, chosen at run time"
    yield LAYOUTS[spec.layout].a_is_k_major, "a decode kernel's tokens are row-major"
    yield shape.out_columns in (32, 64, 128, 256), "a row of the result must divide the threads"
    yield (
        tokens * (weights + PARTIAL_PADDING) * 4 <= shape.stages * shape.stage_bytes,
        "the partial sums must fit in the drained pipeline",
    )
