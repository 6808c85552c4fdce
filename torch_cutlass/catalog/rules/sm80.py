"""The limits of CUTLASS's SM80-style templates."""

from ..architectures import ARCHITECTURES
from ..spec import KernelSpec
from .rule import Rules

# The warp-level instructions of each operand type, with the first architecture to have each.
WARP_INSTRUCTIONS: dict[tuple[str, str], dict[tuple[int, int, int], int]] = {
    ("tensorop", "bf16"): {(16, 8, 16): 80},
    ("tensorop", "f16"): {(16, 8, 16): 80},
    ("tensorop", "f64"): {(8, 8, 4): 80, (16, 8, 4): 90},
    ("simt", "f32"): {(1, 1, 1): 80},
}


def sm80_style(spec: KernelSpec) -> Rules:
    yield spec.family == "cutlass", "SM80-style kernels belong to the cutlass family"
    yield spec.cluster_size == 1, "SM80-style kernels have no clusters"
    warp, instruction, stages = spec.warp_tile, spec.instruction, spec.stages
    if not (warp and instruction and stages and spec.alignment):
        yield False, "an SM80-style kernel needs warp_tile, instruction, stages and alignment"
        return
    since = WARP_INSTRUCTIONS.get((spec.schedule, spec.dtype_a), {}).get(instruction)
    yield since is not None, f"{spec.dtype_a} has no such {spec.schedule} instruction"
    yield spec.arch >= (since or 0), f"this instruction needs sm_{since}"
    yield (
        all(
            t % w == 0 and w % i == 0 for t, w, i in zip(spec.tile, warp, instruction, strict=True)
        ),
        "instructions must tile a warp's share, and warps the block's",
    )
    yield spec.alignment == 1, "SM80-style kernels take any alignment"
    yield stages >= 2, "a pipeline needs two stages"
    yield (
        stages == 2 or spec.alignment * spec.operand.bytes >= 4,
        "a deeper pipeline needs cp.async, which copies 4 bytes or more",
    )
    stage_bytes = (spec.tile[0] + spec.tile[1]) * spec.tile[2] * spec.operand.bytes
    yield (
        stages * stage_bytes <= ARCHITECTURES[spec.arch].smem_bytes,
        "the stages do not fit in shared memory",
    )
