"""Keeps a call away from kernels that were built before something that it uses was added."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..catalog.epilogues.activations import CODES
from ..catalog.features import Features, leaves, pack_features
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
            if lack := _lack_of_kernel(spec, pack.features) or _lack(step, pack.features):
                return spec, pack, lack
    return None


def _lack_of_kernel(spec: KernelSpec, built: Features) -> str | None:
    is_same = built.epilogues.get(spec.op) == pack_features().epilogues.get(spec.op)
    return None if is_same else f"this release's epilogue of {spec.op}"


def _lack(step: Step, built: Features) -> str | None:
    """A field that holds zeros, and that no address is put into, means what it did before."""
    data, relocated = bytes(step.arguments), [each.position for each in step.relocations]
    for struct, name, offset in leaves(step.arguments):
        kind = type(struct)
        if name == "activation" and (code := struct.activation):
            wanted = list(CODES)[code]
            if built.activations[code - 1 : code] != [wanted]:
                return f"the activation {wanted!r}"
        elif name not in built.fields.get(kind.__name__, ()):
            field = getattr(kind, name)
            start = offset + field.offset
            end = start + field.size
            if any(data[start:end]) or any(start <= position < end for position in relocated):
                return f"the argument {kind.__name__}.{name}"
    return None
