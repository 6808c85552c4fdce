"""Which convolution kernels compile and run."""

from ..architectures import ARCHITECTURES
from ..dtypes import HALF_TYPES
from ..rule import Rules
from ..spec import KernelSpec
from .tables import (
    BOX,
    DIRECT,
    HOPPER_RESERVED_BYTES,
    MOST_STAGES,
    PASSES,
    QUANTIZED,
    WARP_LEVELS,
    hopper_stages,
    pass_of,
    stage_bytes,
)


def rules(spec: KernelSpec) -> Rules:
    yield spec.family == "cutlass", "convolutions belong to the cutlass family"
    yield spec.dtype_a in WARP_LEVELS, f"a convolution's type is one of {list(WARP_LEVELS)}"
    yield spec.dtype_a == spec.dtype_b == spec.dtype_out, "a convolution has one type"
    is_integer = spec.operand.is_integer
    yield is_integer == (spec.op == QUANTIZED), f"integers, and only they, belong to {QUANTIZED}"
    yield bool(spec.traits) and pass_of(spec) in PASSES, f"the first trait is one of {list(PASSES)}"
    layout = PASSES[pass_of(spec)]
    yield spec.layout == layout, f"the layout of {pass_of(spec)} is {layout}"
    yield not is_integer or layout == "rc", "integer instructions read along K only, as fprop does"
    interleaved = WARP_LEVELS[spec.dtype_a].interleaved or ()
    yield (
        spec.traits[1:] in ((), interleaved[:1]),
        "the only further traits are nc32hw32 for s8 and nc64hw64 for s4",
    )
    yield spec.arch >= 80, "convolutions need sm_80, for cp.async and bfloat16"
    yield spec.cluster_size == 1, "convolutions have no clusters"
    of_gemms = (spec.scale_block, spec.scale_type, spec.scheduler, spec.dynamic_cluster)
    yield (
        not any((*of_gemms, spec.fast_accum, spec.gathers, spec.no_source)),
        "convolutions have no block scales, scheduler, fast_accum, gathers or source",
    )
    others = {"pingpong": _hopper, "cooperative": _hopper, DIRECT: _direct}
    yield from others.get(spec.schedule, _sm80_style)(spec)


def _direct(spec: KernelSpec) -> Rules:
    yield not spec.operand.is_integer, f"{DIRECT} kernels serve groups, which integers lack"
    yield pass_of(spec) != "dgrad", f"{DIRECT} fprop reads any weight, so it is dgrad too"
    blocking = (spec.tile, spec.alignment, spec.warp_tile, spec.instruction, spec.stages)
    yield (
        blocking == ((1, 1, 1), 1, None, None, None),
        f"a {DIRECT} kernel has a tile of 1x1x1, an alignment of 1, and no other blocking",
    )


def _hopper(spec: KernelSpec) -> Rules:
    yield spec.arch == 90, "WGMMA needs sm_90"
    yield spec.dtype_a in HALF_TYPES, "Hopper's convolutions take 16-bit operands"
    yield (
        not (spec.warp_tile or spec.instruction or spec.alignment),
        "a Hopper kernel's tile implies warp_tile, instruction and alignment",
    )
    m, n, k = spec.tile
    warp_groups = 2 if spec.schedule == "cooperative" else 1
    yield k == BOX and n % BOX == 0, f"TMA loads {BOX} channels, so K is that and N a multiple"
    yield m % (BOX * warp_groups) == 0, "each warp group takes a multiple of 64 rows"
    yield max(m, n) <= 256, "a box has at most 256 rows, and WGMMA at most 256 columns"
    yield m * n <= warp_groups * 128 * 192, "a thread has registers for 192 sums"
    stages = hopper_stages(spec)
    yield 2 <= stages <= MOST_STAGES, f"a pipeline has from 2 to {MOST_STAGES} stages"
    yield (
        stages * stage_bytes(spec) + HOPPER_RESERVED_BYTES <= ARCHITECTURES[90].smem_bytes,
        "the stages do not fit in shared memory",
    )


def _sm80_style(spec: KernelSpec) -> Rules:
    level, (m, n, k) = WARP_LEVELS[spec.dtype_a], spec.tile
    for field in ("schedule", "instruction", "alignment"):
        wanted = getattr(level, field)
        yield getattr(spec, field) == wanted, f"the {field} of {spec.dtype_a} is {wanted}"
    yield k in level.depths, f"the tile's K for {spec.dtype_a} is one of {level.depths}"
    yield {m, n} <= {64, 128, 256}, "threads share the loads of 64, 128 or 256 rows evenly"
    warp_m, warp_n, warp_k = spec.warp_tile or (0, 0, 0)
    yield {warp_m, warp_n} <= {32, 64} and warp_k == k, "a warp takes 32 or 64 each way, and all K"
    warps = m // warp_m * (n // warp_n)
    yield warps <= 8, "the registers serve at most 8 warps"
    yield (
        min(m, n) * k >= 32 * warps * level.alignment,
        "each thread must have something to load of each operand",
    )
    yield spec.dtype_a != "f64" or warp_m * warp_n <= 2048, "a thread has room for 64 FP64 sums"
    stages = spec.stages or 0
    yield stages >= 3, "CUTLASS's multistage main loop needs three stages"
    # SIMT pads its transposed tiles by up to 4 elements.
    padding = 2 * 4 * k * spec.operand.bytes if spec.schedule == "simt" else 0
    sums_bytes = m * ((n + 4) * spec.accumulator.bytes + 8)
    yield (
        max(stages * (stage_bytes(spec) + padding), sums_bytes)
        <= ARCHITECTURES[spec.arch].smem_bytes,
        "the stages, or the tile's sums, do not fit in shared memory",
    )
