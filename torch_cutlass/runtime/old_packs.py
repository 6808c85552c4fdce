"""Keeps a call away from kernels that were built without its activation or its epilogue."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..catalog.epilogues.activations import CODES
from ..catalog.features import Features, pack_features
from ..catalog.spec import KernelSpec
from ..planner.plan import Plan, PlanError, Step
from . import packs
from .libraries import REPLACE


def plan_avoiding_old_packs(
    op: str, specs: Sequence[KernelSpec], plan_with: Callable[[Sequence[KernelSpec]], Plan]
) -> Plan:
    """Plans again, with fewer kernels, until each step's pack has all that the step asks of it."""
    plan = plan_with(specs)
    withheld: dict[str, str] = {}
    while fault := _first_fault(plan):
        kernel, pack, lack = fault
        reason = f"{pack.path} is from another release of torch_cutlass, and lacks {lack}"
        # The other family may not need it: CUTLASS's GEMMs leave activations to a second kernel.
        withheld |= {
            spec.name: reason
            for spec in specs
            if spec.family == kernel.family and packs.pack_of(spec.name) is pack
        }
        try:
            plan = plan_with([spec for spec in specs if spec.name not in withheld])
        except PlanError:
            raise PlanError(f"{op}: {reason}; {REPLACE}") from None
    return replace(plan, rejected={**plan.rejected, **withheld}) if withheld else plan


def packs_can_run(plan: Plan) -> bool:
    return _first_fault(plan) is None


def _first_fault(plan: Plan) -> tuple[KernelSpec, packs.Pack, str] | None:
    for step in plan.steps:
        pack = packs.pack_of(step.entry)
        if pack and not pack.is_current:
            spec = pack.specs[step.entry]
            if lack := _lack(spec, step, pack.features):
                return spec, pack, lack
    return None


def _lack(spec: KernelSpec, step: Step, built: Features) -> str | None:
    if built.epilogues.get(spec.op) != pack_features().epilogues.get(spec.op):
        return f"this release's epilogue of {spec.op}"
    # A GEMM has it in its epilogue, and a convolution in its own struct.
    code = getattr(getattr(step.arguments, "epilogue", step.arguments), "activation", 0)
    if code and built.activations[code - 1 : code] != [wanted := list(CODES)[code]]:
        return f"the activation {wanted!r}"
    return None
