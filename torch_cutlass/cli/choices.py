"""The kernels and schedules that could run a call."""

from collections.abc import Callable, Iterator

from ..planner.planning import Choice, candidate_plans, tuning_key
from ..planner.problem import Problem
from ..runtime import packs, trust
from ..runtime.dispatch import record_plans


def choices_of(call: Callable[[], object]) -> tuple[str, Iterator[Choice]]:
    """Makes the call. Returns its tuning key, and the candidates with the planner's pick first.

    A problem that brings its own planner has neither.
    """
    with record_plans() as calls:
        call()
    if not any(isinstance(each.problem, Problem) for each in calls):
        return "", iter(())
    problem, planned = next((c.problem, c) for c in calls if isinstance(c.problem, Problem))
    specs = trust.trusted(packs.kernels(), planned.gpu, planned.options)
    plans = candidate_plans(problem, specs, planned.gpu, planned.options)
    return tuning_key(problem, planned.options), (choice for choice, _ in plans)
