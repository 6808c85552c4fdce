"""The limits of CUTLASS's rarer Hopper kernels: see catalog/variants.py."""

from ..dtypes import HALF_TYPES
from ..geometry import WARP_GROUP_THREADS
from ..layouts import LAYOUTS
from ..rule import Rules
from ..spec import KernelSpec
from ..variants import DIRECT, HALF_SOURCE, HALF_SUMS, TRAITS, TRANSPOSED, stores_directly

# The bytes that one cp.async may copy. With 16, TMA does it better.
ASYNC_BYTES = (4, 8)
# These kernels do not move registers between their three warp groups.
ASYNC_ACCUMULATORS = 128


def variant_kind(spec: KernelSpec) -> Rules:
    traits, is_gemm = spec.traits, spec.op == "gemm"
    known = tuple(trait for trait in TRAITS if trait in traits)
    yield traits == known, f"the traits must be some of {list(TRAITS)}, in that order"
    yield not spec.dynamic_cluster, "a dynamic cluster needs Blackwell"
    yield spec.scheduler != "dynamic", "a dynamic scheduler needs Blackwell"
    yield (
        is_gemm or not (traits or spec.alignment),
        "only the TMA epilogue takes scales and groups, and only TMA's main loops feed it",
    )
    yield is_gemm or not spec.no_source, f"{spec.op} has no source operand to leave out"
    has_one_loop = spec.ragged or spec.op == "mixed_gemm"
    if spec.schedule == "plain":
        yield not (has_one_loop or spec.scale_block), "groups and block scales are persistent"
    if spec.scheduler:
        yield spec.schedule == "cooperative", "only the cooperative schedule has stream-K"
        yield not has_one_loop, "groups and packed weights have no stream-K"
        yield not spec.alignment, "the cp.async main loop masks its first step, even in mid-K"
        yield TRANSPOSED not in traits, "stream-K clears its locks for the unswapped sizes"
    if spec.alignment:
        is_copied = spec.alignment * spec.operand.bytes in ASYNC_BYTES
        yield is_copied, "with an alignment, cp.async loads 4 or 8 bytes at a time"
        yield spec.dtype_a != "tf32" or spec.layout == "rc", "only TMA's main loop transposes TF32"
        yield DIRECT in traits, "a cp.async main loop takes the direct epilogue"
    is_swapped = spec.dtype_a == "tf32" and spec.layout == "rr"
    yield (
        (TRANSPOSED in traits) == is_swapped and not (is_swapped and DIRECT in traits),
        "row-major TF32 operands are swapped, which the transposed epilogue alone undoes",
    )
    yield HALF_SUMS not in traits or spec.dtype_a == "f16", "only FP16 can be added up in FP16"
    if HALF_SOURCE in traits:
        is_widened = spec.dtype_a in HALF_TYPES and spec.dtype_out == "f32"
        yield is_widened, "a 16-bit source is for 16-bit operands with an FP32 result"
        yield not spec.no_source, "a kernel with no source has no type for it"
    yield (
        not (spec.no_source and stores_directly(spec)),
        "an epilogue with no bias needs its source to take one",
    )


def variant_blocking(spec: KernelSpec) -> Rules:
    (tile_m, tile_n, tile_k), layout = spec.tile, LAYOUTS[spec.layout]
    if spec.dtype_a == "tf32" and spec.layout != "rc":
        yield spec.stages is None, "where it transposes TF32, CUTLASS counts the stages itself"
        yield tile_k == 32, "CUTLASS transposes TF32 in steps of 32 along K"
        yield tile_n in (32, 64, 128, 256), "it does so in a power of two of 32 columns"
    if not spec.alignment:
        return
    yield spec.cluster_size == 1, "cp.async cannot multicast"
    warp_groups = 2 if spec.schedule == "cooperative" else 1
    yield (
        tile_m * tile_n <= ASYNC_ACCUMULATORS * warp_groups * WARP_GROUP_THREADS,
        "the accumulators would spill",
    )
    threads = WARP_GROUP_THREADS * (2 if spec.schedule == "plain" else 1)
    for extent, is_k_major in ((tile_m, layout.a_is_k_major), (tile_n, layout.b_is_k_major)):
        length, rows = (tile_k, extent) if is_k_major else (extent, tile_k)
        across = min(threads, length // spec.alignment)
        yield (
            threads % across
            == length % (across * spec.alignment)
            == rows % (threads // across)
            == 0,
            "the threads that load with cp.async must tile each operand evenly",
        )
