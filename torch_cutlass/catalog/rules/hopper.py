"""What WGMMA, TMA and clusters ask of both families."""

from ..dtypes import FP8_TYPES, HALF_TYPES
from ..geometry import MAX_CLUSTER
from ..rule import Rules
from ..spec import KernelSpec
from .hopper_cutlass import cutlass_blocking, cutlass_kind
from .hopper_dsl import dsl_blocking, dsl_kind

WGMMA_TYPES = (*HALF_TYPES, "tf32", "s8", "u8")


def hopper_kind(spec: KernelSpec) -> Rules:
    yield spec.arch == 90, "WGMMA exists on sm_90a alone"
    types = (*WGMMA_TYPES, *FP8_TYPES)
    yield spec.dtype_a in types, f"WGMMA multiplies {list(types)}"
    yield (
        (spec.warp_tile, spec.instruction) == (None, None),
        "a Hopper kernel's tile implies its warp tile and instruction",
    )
    yield (
        spec.dtype_a in (*HALF_TYPES, "tf32") or spec.layout == "rc",
        "WGMMA transposes 16-bit operands only, and CUTLASS also TF32",
    )
    yield from dsl_kind(spec) if spec.family == "dsl" else cutlass_kind(spec)


def hopper_blocking(spec: KernelSpec) -> Rules:
    yield spec.tile[1] <= 256, "WGMMA is at most 256 columns wide"
    yield spec.tile[0] <= 256, "a TMA box has at most 256 rows"
    yield spec.tile[2] * spec.operand.bytes % 128 == 0, "tile K must fill a 128-byte swizzle"
    yield spec.cluster[2] == 1, "a cluster's extent in K is chosen at run time, or is 1"
    yield spec.cluster_size in (1, 2, 4, 8, 16), "a cluster has 1, 2, 4, 8 or 16 blocks"
    yield (
        spec.cluster_size <= MAX_CLUSTER or not (spec.family == "dsl" or spec.scheduler),
        "a kernel that may split K must know how many clusters fit, so they must be portable",
    )
    yield spec.stages is None or spec.stages >= 2, "a pipeline needs two stages"
    yield from dsl_blocking(spec) if spec.family == "dsl" else cutlass_blocking(spec)
