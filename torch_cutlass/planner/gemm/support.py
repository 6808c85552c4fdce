"""Which kernels may run a GEMM's matmul, and why the others may not."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ...catalog.architectures import ARCHITECTURES, why_not_buildable
from ...catalog.dtypes import COMPLEX_TYPES, DTYPES, HALF_TYPES
from ...catalog.epilogues.definitions.linear import LINEAR
from ...catalog.epilogues.graph import COLUMN
from ...catalog.microscaling import FIRST_ARCH, format_of
from ...catalog.quantized import BLOCKWISE, MAX_INTEGER_K, packed_block_k
from ...catalog.spec import KernelSpec
from ...catalog.targets import target_for
from ...catalog.variants import result_alignment
from ..cost.sm80 import is_small_fp32_tile
from ..gpus import Gpu
from ..matrices import ROWS, Need, ceil_div, round_up
from ..plan import PlanError
from ..problem import Groups, Options, Problem, Scales
from ..support import (
    NEEDS_FAST_ACCUM,
    ROUNDS_OTHERWISE,
    Admission,
    sift,
    why_not_these_options,
    why_not_this_gpu,
)
from ..tracing import least, most
from ..views import TMA_ALIGNMENT_BYTES
from .chunking import chain_limit, splits_alike, writes_terms
from .expansion import FEW_ROWS, MOST_PACKED_ROWS, expanded_major
from .long_sums import CHAIN_STEP, UNALIGNED_SIDE
from .matmul import Matmul
from .requirements import GATHERED, MAX_EXTENT, requirements

# CUTLASS rounds K up to whole tiles in 32 bits.
MAX_K = (1 << 31) - 1024
# Twice as many for quantized operands.
DECODE_TOKENS = 16
# From this K on, a decode kernel won every drawn scaled product with so few tokens.
DECODE_DEPTH = 2048
# Of small products: the longest short side, and the least that the long sides add up to.
SMALL_SIDE, SMALL_LENGTH = 128, 8192
# In FP32 it adds term by term, which up to this K errs under twice as much as a tree.
SMALL_FP32_K = 32


def why_unsupported(spec: KernelSpec, problem: Problem, gpu: Gpu, options: Options) -> str | None:
    """None if the kernel can run the problem, with whatever copies and finish that takes."""
    dtype = problem.a.dtype
    if reason := why_not_this_gpu(spec, gpu):
        return reason
    if spec.operand.torch_name != dtype.torch_name:
        return f"it multiplies {spec.operand.torch_name}, not {dtype.torch_name}"
    # A plain kernel serves any epilogue with a finish, and a packed weight once it is expanded.
    is_plain = spec.dense_op == "gemm" and problem.operation != "scaled_gemm"
    is_its_own = spec.dense_op == problem.operation and (
        not spec.graph or spec.epilogue == problem.custom
    )
    is_able = is_its_own or is_plain
    if not is_able or bool(spec.ragged) != bool(problem.groups):
        return f"it computes {spec.op}, not {problem.kernel_op}"
    if spec.is_extended and not (problem.extension and is_its_own):
        return f"it is for a {spec.op} whose K goes on in further operands"
    if spec.limited_axis and problem.limit and spec.limited_axis != problem.limited_axis:
        return f"its limit cuts {spec.limited_axis.upper()}"
    if problem.groups and (reason := _why_not_these_groups(spec, problem, problem.groups)):
        return reason
    if problem.scales and (reason := _why_not_these_scales(spec, problem, problem.scales)):
        return reason
    if options.kernel != spec.name and rounds_early(spec, problem):
        return "it rounds before the last addend, so it runs only when forced by name"
    return _why_not_this_epilogue(spec, problem) or why_not_these_options(spec, options)


def rounds_early(spec: KernelSpec, problem: Problem) -> bool:
    kernel = requirements(spec)
    if kernel.results[-1].bits >= 32 or problem.epilogue is not LINEAR:
        return False
    dtypes = {role: view.dtype for role, view in problem.inputs.items() if view}
    return len(kernel.fused_addends(dtypes, bool(problem.groups))) < len(dtypes)


def _why_not_this_epilogue(spec: KernelSpec, problem: Problem) -> str | None:
    kernel, wanted = requirements(spec), problem.out_dtype
    # A finish can round 32 bits. After a kernel that fuses its epilogue it does so only to 8.
    can_round = kernel.results[-1].bits == 32 > wanted.bits
    if wanted not in kernel.results and not (
        can_round and (wanted.bits == 8 or not kernel.fuses_all)
    ):
        return f"it rounds to {kernel.results[0].torch_name}, and the result is {wanted.torch_name}"
    if problem.activation and kernel.results[-1].bits == 8:
        return "it would round to 8 bits before the activation"
    if spec.no_source and problem.inputs.get("c") and not problem.scales:
        return "it was compiled without the source operand, and the call adds `c`"
    return None


def _why_not_these_groups(spec: KernelSpec, problem: Problem, groups: Groups) -> str | None:
    if (spec.ragged == "k") != (groups.ragged == "k"):
        return f"it takes a ragged {'K' if spec.ragged == 'k' else 'M or N'}"
    k, step = problem.a.shape[-1], spec.operand.tma_alignment
    if spec.gathers and (k % step or 0 in problem.a.shape):
        return f"it gathers 16 bytes at a time, so K must be a positive multiple of {step}"
    return None


def _why_not_these_scales(spec: KernelSpec, problem: Problem, scales: Scales) -> str | None:
    if spec.op == "gemm":
        is_able = spec.layout[1] == expanded_major(problem.operation)
        return None if is_able else "it cannot read an expanded weight, which runs along K"
    if spec.scale_type != scales.scale_type:
        return f"its scales are {spec.scale_type or 'f32'}, not {scales.scale_type or 'f32'}"
    if spec.dtype_b != problem.b_dtype.name.removesuffix("x2"):
        return f"it multiplies by {spec.dtype_b}, not {problem.b_dtype.name}"
    if spec.scale_type:
        return None
    if spec.fast_accum and not problem.fast_accum:
        return NEEDS_FAST_ACCUM
    if spec.family == "cutlass" and (reason := _why_not_cutlass(spec, problem, scales)):
        return reason
    if spec.scale_block:
        _, columns, depth = spec.scale_block
        is_able = scales.shares(columns, depth)
        return None if is_able else f"it has one scale for each {depth} x {columns} block of `b`"
    if scales.varies_along_k:
        return "its scales cannot change along K"
    if spec.operand.is_integer and problem.a.shape[-1] > MAX_INTEGER_K:
        return f"its int32 sums could overflow past K = {MAX_INTEGER_K}"
    return None


def _why_not_cutlass(spec: KernelSpec, problem: Problem, scales: Scales) -> str | None:
    if spec.dense_op == "scaled_gemm":
        takes_columns = spec.scale_block != BLOCKWISE
        return "it needs a scale for each column" if takes_columns and scales.block_n > 1 else None
    if scales.zeros:
        return "CUTLASS adds its zero points after scaling, which rounds twice"
    block = packed_block_k(spec.dtype_b)
    return f"it needs a K that is a multiple of {block}" if problem.a.shape[-1] % block else None


def _why_not_these_sizes(spec: KernelSpec, matmul: Matmul, options: Options) -> str | None:
    """No copy changes a size, and a kernel without TMA loads and stores whole vectors only."""
    if spec.uses_tma and not spec.alignment:
        return None
    (_, m, n), step = matmul.shape, spec.operand_alignment
    if options.kernel != spec.name:
        depends_on_m = spec.is_memory_bound or (step > 1 and spec.layout[0] == "c")
        if options.batch_invariant and depends_on_m:
            return "it serves only some M, which batch_invariant rules out"
        if options.batch_invariant and _rounds_by_place(spec):
            return ROUNDS_OTHERWISE
        if spec.schedule == "gemv" and least(m, n) > 1:
            return "it reads the matrix again for each vector, so M or N must be 1"
        if spec.schedule == "small" and (reason := _why_not_small(matmul)):
            return reason
    for name, size, multiple in (
        ("K", matmul.k, step) if spec.layout[0] == "r" else ("M", m, step),
        ("N", n, step) if spec.layout[1] == "r" else ("K", matmul.k, step),
        ("N", n, 1 if spec.uses_tma else result_alignment(spec, DTYPES[spec.dtype_out].bits)),
    ):
        if size % multiple:
            return f"it moves {multiple} elements at a time along {name}, which is {size}"
    return None


def _why_not_small(matmul: Matmul) -> str | None:
    (batch, m, n), k = matmul.shape, matmul.k
    if matmul.scaling or n > SMALL_SIDE or least(m, k) > SMALL_SIDE:
        return f"it is for plain products whose N, and M or K, are at most {SMALL_SIDE}"
    if matmul.dtype.bits == 32 and k > SMALL_FP32_K:
        return f"in FP32 it is for a K of at most {SMALL_FP32_K}"
    if batch * round_up(most(m, k), SMALL_SIDE // 2) < SMALL_LENGTH:
        return "it gains only where other kernels would have a tile for every SM"
    return None


def _rounds_by_place(spec: KernelSpec) -> bool:
    """Whether a row's bits depend on its place in the tile: csrc/kernels/complex_fma.cuh."""
    if spec.arch < 80 or (spec.dtype_a, spec.schedule) != ("c64", "simt"):
        return False
    return spec.warp_tile is not None and spec.warp_tile[0] * spec.warp_tile[1] > 32 * 32


def why_second_choice(spec: KernelSpec, matmul: Matmul) -> str | None:
    """Why the kernel should run the matmul only if no other can."""
    if matmul.grouping and matmul.grouping.index and not spec.gathers:
        can_gather = GATHERED.accepts(matmul.operands["a"])
        return "it needs the indexed rows copied, which others gather" if can_gather else None
    if matmul.problem.limited_axis and not spec.limited_axis:
        return "it cannot stop at the limit"
    if spec.dtype_a == "tf32" and 1 in matmul.shape[ROWS:] and not matmul.is_batch_invariant:
        return "PyTorch keeps to FP32 for a product with a vector"
    few = DECODE_TOKENS * (1 + spec.operation.is_quantized)
    if _yields_to_decode(spec, matmul) and matmul.shape[ROWS] <= few:
        return f"up to {few} rows a decode kernel is as fast, and leaves the next kernel room"
    return (
        _why_second_for_packed(spec, matmul) if matmul.problem.operation == "mixed_gemm" else None
    )


def _yields_to_decode(spec: KernelSpec, matmul: Matmul) -> bool:
    if matmul.problem.operation == "scaled_gemm" and not spec.swaps_operands:
        return matmul.k >= DECODE_DEPTH
    return spec.schedule == "swapped"


def _why_second_for_packed(spec: KernelSpec, matmul: Matmul) -> str | None:
    scales, is_8_bits = matmul.problem.scales, matmul.problem.b_dtype.bits == 8
    if scales and is_8_bits and matmul.dtype.name == "f16" != scales.b.dtype.name:
        return None if spec.op == "gemm" else "it rounds scales to fp16, which may not hold them"
    if matmul.shape[ROWS] <= FEW_ROWS:
        return f"up to {FEW_ROWS} rows, the weight stays packed" if spec.op == "gemm" else None
    is_persistent = spec.op == "gemm" or spec.schedule == "swapped"
    is_slower = not is_persistent and matmul.shape[ROWS] > MOST_PACKED_ROWS
    return f"past {MOST_PACKED_ROWS} rows, expanding the weight pays" if is_slower else None


def widened(matmul: Matmul, specs: Sequence[KernelSpec], gpu: Gpu, options: Options) -> Matmul:
    """Some 16-bit products with an FP32 result, as products of FP32 copies.

    cuBLAS keeps dot products and thin unaligned ones off the tensor cores, whose shortest chains
    err many times as much.
    """
    problem, wide = matmul.problem, DTYPES["f32"]
    if matmul.dtype.name not in HALF_TYPES or problem.out_dtype != wide:
        return matmul
    if (
        matmul.k <= CHAIN_STEP
        or matmul.scaling
        or matmul.grouping
        or not _is_off_tensor_cores(matmul)
    ):
        return matmul
    a, b = (replace(view, dtype=wide) for view in (problem.a, problem.b))
    problem = replace(problem, a=a, b=b)
    if any(not why_unsupported(spec, problem, gpu, options) for spec in specs):
        return replace(matmul, problem=problem)
    return matmul


def _is_off_tensor_cores(matmul: Matmul) -> bool:
    (_, m, n), step = matmul.shape, matmul.dtype.tma_alignment
    if matmul.is_batch_invariant:  # Neither M nor a stride may choose the arithmetic.
        return n == 1 or (n <= UNALIGNED_SIDE and bool(n % step or matmul.k % step))
    needs = [Need(major, TMA_ALIGNMENT_BYTES, rows_may_repeat=major == "r") for major in "rc"]
    is_aligned = all(any(need.accepts(x) for need in needs) for x in matmul.operands.values())
    if least(m, n) == 1 and (most(m, n) % step or matmul.k % step):
        return True
    return not is_aligned and least(m, n) <= UNALIGNED_SIDE


def check_format(problem: Problem, gpu: Gpu) -> None:
    found = problem.scales and format_of(problem.a.dtype.name, problem.scales.scale_type)
    if found and gpu.arch < FIRST_ARCH:
        raise PlanError(
            f"{problem.name}: {found.name} needs Blackwell (sm_{FIRST_ARCH}), and the {gpu.name} "
            f"is sm_{gpu.arch}. Hopper runs FP8 and int8 with FP32 scales: one for each tensor, "
            "for each row and column, or for blocks of 1x128 with 128x128 or 128x1"
        )


def admit(matmul: Matmul, specs: Sequence[KernelSpec], gpu: Gpu, options: Options) -> Admission:
    """The kernels that may run the matmul, at least one, and the reason against each other."""
    problem = matmul.problem
    _check_extents(matmul)

    def why_not(spec: KernelSpec) -> str | None:
        reason = why_unsupported(spec, problem, gpu, options)
        return reason or _why_not_these_sizes(spec, matmul, options)

    missing = partial(_what_is_missing, problem, gpu, options)
    admitted, rejected = sift(problem.name, specs, why_not, missing, options)
    if options.batch_invariant:
        ranks = {spec.name: _arithmetic(spec, matmul, gpu, options) for spec in admitted}
        chosen = min(ranks.values())
        rejected |= {name: ROUNDS_OTHERWISE for name, rank in ranks.items() if rank != chosen}
        admitted = [spec for spec in admitted if spec.name not in rejected]
    return admitted, rejected


def _reduces_rows(problem: Problem) -> bool:
    return any(output.kind == COLUMN for output in problem.outputs)


def _check_extents(matmul: Matmul) -> None:
    _, m, n = matmul.shape
    rows = most(m, matmul.operands["a"].shape[ROWS])
    # Groups, atoms of scales and a row's partials are not cut into several launches, and an FP32
    # element counts as two columns.
    is_whole = matmul.grouping or (matmul.problem.scales and matmul.problem.scales.scale_type)
    if (is_whole or _reduces_rows(matmul.problem)) and most(rows, 2 * n, matmul.k) >= MAX_EXTENT:
        raise PlanError(
            f"{matmul.problem.name}: the rows and K must be below {MAX_EXTENT}, and the columns "
            f"below half that, not {rows}, {matmul.k} and {n}; make smaller calls"
        )
    if matmul.k > MAX_K:
        raise PlanError(
            f"{matmul.problem.name}: K must be at most {MAX_K}, not {matmul.k}; "
            "add up the products of slices of the operands"
        )


def _arithmetic(
    spec: KernelSpec, matmul: Matmul, gpu: Gpu, options: Options
) -> tuple[int | str, ...]:
    """A rank that is equal for kernels that give the same bits. The least is best, for any M."""
    problem = matmul.problem
    # Our mixed kernels are not persistent, so whether they keep within a margin depends on M.
    operation = "gemm" if problem.is_mixed and options.sm_margin else problem.operation
    parts = ceil_div(matmul.k, chain_limit(spec, matmul, gpu, options))
    rank = (
        not (splits_alike(spec, matmul, gpu, options, parts) or writes_terms(spec)),
        not spec.uses_tma,
        spec.family != "dsl",
        spec.is_extended != bool(matmul.extension),
        spec.dense_op != operation,
        spec.dtype_out != problem.out_dtype.name,
        # Only kernels that apply the scales of each block serve every M alike.
        spec.scale_block is None,
        spec.fast_accum,
    )
    if spec.dense_op == operation and _reduces_rows(problem):
        # The tile's width sets the order of a row's sum.
        return (*rank, spec.swaps_operands, spec.name)
    if spec.uses_tma:
        return rank if spec.family == "dsl" else (*rank, str(spec.scale_block))
    # An SM80-style kernel's order within K depends on its layout and blocking: keep to one.
    b_major = "c" if matmul.operands["b"].strides[ROWS] == 1 else "r"
    sums_coarsely = parts > 1 and not is_small_fp32_tile(spec)
    return (*rank, spec.layout != "r" + b_major, -spec.operand_alignment, sums_coarsely, spec.name)


def _what_is_missing(problem: Problem, gpu: Gpu, options: Options) -> str:
    from ...catalog.manifest import DEFAULT_OPS, Manifest  # Only this error needs the enumerators.

    device, arch = gpu.description, target_for(gpu.arch)
    if arch is None:
        known = ", ".join(f"sm_{arch}" for arch in ARCHITECTURES)
        return f"there are no kernels for the architecture of {device}, only for {known}"
    if reason := why_not_buildable(arch):
        return f"no kernel is built for {device}: {reason}"
    is_complex = problem.a.dtype.name in COMPLEX_TYPES
    buildable = Manifest((arch,), ("complex_gemm",) if is_complex else DEFAULT_OPS)

    def can_be_built(options: Options) -> bool:
        return any(not why_unsupported(s, problem, gpu, options) for s in buildable)

    family = f"{options.family} " if options.family else ""
    operands = " and ".join(dict.fromkeys(x.dtype.torch_name for x in (problem.a, problem.b)))
    types = f"{operands} operands and a {problem.out_dtype.torch_name} result"
    if problem.scales and problem.scales.a:
        types += f", with scales of shapes {problem.scales.a.shape} and {problem.scales.b.shape},"
    if can_be_built(options):
        op = "complex_gemm" if is_complex else problem.name
        only = f" --op {op}" if op in ("scaled_gemm", "grouped_gemm", "complex_gemm") else ""
        return (
            f"no {family}kernel for {types} is built for {device}; "
            f"run `torch-cutlass build --arch {arch}{only}`"
        )
    missing = f"there is no {family}kernel for {types} on {device}"
    if can_be_built(Options(allow_tf32=options.allow_tf32)):
        return f"{missing}; leave the family option unset"
    if not (problem.groups or problem.operation == "scaled_gemm"):
        return missing
    unshipped = Manifest((arch,), (problem.kernel_op,), "0")
    if spec := next((s for s in unshipped if not why_unsupported(s, problem, gpu, options)), None):
        flags = f"--arch {arch} --op {spec.op} --level 0 --include {spec.name}"
        return f"{missing} in a default build; run `torch-cutlass build {flags}`"
    move = "" if arch in (90, 100) else "use an sm_90 or sm_100 GPU, or "
    if problem.groups:
        return f"{missing}; {move}call gemm for each group"
    return f"{missing}; {move}call gemm on operands converted to bfloat16"
