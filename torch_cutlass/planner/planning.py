"""The planner's entry points."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import inf
from types import MappingProxyType

from ..catalog.abi import ConvArgs
from ..catalog.spec import KernelSpec
from .gemm.candidates import Candidate, Config, Search
from .gemm.long_sums import DRIFTS
from .gemm.matmul import Matmul, canonicalize
from .gemm.scaling import SCALE_FIELDS
from .gemm.sequence import GemmSequence
from .gemm.support import admit, check_format, why_second_choice, widened
from .gpus import Gpu
from .matrices import Matrix, Need
from .plan import LAUNCHER_ENTRIES, Plan, PlanError
from .problem import Options, Problem
from .standalone import LauncherProblem, Standalone
from .support import NO_SCHEDULE, check_options, why_slower
from .views import TMA_ALIGNMENT_BYTES

AnyProblem = Problem | Standalone | LauncherProblem
__all__ = ["AnyProblem", "Config", "candidate_plans", "make_plan", "tuning_key"]

# Once this many kernels have candidates, one tile fits well, so those that need more copies are
# not priced. That makes planning much quicker.
ENOUGH_KERNELS = 12


def make_plan(
    problem: AnyProblem,
    specs: Sequence[KernelSpec],
    gpu: Gpu,
    options: Options,
    tuned: Mapping[str, Config] = MappingProxyType({}),
) -> Plan:
    """The candidate that `tuned` names for the problem, or else the one estimated fastest."""
    if isinstance(problem, LauncherProblem):
        return _overlapped(problem.plan(gpu), gpu, options)
    check_options(problem.name, specs, gpu, options)
    if isinstance(problem, Standalone):
        return _overlapped(problem.plan(specs, gpu, options), gpu, options)
    check_format(problem, gpu)
    matmul = widened(canonicalize(problem, options), specs, gpu, options)
    if not matmul.multiplies:
        return _overlapped(GemmSequence(matmul, None).plan(matmul.results), gpu, options)

    ranked, rejected = _rank(matmul, specs, gpu, options)
    wanted = tuned.get(_key(matmul, options)) if tuned else None
    measured = wanted and next((each for each in ranked if each.choice == wanted), None)
    best = measured or ranked[0]
    losers: dict[str, str] = {}
    for each in ranked:
        if each.spec is not best.spec and each.spec.name not in losers:
            estimate = why_slower(each.seconds, best.seconds)
            losers[each.spec.name] = "tuning chose another kernel" if measured else estimate
    plan = _overlapped(_encode(matmul, best), gpu, options)
    return replace(plan, rejected=losers | rejected, is_tuned=bool(measured))


def candidate_plans(
    problem: Problem, specs: Sequence[KernelSpec], gpu: Gpu, options: Options
) -> Iterator[tuple[Config, Plan]]:
    """Best estimate first. Empty if there is nothing to multiply."""
    check_options(problem.name, specs, gpu, options)
    matmul = widened(canonicalize(problem, options), specs, gpu, options)
    ranked = _rank(matmul, specs, gpu, options)[0] if matmul.multiplies else []
    return ((each.choice, _overlapped(_encode(matmul, each), gpu, options)) for each in ranked)


def tuning_key(problem: Problem, options: Options) -> str:
    """Equal for problems that have the same candidates: `linear` shares its key with `gemm`."""
    return _key(canonicalize(problem, options), options)


def _key(matmul: Matmul, options: Options) -> str:
    problem = matmul.problem
    matrices = {**matmul.operands, **matmul.inputs, **matmul.outputs}
    words = [
        problem.kernel_op,
        _sizes(matmul),
        *(f"{role}={m.dtype.name}:{_layout_word(m)}" for role, m in matrices.items()),
        *_scale_words(matmul),
        matmul.grouping and f"ragged_{matmul.grouping.ragged}={matmul.grouping.count}",
        "index" if matmul.grouping and matmul.grouping.index else None,
        "fast_accum" if problem.fast_accum else None,
        problem.activation,
        *matmul.reductions,
        problem.custom and f"e{problem.custom.id:x}",
        "tf32" if options.allow_tf32 and matmul.operands["a"].dtype.name == "f32" else None,
        "batch_invariant" if options.batch_invariant else None,
        f"sm_margin={options.sm_margin}" if options.sm_margin else None,
        options.kernel or options.family,
    ]
    return " ".join(word for word in words if word)


def _sizes(matmul: Matmul) -> str:
    return "x".join(map(str, (*matmul.shape, matmul.k)))


def _scale_words(matmul: Matmul) -> Iterator[str]:
    """Beside the matmul's sizes, the shapes of its scales name the recipe."""
    if not (matmul.scaling and matmul.problem.scales):
        return
    for role, matrix in matmul.scaling.matrices.items():
        shape = getattr(matmul.problem.scales, SCALE_FIELDS.get(role, role)).shape
        yield f"{role}={matrix.dtype.name}:{'x'.join(map(str, shape))}:{_layout_word(matrix)}"


def _layout_word(matrix: Matrix) -> str:
    for alignment, suffix in ((TMA_ALIGNMENT_BYTES, ""), (1, "-unaligned")):
        for major in "rc":
            if Need(major, alignment, rows_may_repeat=major == "r").accepts(matrix):
                return major + suffix
    return "strided"


def _rank(
    matmul: Matmul, specs: Sequence[KernelSpec], gpu: Gpu, options: Options, may_drift: bool = False
) -> tuple[list[Candidate], dict[str, str]]:
    """The candidates, best first, and the reason against each kernel that has none."""
    admitted, rejected = admit(matmul, specs, gpu, options)
    search = Search(matmul, gpu, options, may_drift)
    ranked: list[Candidate] = []
    overheads: list[float] = []
    entries = [(spec, why_second_choice(spec, matmul), search.overhead(spec)) for spec in admitted]
    has_first_choice, unmeasured_overhead = False, inf
    for spec, why_second, overhead in sorted(entries, key=lambda x: (bool(x[1]), x[2])):
        if has_first_choice and why_second:
            rejected[spec.name] = why_second
        elif len(overheads) >= ENOUGH_KERNELS and overhead > overheads[-1]:
            rejected[spec.name] = "it needs a copy or a finish that many others do not"
        elif overhead > unmeasured_overhead:
            rejected[spec.name] = "it needs a copy or a finish, for a gain that was never measured"
        elif found := list(search.candidates(spec)):
            ranked += found
            overheads.append(overhead)
            has_first_choice |= not why_second
            if spec.is_blackwell:
                unmeasured_overhead = overhead
        else:
            rejected[spec.name] = DRIFTS if search.longest(spec) < matmul.k else NO_SCHEDULE
    if not ranked and not may_drift:
        # Options that force a kernel are obeyed, even if it cannot split K.
        return _rank(matmul, specs, gpu, options, may_drift=True)
    if not ranked:
        who = f"kernel {options.kernel} cannot" if options.kernel else "no kernel can"
        raise PlanError(
            f"{matmul.problem.name}: {who} run {_sizes(matmul)} with "
            f"sm_margin={options.sm_margin} and batch_invariant={options.batch_invariant}; "
            "relax those, or make smaller calls"
        )
    return sorted(ranked, key=lambda each: each.seconds), rejected


def _encode(matmul: Matmul, candidate: Candidate) -> Plan:
    seconds, spec, sequence, schedules, _ = candidate
    return sequence.plan(matmul.results, spec, schedules, seconds=seconds)


def _overlapped(plan: Plan, gpu: Gpu, options: Options) -> Plan:
    """Lets a launch start before the last has ended, if its kernel waits for that one itself."""
    # A kernel that starts early would wait on the SMs that a margin is meant to leave free.
    if gpu.arch >= 90 and options.sm_margin == 0 and not gpu.is_carved_out:
        waits = plan.family == "dsl" or bool(plan.spec and plan.spec.schedule == "gemv")
        for step in plan.steps:
            is_able = waits or step.entry in LAUNCHER_ENTRIES or type(step.arguments) is ConvArgs
            step.arguments.header.dependent_launch = is_able
    return plan
