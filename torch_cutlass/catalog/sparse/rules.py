"""Which 2:4-sparse kernels compile and run, and which of those are worth building."""

from math import gcd

from ..architectures import ARCHITECTURES
from ..dtypes import DTYPES, FP8_TYPES, HALF_TYPES
from ..geometry import WARP_GROUP_THREADS, WGMMA_ROWS
from ..layouts import LAYOUTS
from ..rule import Rules
from ..spec import KernelSpec
from ..variants import HALF_SUMS
from .format import BLOCK_ROWS, FORMATS, RESULTS

OP = "sparse_gemm"
SCHEDULES = ("cooperative", "pingpong", "plain")
# What a math thread has for its sums.
REGISTERS = 208
# As in csrc/kernels/sparse_gemm.cuh, whose barriers and padding take at most these bytes.
MOST_STAGES, BARRIER_BYTES = 16, 2048
# Fewer stages cannot hide the latency of a load.
LEAST_STAGES = 3


def promotes(spec: KernelSpec) -> bool:
    """Whether the sums of each stage are added up outside the tensor cores."""
    return spec.dtype_a in FP8_TYPES and not spec.fast_accum


def meta_bytes(spec: KernelSpec) -> int:
    """The metadata's bytes in one stage."""
    stored = FORMATS[spec.operand.bytes]
    return spec.tile[0] * spec.tile[2] * stored.block_bytes // (BLOCK_ROWS * stored.block_k)


def stage_bytes(spec: KernelSpec) -> tuple[int, int]:
    """A stage's bytes of the sparse operand with its metadata, and of `b`."""
    rows, columns, depth = spec.tile
    size = depth * spec.operand.bytes
    return rows * size // 2 + meta_bytes(spec), columns * size


def kind_rules(spec: KernelSpec) -> Rules:
    """Those that no other tile, cluster or count of stages would satisfy."""
    yield spec.family == "cutlass", "only the cutlass family has sparse kernels"
    yield spec.arch == 90, "the sparse WGMMA exists on sm_90a alone"
    yield spec.schedule in SCHEDULES, f"schedule must be one of {list(SCHEDULES)}"
    yield spec.layout in LAYOUTS, f"layout must be one of {list(LAYOUTS)}"
    pair = (spec.dtype_a, spec.dtype_b)
    yield pair in RESULTS, f"the operands must be one of {list(RESULTS)}"
    yield spec.dtype_out in RESULTS[pair], f"the result must be one of {list(RESULTS[pair])}"
    yield spec.dtype_a in HALF_TYPES or spec.layout == "rc", "WGMMA transposes 16-bit operands only"
    yield not spec.fast_accum or spec.dtype_a in FP8_TYPES, "fast_accum is for FP8"
    yield spec.traits in ((), (HALF_SUMS,)), f"the only trait is {HALF_SUMS}"
    yield (
        not spec.traits or spec.dtype_a == spec.dtype_out == "f16",
        "FP16 sums take f16 operands and give an f16 result",
    )
    yield (
        (spec.warp_tile, spec.instruction, spec.alignment) == (None, None, None),
        "a Hopper kernel's tile implies its warp tile, instruction and alignment",
    )
    yield (
        not (spec.scale_block or spec.scale_type or spec.gathers or spec.no_source),
        "a sparse kernel has no scales, no index and no `c`",
    )
    yield (
        not (spec.scheduler or spec.dynamic_cluster),
        "a sparse kernel's tile scheduler is the static one",
    )


def blocking_rules(spec: KernelSpec) -> Rules:
    rows, columns, depth = spec.tile
    warp_groups = _warp_groups(spec)
    yield rows in (64, 128, 256), "CUTLASS's epilogue takes 64, 128 or 256 rows"
    yield rows >= warp_groups * WGMMA_ROWS, "each warp group takes a multiple of 64 rows"
    yield columns <= 256, "WGMMA is at most 256 columns wide"
    yield columns % 16 == 0, "the epilogue stores 16 columns at a time"
    # CUTLASS orders the metadata in blocks of the tile's K, or of 128 if that is less.
    depths = (128, 256) if spec.operand.bytes == 1 else (FORMATS[spec.operand.bytes].block_k,)
    yield depth in depths, f"only a tile K in {list(depths)} reads the stored metadata"
    yield columns * depth % 1024 == 0, "CuTe slices the stages of `b` at whole swizzle periods only"
    sums = rows * columns // (warp_groups * WARP_GROUP_THREADS)
    # FP16 sums lie two to a register, and the epilogue needs room to widen them.
    registers = sums * 2 if promotes(spec) else sums // 2 + 16 if spec.traits else sums
    yield registers <= REGISTERS, "the accumulators would spill"
    yield spec.stages is None or 2 <= spec.stages <= MOST_STAGES, "a pipeline has 2 to 16 stages"
    yield (spec.stages or 2) <= _stages_that_fit(spec), "the stages do not fit in shared memory"

    along_m, along_n, along_k = spec.cluster
    yield along_k == 1, "a cluster's extent in K is 1"
    yield spec.cluster_size in (1, 2, 4, 8, 16), "a cluster has 1, 2, 4, 8 or 16 blocks"
    # Transposed, `values` is cut along its half of K.
    cut = rows if spec.layout[0] == "r" else depth // 2
    b_cut = columns if spec.layout[1] == "c" else gcd(columns, depth)
    yield (
        cut % (8 * along_n) == 0 and b_cut % (8 * along_m) == 0,
        "each block of a cluster loads whole 8-row swizzle groups",
    )
    yield meta_bytes(spec) >= 128 * along_n, "TMA aligns each block's part of `meta` to 128 bytes"


def why_pruned(spec: KernelSpec) -> str | None:
    """Why a legal kernel is not worth building, or None."""
    if spec.cluster_size > 4:
        return "clusters of 8 or more leave SMs idle"
    if _stages_that_fit(spec) < LEAST_STAGES:
        return "two stages cannot hide the latency of a load"
    if spec.layout[0] == "c":
        return "compress_2to4 makes row-major values"
    return None


def _warp_groups(spec: KernelSpec) -> int:
    """The warp groups that compute one tile together."""
    return 2 if spec.schedule == "cooperative" else 1


def _stages_that_fit(spec: KernelSpec) -> int:
    """A lower bound. The epilogue stages two parts of the result, of up to 32 columns."""
    staging = 2 * _warp_groups(spec) * WGMMA_ROWS * 32 * DTYPES[spec.dtype_out].bytes
    room = ARCHITECTURES[spec.arch].smem_bytes - staging - BARRIER_BYTES
    return room // sum(stage_bytes(spec))
