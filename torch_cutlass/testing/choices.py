"""The kernels and schedules that could run a call."""

from collections.abc import Callable, Iterator

from ..planner.blas3.problem import Blas3Problem
from ..planner.planning import Config, candidate_plans, tuning_key
from ..planner.problem import Problem
from ..runtime import packs, verification
from ..runtime.dispatch import record_plans
from ..runtime.old_packs import packs_can_run


def choices_of(call: Callable[[], object]) -> tuple[str, Iterator[Config]]:
    """Makes the call. Returns its tuning key, and the candidates with the planner's pick first.

    A BLAS 3 call lists those of its own kernels. Other problems with their own planner have none.
    """
    with record_plans() as calls:
        call()
    for _, problem, _, options, gpu, _ in calls:
        if not isinstance(problem, Problem | Blas3Problem):
            continue
        specs = verification.admitted(packs.kernels(), gpu, options)
        if isinstance(problem, Blas3Problem):
            ranked = problem.candidates(specs, gpu, options)[0]
            return problem.tuning_key(options), (choice for choice, _ in ranked)
        plans = candidate_plans(problem, specs, gpu, options)
        return tuning_key(problem, options), (
            choice for choice, plan in plans if packs_can_run(plan)
        )
    return "", iter(())
