"""How much of K one accumulator may sum, for the error to stay within twice cuBLAS's.

The error grows with the length of that chain, so the limit follows from how finely cuBLAS may
split K. The figures are relative errors on an H200, for terms drawn from [0, 1).

Tensor cores truncate, and lose about 5e-9 for each term of the chain. FP32 rounds to nearest, and
errs by 1.3e-8 * chain / sqrt(K), or by 1.8e-8 * sqrt(chain) on normal data.
"""

from math import floor
from typing import NamedTuple

from ...catalog.dtypes import DType
from ...catalog.spec import KernelSpec
from ..cost.sm80 import is_small_fp32_tile
from ..gpus import Gpu
from ..matrices import ceil_div, round_up
from ..tracing import least, most

DRIFTS = "it cannot split K into parts that are short enough to sum accurately"

# Limits are multiples of this, which aligns any type and is a whole number of most tiles' steps.
CHAIN_STEP = 128
MAX_PARTS, MAX_DOT_PARTS = 4096, 32768
# Parts that are added in turn, not pairwise, are a chain themselves.
MOST_TURNS = 64

# cuBLAS splits K until tiles of about this many results fill the GPU.
PEER_TILE = 192 * 192
# Its chains on tensor cores are no shorter than these. Ours may be longer by the slack.
SHORTEST_CHAIN, SHORTEST_TF32_CHAIN, TENSOR_SLACK = 1024, 400, 1.4
# A chain shorter than this over sqrt(K) errs less than rounding the operands to TF32 does.
TF32_HIDDEN = 40_000
# A chain of this length errs by about a third of half a unit in the result's last place.
HIDDEN_CHAINS = {"f16": 1 << 14, "bf16": 1 << 17}
# cuBLAS may keep a small result off the tensor cores, and it is cheap to split further.
SMALL_WAVES, SMALL_CHAIN = 1 / 16, 1 << 14
# Up to this size, it may keep unaligned 16-bit products with an FP32 result off them too.
UNALIGNED_SIDE = 512

# Before Hopper, tensor cores saturate an integer sum. These chains stay within int32.
UNSATURATED_CHAINS = {"s8": (1 << 17) - CHAIN_STEP, "u8": 1 << 15}

# In FP32 cuBLAS also splits to even out its waves. Our chains take sqrt(K * waves) times the first
# of these, and at least sqrt(K) times the second.
FP32_PER_WAVE, FP32_LEAST = 20, 5
# cuBLAS makes only so many parts. So ours need no more than the larger of the first of these, and
# the second divided by the waves.
FP32_PARTS, FP32_PART_WAVES = 20, 2.4
# cuBLAS adds up thin FP32 products in a tree, and those with a vector in a wider one.
THIN_SIDE, THIN_CHAIN, VECTOR_CHAIN = 32, 96, 64
# The terms in the lower level of csrc/kernels/staged_sums.cuh.
STAGE = 8

# The longest chain of one thread of a matrix-vector product, by whether the matrix runs along K.
GEMV_CHAINS = {True: 192, False: 1024}
# As in csrc/kernels/gemv.cuh, whose threads share K until there are this many.
GEMV_THREADS = 1 << 17


class Sums(NamedTuple):
    """The sums of a batch of products, and the type that they are rounded to."""

    batch: int
    m: int
    n: int
    k: int
    result: DType

    def waves(self, gpu: Gpu, least_side: int) -> float:
        """How many times cuBLAS's tiles would fill the GPU if it did not split K."""
        area = most(self.m, least_side) * most(self.n, least_side)
        return self.batch * most(1, area / PEER_TILE) / gpu.sms


def longest_chain(spec: KernelSpec, sums: Sums, gpu: Gpu) -> int:
    """All of K, if the kernel need not split it."""
    is_rounded = sums.result.bits < 32
    if spec.operand.is_integer and (spec.op, spec.schedule) == ("gemm", "tensorop"):
        return least(sums.k, UNSATURATED_CHAINS[spec.dtype_a])
    if spec.operand.is_integer or sums.k <= CHAIN_STEP:
        return sums.k
    if spec.operand.bits < 16:
        # The others add each block of K in FP32, or are Blackwell's, which were never measured.
        chain = _tensor_chain(sums, gpu, SHORTEST_CHAIN) if spec.fast_accum else sums.k
    elif spec.schedule == "gemv":
        chain = sums.k if is_rounded else _gemv_chunk(spec, sums)
    elif spec.accumulator.name in ("f64", "c128"):
        chain = _tensor_chain(sums, gpu, SHORTEST_CHAIN)
    elif spec.schedule in ("simt", "direct") or (spec.schedule, spec.dtype_a) == ("small", "f32"):
        chain = sums.k if is_rounded else _fp32_chain(spec, sums, gpu)
    elif spec.operand.bits > 16:
        chain = _tensor_chain(sums, gpu, most(SHORTEST_TF32_CHAIN, TF32_HIDDEN / sums.k**0.5))
    else:
        hidden = HIDDEN_CHAINS.get(sums.result.name, 0)
        chain = sums.k if sums.k <= hidden else _tensor_chain(sums, gpu, SHORTEST_CHAIN)
        if hidden < sums.k and is_rounded:
            is_small = sums.waves(gpu, least_side=64) <= SMALL_WAVES
            chain = least(SMALL_CHAIN, hidden) if is_small else most(hidden, chain)
    if chain >= sums.k:
        return sums.k
    parts = MAX_DOT_PARTS if sums.batch * sums.m * sums.n == 1 else MAX_PARTS
    shortest = round_up(ceil_div(sums.k, parts), CHAIN_STEP)
    return most(floor(chain) // CHAIN_STEP * CHAIN_STEP, shortest)


def _tensor_chain(sums: Sums, gpu: Gpu, shortest: float) -> float:
    parts = most(1, floor(1 / sums.waves(gpu, least_side=64)))
    return TENSOR_SLACK * most(shortest, sums.k / parts)


def _fp32_chain(spec: KernelSpec, sums: Sums, gpu: Gpu) -> float:
    stage, waves = STAGE if is_small_fp32_tile(spec) else 1, sums.waves(gpu, least_side=16)
    factor = most(FP32_LEAST, FP32_PER_WAVE * waves**0.5)
    chain = most(factor * (sums.k * stage) ** 0.5, CHAIN_STEP * (2 if stage > 1 else 1))
    side = least(sums.m, sums.n)
    if side <= THIN_SIDE:
        chain = least(chain, stage * (THIN_CHAIN if side > 1 else VECTOR_CHAIN))
        if stage == 1 or sums.m * sums.n == 1:
            return chain
    return most(chain, sums.k / most(FP32_PARTS, FP32_PART_WAVES / waves))


def _gemv_chunk(spec: KernelSpec, sums: Sums) -> float:
    """More parts are more items, each of which then has fewer threads."""
    is_along_k, outputs = spec.layout == "rc", sums.batch * sums.m * sums.n
    items = outputs if is_along_k else ceil_div(outputs, spec.operand.tma_alignment)
    fewest, widest = (32, spec.tile[0]) if is_along_k else (1, 32)
    # cuBLAS shares the terms among about half as many threads.
    chain = least(most(VECTOR_CHAIN, 6 * sums.k * outputs / GEMV_THREADS), GEMV_CHAINS[is_along_k])
    parts = 1
    while sums.k > parts * chain * least(most(fewest, GEMV_THREADS / (parts * items)), widest):
        parts *= 2
    return round_up(ceil_div(sums.k, parts), CHAIN_STEP)
