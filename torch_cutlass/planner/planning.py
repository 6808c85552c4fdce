"""The planner's entry points."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from types import MappingProxyType

from ..catalog.abi import ConvArgs
from ..catalog.spec import KernelSpec
from .gemm.candidates import Candidate, Config, Search
from .gemm.choice import choose
from .gemm.matmul import Matmul, canonicalize
from .gemm.ranking import Entrants, Ranking, rank
from .gemm.scaling import SCALE_FIELDS
from .gemm.sequence import GemmSequence
from .gemm.support import admit, check_format, why_second_choice, widened
from .gpus import Gpu
from .ladders import OCTAVES
from .matrices import Matrix, Need
from .plan import LAUNCHER_ENTRIES, Plan, PlanError
from .problem import Options, Problem
from .standalone import LauncherProblem, Standalone
from .support import check_options
from .tracing import Extent, Question, ask, ceiling, is_tracing, refuse_tracing, size_class
from .views import TMA_ALIGNMENT_BYTES

AnyProblem = Problem | Standalone | LauncherProblem
__all__ = ["AnyProblem", "Config", "candidate_plans", "make_plan", "tuning_key"]

# Sizes are hashed as digits in this base, modulo this prime.
HASH_BASE, HASH_PRIME = 65599, (1 << 31) - 1


def make_plan(
    problem: AnyProblem,
    specs: Sequence[KernelSpec],
    gpu: Gpu,
    options: Options,
    tuned: Mapping[str, Config] = MappingProxyType({}),
) -> Plan:
    """The candidate that `tuned` names for the problem, or else the choice for its size class."""
    if isinstance(problem, LauncherProblem):
        ask(Question([Extent(problem.tokens, OCTAVES, problem.tokens)], 0, lambda _: None))
        return _overlapped(problem.plan(gpu), gpu, options)
    check_options(problem.name, specs, gpu, options)
    if isinstance(problem, Standalone):
        return _overlapped(problem.plan(specs, gpu, options), gpu, options)
    check_format(problem, gpu)
    matmul = widened(canonicalize(problem, options), specs, gpu, options)
    if not matmul.multiplies:
        return _overlapped(GemmSequence(matmul, None).plan(matmul.results), gpu, options)

    entrants, rejected = _entrants(matmul, specs, gpu, options)
    wanted = _tuned_config(matmul, options, tuned)
    ranking = wanted and _all_candidates(matmul, entrants, gpu, options)
    if ranking and (best := next((x for x in ranking.candidates if x.config == wanted), None)):
        others = (each.spec.name for each in ranking.candidates if each.spec is not best.spec)
        losers = dict.fromkeys(others, "tuning chose another kernel") | ranking.rejected
    else:
        best, losers = _chosen(matmul, entrants, gpu, options)
        wanted = None
    plan = _overlapped(_encode(matmul, best), gpu, options)
    return replace(plan, rejected=losers | rejected, is_tuned=bool(wanted))


def candidate_plans(
    problem: Problem, specs: Sequence[KernelSpec], gpu: Gpu, options: Options
) -> Iterator[tuple[Config, Plan]]:
    ranked = ranked_candidates(problem, specs, gpu, options)
    return ((candidate.config, encode()) for candidate, encode in ranked)


def ranked_candidates(
    problem: Problem, specs: Sequence[KernelSpec], gpu: Gpu, options: Options
) -> Iterator[tuple[Candidate, Callable[[], Plan]]]:
    """The untuned choice, then the others by their estimates. None for an empty product."""
    check_options(problem.name, specs, gpu, options)
    matmul = widened(canonicalize(problem, options), specs, gpu, options)
    if not matmul.multiplies:
        return iter(())
    entrants, _ = _entrants(matmul, specs, gpu, options)
    ranked = _all_candidates(matmul, entrants, gpu, options).candidates

    def plan_of(candidate: Candidate) -> Plan:
        return _overlapped(_encode(matmul, candidate), gpu, options)

    return ((each, partial(plan_of, each)) for each in ranked)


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
        *(f"{role}_extension={_layout_word(m)}" for role, m in matmul.extension.items()),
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


def _entrants(
    matmul: Matmul, specs: Sequence[KernelSpec], gpu: Gpu, options: Options
) -> tuple[Entrants, dict[str, str]]:
    admitted, rejected = admit(matmul, specs, gpu, options)
    return tuple((spec, why_second_choice(spec, matmul)) for spec in admitted), rejected


def _tuned_config(matmul: Matmul, options: Options, tuned: Mapping[str, Config]) -> Config | None:
    if tuned and not is_tracing():
        return tuned.get(_key(matmul, options))
    if tuned and _has_tuned_sizes(matmul, tuned):
        refuse_tracing()
    return None


def _has_tuned_sizes(matmul: Matmul, tuned: Mapping[str, Config]) -> bool:
    """It may err towards yes. A trace then needs one guard, however many entries there are."""

    def hashed(*sizes: int) -> int:
        return reduce(lambda total, size: (total * HASH_BASE + size) % HASH_PRIME, sizes, 0)

    found = (
        re.search(r" (\d{1,18})x(\d{1,18})x(\d{1,18})x(\d{1,18}) ", key.lower()) for key in tuned
    )
    hashes = {hashed(*map(int, sizes.groups())) for sizes in found if sizes}
    own = hashed(*matmul.shape, matmul.k)
    return bool(ceiling(own, (*sorted(hashes), HASH_PRIME)) == own)


def _chosen(
    matmul: Matmul, entrants: Entrants, gpu: Gpu, options: Options
) -> tuple[Candidate, dict[str, str]]:
    """The size class's tactic, and why the other kernels lost. A trace leaves out the reasons."""
    # MX and NVFP4 scales lie in atoms, which a class does not describe.
    if not (matmul.problem.scales and matmul.problem.scales.scale_type):
        choice, search = choose(matmul, entrants, gpu, options), Search(matmul, gpu, options)
        question = choice.question(matmul, search)
        if is_tracing():
            if (tactic := ask(question)) and (best := search.bind(tactic)):
                return best, {}
        else:
            ranking = choice.ranking(*size_class(question.extents))
            if ranking.candidates and (best := search.bind(ranking.candidates[0].tactic)):
                return search.priced(best), ranking.reasons(best.spec)
    # These sizes rule out the class's tactic, or it has none.
    refuse_tracing()
    ranking = _rank(matmul, entrants, gpu, options)
    return ranking.candidates[0], ranking.reasons(ranking.candidates[0].spec)


def _all_candidates(matmul: Matmul, entrants: Entrants, gpu: Gpu, options: Options) -> Ranking:
    chosen, _ = _chosen(matmul, entrants, gpu, options)
    ranked, rejected = _rank(matmul, entrants, gpu, options)
    rejected.pop(chosen.spec.name, None)
    return Ranking([chosen, *(each for each in ranked if each.config != chosen.config)], rejected)


def _rank(matmul: Matmul, entrants: Entrants, gpu: Gpu, options: Options) -> Ranking:
    """For these very sizes. Options that force a kernel are obeyed, even if it cannot split K."""
    for may_drift in (False, True):
        if (ranking := rank(Search(matmul, gpu, options, may_drift), entrants)).candidates:
            return ranking
    who = f"kernel {options.kernel} cannot" if options.kernel else "no kernel can"
    raise PlanError(
        f"{matmul.problem.name}: {who} run {_sizes(matmul)} with "
        f"sm_margin={options.sm_margin} and batch_invariant={options.batch_invariant}; "
        "relax those, or make smaller calls"
    )


def _encode(matmul: Matmul, candidate: Candidate) -> Plan:
    seconds, spec, sequence, schedules, _ = candidate
    return sequence.plan(matmul.results, spec, schedules, seconds=seconds)


def _overlapped(plan: Plan, gpu: Gpu, options: Options) -> Plan:
    """Lets a launch start before the last has ended, if its kernel waits for that one itself."""
    # A kernel that starts early would wait on the SMs that a margin is meant to leave free.
    if gpu.arch >= 90 and options.sm_margin == 0 and not gpu.is_carved_out:
        waits = plan.family == "dsl" or bool(plan.spec and plan.spec.is_memory_bound)
        for step in plan.steps:
            is_able = waits or step.entry in LAUNCHER_ENTRIES or type(step.arguments) is ConvArgs
            step.arguments.header.dependent_launch = is_able
    return plan
