"""The limits of our own Blackwell kernel."""

from math import gcd

from ..dtypes import DTYPES, HALF_TYPES
from ..geometry import geometry
from ..layouts import LAYOUTS
from ..rule import Rules
from ..spec import KernelSpec
from ..tensor_memory import tensor_memory
from .dsl import pipeline


def dsl_kind(spec: KernelSpec) -> Rules:
    yield not spec.promotes, "only the cutlass family applies FP32 scales along K on Blackwell"
    is_linear = spec.operation.is_linear
    yield is_linear or spec.dtype_a in HALF_TYPES, "gates and gradients are for 16-bit operands"
    yield (
        spec.dtype_out != "f32" or spec.dtype_a == "tf32",
        "a dsl kernel takes FP32 output as a run-time argument",
    )
    yield not spec.ragged or spec.dtype_out in HALF_TYPES, "a group's result has 16 bits or FP32"


def dsl_blocking(spec: KernelSpec) -> Rules:
    yield spec.tile[1] >= 32, "a tile is at least 32 columns wide"
    shape = geometry(spec)
    yield shape.out_columns % 16 == 0, "a warp stores 16 columns at a time"
    yield (
        DTYPES[spec.dtype_out].bits > 8 or shape.chunk_columns == 32,
        "a warp stores 32 columns of an 8-bit result at a time",
    )
    layout, blocks, (cluster_m, cluster_n, _) = LAYOUTS[spec.layout], spec.mma_blocks, spec.cluster
    yield from _operand(spec, layout.a_is_k_major, spec.block_rows, cluster_n)
    yield from _operand(
        spec, layout.b_is_k_major, spec.block_columns // blocks, cluster_m // blocks
    )
    yield tensor_memory(spec).buffers > 0, "the sums and their scales do not fit in tensor memory"
    yield from pipeline(spec)


def _operand(spec: KernelSpec, is_k_major: bool, extent: int, peers: int) -> Rules:
    """A block holds `extent` rows of `a`, or columns of each weight."""
    rows = extent if is_k_major else spec.stored_k
    yield rows % (8 * peers) == 0, "each block of a cluster loads whole 8-row swizzle groups"
    yield rows <= 256 * peers, "a TMA box has at most 256 rows"
    if not is_k_major:
        swizzle = gcd(128, extent * spec.operand.bytes)
        yield swizzle >= 32, "a block's part of a transposed operand must fill a 32-byte swizzle"
        yield spec.dtype_a != "tf32" or swizzle == 128, "transposed TF32 takes a 128-byte swizzle"
