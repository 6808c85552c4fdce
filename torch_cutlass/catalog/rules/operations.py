"""Whether a spec's names are known, and its types, scales and groups suit its operation."""

from ..architectures import ARCHITECTURES
from ..dtypes import (
    COMPLEX_TYPES,
    DTYPES,
    FP8_TYPES,
    HALF_TYPES,
    RESULT_TYPES,
    SCALED_PAIRS,
    SCALED_RESULTS,
    WEIGHT_TYPES,
)
from ..epilogues.definitions.heads import HEADS_GEMM
from ..epilogues.graph import MIRROR, PAIRS, RESULT, SCALAR, Epilogue
from ..layouts import LAYOUTS
from ..microscaling import FORMATS, format_of
from ..operations import CUSTOM, OPERATIONS
from ..quantized import BLOCKWISE, GROUPWISE, WEIGHT_GROUPS
from ..rule import Rules
from ..spec import (
    BLACKWELL_SCHEDULES,
    FAMILIES,
    HOPPER_SCHEDULES,
    SCHEDULERS,
    SM80_SCHEDULES,
    KernelSpec,
)


def words(spec: KernelSpec) -> Rules:
    """For specs of every kind. A name becomes a C++ symbol, so it may hold only known words."""
    for field, known in (
        ("family", FAMILIES),
        ("arch", ARCHITECTURES),
        ("scheduler", (None, *SCHEDULERS)),
        *((field, DTYPES) for field in ("dtype_a", "dtype_b", "dtype_out")),
    ):
        yield getattr(spec, field) in known, f"{field} must be one of {list(known)}"
    yield not spec.graph or spec.op == CUSTOM, f"only the op {CUSTOM} has a graph"
    optional = (spec.warp_tile, spec.instruction, spec.scale_block)
    shapes = [spec.tile, spec.cluster, *(shape for shape in optional if shape is not None)]
    yield all(len(shape) == 3 for shape in shapes), "shapes have three sizes: M, N and K"
    sizes = [size for shape in shapes for size in shape]
    sizes += [size for size in (spec.stages, spec.alignment) if size is not None]
    yield all(type(size) is int and size > 0 for size in sizes), "sizes must be positive integers"
    yield spec.name.isascii() and spec.name.isidentifier(), "a name has only letters and digits"


def vocabulary(spec: KernelSpec) -> Rules:
    for field, known in (
        ("op", [CUSTOM] if spec.graph else OPERATIONS),
        ("layout", LAYOUTS),
        ("schedule", HOPPER_SCHEDULES + SM80_SCHEDULES + BLACKWELL_SCHEDULES),
    ):
        yield getattr(spec, field) in known, f"{field} must be one of {list(known)}"
    yield from words(spec)
    if spec.graph:
        yield from _custom(spec.epilogue)
    is_persistent = spec.family == "dsl" and spec.schedule in ("cooperative", "pingpong")
    if spec.operation.has_limit:
        yield is_persistent, "only our persistent Hopper kernel reads a limit"
        yield spec.operation.is_linear or spec.layout == "rc", "a head's weight runs along K"
    if spec.op == "triangular_gemm":
        yield is_persistent, "only our persistent Hopper kernel walks a triangle"
        yield spec.layout in ("rc", "cr"), "the operands are one matrix and its transpose"
    if spec.op == HEADS_GEMM:
        is_its_form = (spec.schedule, spec.layout, spec.tile) == (
            "cooperative",
            "rc",
            (128, 256, 64),
        )
        yield is_persistent and is_its_form, "heads are for our cooperative 128x256x64 tile, in rc"
        yield spec.cluster[1] == 1, "the blocks of a cluster share one of q, k and v"
    is_complex = spec.op == "complex_gemm"
    yield is_complex == (spec.dtype_a in COMPLEX_TYPES), "complex types go with op complex_gemm"
    yield not (is_complex and spec.uses_tma), "only SM80-style kernels multiply complex operands"
    yield from {"scaled_gemm": _scaled_types, "mixed_gemm": _mixed_types}.get(
        spec.dense_op, _types
    )(spec)
    yield spec.uses_tma or spec.dense_op == "gemm", "SM80-style kernels compute plain products only"
    yield from _grouped(spec)
    yield spec.dense_op == "scaled_gemm" or not spec.scale_type, "only scaled_gemm has a scale_type"
    yield (
        (spec.uses_tma and spec.family == "cutlass")
        or not (spec.scheduler or spec.dynamic_cluster or spec.no_source),
        "scheduler, dynamic_cluster and no_source are for CUTLASS's kernels from Hopper on",
    )


def _custom(epilogue: Epilogue) -> Rules:
    yield epilogue.products > 0, "an epilogue of no product runs only in a finish"
    yield not any(x.kind == PAIRS for x in epilogue.inputs), "only a finish reads pairs"
    is_linear = [x.dtype == RESULT or x.kind == MIRROR for x in epilogue.ports.values()]
    is_linear += [x.is_optional or x.kind == SCALAR for x in epilogue.inputs]
    yield not any(is_linear), "scalars, optional inputs and run-time types are for linear epilogues"


def _grouped(spec: KernelSpec) -> Rules:
    yield spec.uses_tma or not spec.ragged, "SM80-style kernels take no groups"
    if spec.ragged:
        yield spec.dtype_a in (*HALF_TYPES, *FP8_TYPES), "groups are for 16-bit and FP8 operands"
        yield not spec.fast_accum, "grouped_gemm has no fast_accum"
    if spec.has_k_blocks:
        yield spec.op == "grouped_scaled_gemm", "only FP8 groups take K in blocks"
    elif spec.ragged == "k":
        yield spec.layout == "cr", "a ragged K must be the outer axis of both operands"
        yield spec.dense_op == "gemm", "a ragged K is for plain products"
    if spec.gathers:
        is_able = spec.family == "dsl" and spec.ragged == "m" and spec.dtype_a in HALF_TYPES
        yield is_able, "only our 16-bit kernels for a ragged M gather"


def _types(spec: KernelSpec) -> Rules:
    yield spec.dtype_a in RESULT_TYPES, f"dtype_a must be one of {list(RESULT_TYPES)}"
    yield spec.dtype_b == spec.dtype_a, "both operands must have one type"
    results = RESULT_TYPES[spec.dtype_a]
    yield spec.dtype_out in results, f"the result must be one of {list(results)}"
    yield (
        spec.dense_op == "gemm" or spec.family == "dsl",
        "only the dsl family has fused operations",
    )
    yield (
        spec.scale_block is None and not spec.fast_accum,
        f"{spec.dense_op} has no scales and no FP8",
    )


def _scaled_types(spec: KernelSpec) -> Rules:
    yield spec.dtype_out in SCALED_RESULTS, f"the result must be one of {list(SCALED_RESULTS)}"
    result = DTYPES[spec.dtype_out]
    yield (
        result.bits > 8 or result.is_integer == spec.operand.is_integer,
        "int8 operands give no FP8, and FP8 or FP4 ones no int8",
    )
    if spec.scale_type:
        yield from _microscaled_types(spec)
        return
    yield (spec.dtype_a, spec.dtype_b) in SCALED_PAIRS, "the operands must be both FP8 or both s8"
    blocks = (None, BLOCKWISE, GROUPWISE)
    yield spec.scale_block in blocks, f"scale_block must be one of {list(blocks)}"
    yield (
        not spec.fast_accum or (spec.dtype_a in FP8_TYPES and spec.scale_block is None),
        "fast_accum is for FP8 whose scales do not change along K",
    )


def _microscaled_types(spec: KernelSpec) -> Rules:
    yield spec.is_blackwell, "only Blackwell's tensor cores apply MX and NVFP4 scales"
    found = format_of(spec.dtype_a, spec.scale_type)
    known = ", ".join(f"{'/'.join(f.elements)} with {f.scale_type}" for f in FORMATS)
    if not (found and {spec.dtype_a, spec.dtype_b} <= set(found.elements)):
        yield False, f"both operands and their scale_type must be one of {known}"
        return
    block = (1, 1, found.block)
    yield spec.scale_block == block, f"the scale_block of {found.name} is {block}"
    yield not spec.ragged, "a group's rows would start inside an atom of scales"


def _mixed_types(spec: KernelSpec) -> Rules:
    yield spec.dtype_a in HALF_TYPES, f"dtype_a must be one of {list(HALF_TYPES)}"
    yield spec.dtype_b in WEIGHT_TYPES, f"the weight must be one of {list(WEIGHT_TYPES)}"
    yield spec.dtype_out == spec.dtype_a, "the result has the type of `a`"
    blocks = [(1, 1, group) for group in WEIGHT_GROUPS]
    yield spec.scale_block in blocks, f"scale_block must be one of {blocks}"
    yield spec.layout == "rc", "a packed weight runs along K"
    yield not spec.fast_accum, "16-bit operands are always summed in FP32"
