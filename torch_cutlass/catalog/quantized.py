"""Blocks of scales, and the packed weights of `mixed_gemm`. docs/quantization.md has the format."""

from .dtypes import DTYPES

# The side of a block of scales in `scaled_gemm`. FP8 sums are also promoted to FP32 this often.
SCALE_BLOCK = 128
# What a kernel's `scale_block` can be: rows of `a`, columns of `b` and K that share a scale.
BLOCKWISE = (1, SCALE_BLOCK, SCALE_BLOCK)
GROUPWISE = (1, 1, SCALE_BLOCK)
# Up to this K, no sum of int8 products can overflow int32.
MAX_INTEGER_K = (1 << 17) - 1

# The sizes along K of a weight's quantization groups. One group may also span all of K.
WEIGHT_GROUPS = (32, 64, 128)
# What a weight without zero points has in their place, if not 0.
DEFAULT_ZEROS = {"u4": 8}
PACKED_FORMAT_VERSION = 1
# Each column of a weight is packed in blocks of this size: 16 bytes for each of four lanes.
PACKED_BLOCK_BYTES = 64


def packed_block_k(dtype: str) -> int:
    return PACKED_BLOCK_BYTES * 8 // DTYPES[dtype].bits
