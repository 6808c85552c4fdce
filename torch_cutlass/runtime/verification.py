"""Which kernels dispatch may use on an architecture where they have never run.

Only such a GPU needs this module, so the rest of the runtime imports it late.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ..catalog.spec import KernelSpec
from ..planner.gpus import Gpu
from ..planner.plan import Plan, PlanError
from ..planner.planning import Config, make_plan
from ..planner.problem import Options, Problem
from ..planner.standalone import Standalone
from ..planner.support import runs_on
from . import verify_results
from .devices import has_run
from .notices import NeverRunWarning, warn_once

VERIFY = "`torch-cutlass verify`"
UNVERIFIED = f"it is compiled, never run, and has not passed {VERIFY} on this GPU model"
FAILED = f"it failed {VERIFY} on this GPU model"


def results_for(specs: Sequence[KernelSpec], gpu: Gpu) -> dict[str, bool | None]:
    """Whether each loaded kernel for this GPU passed, by name. None if it has not been tried."""
    names = [spec.name for spec in specs if runs_on(spec.arch, gpu)]
    if not (table := verify_results.stored_table(verify_results.record_path(), gpu.name)):
        return dict.fromkeys(names)
    return {name: table.get(verify_results.build_of(name), {}).get(name) for name in names}


def withheld(
    specs: Sequence[KernelSpec], results: Mapping[str, bool | None], options: Options
) -> dict[str, str]:
    """Why dispatch must leave a kernel out, by its name."""
    if options.kernel:
        return {}
    reasons = {}
    for spec in specs:
        if (passed := results.get(spec.name)) is False:
            reasons[spec.name] = FAILED
        elif not passed and spec.family == "dsl" and options.family is None:
            reasons[spec.name] = UNVERIFIED
    return reasons


def admitted(specs: Sequence[KernelSpec], gpu: Gpu, options: Options) -> Sequence[KernelSpec]:
    """The loaded kernels that dispatch may choose on this GPU."""
    if has_run(gpu):
        return specs
    reasons = withheld(specs, results_for(specs, gpu), options)
    return [spec for spec in specs if spec.name not in reasons]


def guarded_plan(
    problem: Problem | Standalone,
    specs: Sequence[KernelSpec],
    gpu: Gpu,
    options: Options,
    tuned: Mapping[str, Config],
    is_loaded: bool,
) -> tuple[Plan, Mapping[str, str]]:
    """`make_plan` over the admitted kernels, and why each of the others was withheld."""
    results = results_for(specs, gpu) if is_loaded else {}
    # A kernel for another GPU is left to the planner, which rejects it for that reason.
    reasons = withheld([spec for spec in specs if runs_on(spec.arch, gpu)], results, options)

    def plan_without(*causes: str) -> Plan:
        others = [spec for spec in specs if reasons.get(spec.name) not in causes]
        return make_plan(problem, others, gpu, options, tuned)

    try:
        plan = plan_without(FAILED, UNVERIFIED)
    except PlanError:
        if not reasons:
            raise
        raise _refusal(problem.name, gpu, plan_without) from None
    if None in results.values():
        warn_once(_notice(gpu), NeverRunWarning)
    return replace(plan, rejected={**plan.rejected, **reasons}) if plan.spec else plan, reasons


def _notice(gpu: Gpu) -> str:
    return (
        f"torch_cutlass: the kernels for the {gpu.name} (sm_{gpu.arch}) were compiled, never run, "
        f"so dispatch defaults to the cutlass family. {VERIFY} checks each kernel on this GPU "
        "against exact results: dsl kernels that pass join dispatch, and any that fail leave it."
    )


def _refusal(op: str, gpu: Gpu, plan_without: Callable[..., Plan]) -> PlanError:
    """Why no admitted kernel can run the problem."""
    try:
        plan_without(FAILED)
    except PlanError:
        try:
            kernel = plan_without().kernel
        except PlanError as error:
            return error
        return PlanError(
            f"{op}: every kernel that could run this failed {VERIFY} on the {gpu.name}; "
            f"run that again after a rebuild, or force one with options(kernel={kernel!r})"
        )
    return PlanError(
        f"{op}: on the {gpu.name} only dsl kernels can run this, and they were compiled, "
        f'never run; run {VERIFY}, or force them with options(family="dsl")'
    )
