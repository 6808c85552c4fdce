"""What the rules, the enumerator and the planner all know of convolution kernels."""

from dataclasses import dataclass

from ..architectures import ARCHITECTURES
from ..spec import KernelSpec, Shape

QUANTIZED = "quantized_conv2d"
# Each pass, which is a spec's first trait, and the layout of its GEMM.
PASSES = {"fprop": "rc", "dgrad": "rr", "wgrad": "cr"}
# The schedule that gives each sum a thread.
DIRECT = "direct"
# Hopper's kernels load boxes of so many channels.
BOX = 64
# Eight warps' staging memory, and the barriers.
HOPPER_RESERVED_BYTES = 8 * 16 * 144 + 512
MOST_STAGES = 12


@dataclass(frozen=True)
class WarpLevel:
    """How SM80-style kernels multiply a type."""

    schedule: str
    instruction: Shape
    # Elements in each load.
    alignment: int
    # The K of tiles that CUTLASS has shared-memory layouts for.
    depths: tuple[int, ...]
    # The trait of the interleaved layout, and its run of channels.
    interleaved: tuple[str, int] | None = None


WARP_LEVELS = {
    "bf16": WarpLevel("tensorop", (16, 8, 16), 8, (32, 64)),
    "f16": WarpLevel("tensorop", (16, 8, 16), 8, (32, 64)),
    "f32": WarpLevel("simt", (1, 1, 1), 1, (8,)),
    "f64": WarpLevel("tensorop", (8, 8, 4), 1, (16,)),
    "s8": WarpLevel("tensorop", (16, 8, 32), 16, (64, 128), ("nc32hw32", 32)),
    "s4": WarpLevel("tensorop", (16, 8, 64), 32, (128, 256), ("nc64hw64", 64)),
}


def pass_of(spec: KernelSpec) -> str:
    return spec.traits[0]


def rank_of(spec: KernelSpec) -> int:
    return 3 if spec.op == "conv3d" else 2


def run_of(spec: KernelSpec) -> int:
    """Channels that are interleaved, or 1."""
    interleaved = WARP_LEVELS[spec.dtype_a].interleaved
    return interleaved[1] if interleaved and interleaved[0] in spec.traits else 1


def stage_bytes(spec: KernelSpec) -> int:
    m, n, k = spec.tile
    return (m + n) * k * spec.operand.bits // 8


def hopper_stages(spec: KernelSpec) -> int:
    room = ARCHITECTURES[spec.arch].smem_bytes - HOPPER_RESERVED_BYTES
    return spec.stages or min(MOST_STAGES, room // stage_bytes(spec))
