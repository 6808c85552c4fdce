"""A BLAS 3 call runs on a kernel that knows the triangle, or on a plain GEMM."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ...catalog import abi
from ...catalog.spec import KernelSpec
from ..gemm.candidates import Config
from ..gpus import Gpu
from ..plan import Plan, PlanError
from ..planning import make_plan
from ..problem import Options
from ..schedules import TRIANGULAR
from ..standalone import Standalone
from ..support import NO_SCHEDULE, OVERRUNS_MARGIN, check_forced, overruns_margin, why_slower
from .algorithms import through_cutlass, through_gemm, through_triangle
from .call import Blas3Call
from .sequence import Blas3Sequence
from .support import why_unsupported


@dataclass(frozen=True)
class Blas3Problem(Standalone):
    call: Blas3Call
    # The measured choices for a GPU of this name, by tuning key.
    tuned: Callable[[str], Mapping[str, Config]] = lambda gpu_name: {}

    @property
    def name(self) -> str:
        return self.call.op

    def tuning_key(self, options: Options) -> str:
        return f"{self.call} {options}"

    def plan(self, specs: Sequence[KernelSpec], gpu: Gpu, options: Options) -> Plan:
        sequence, tuned = Blas3Sequence(self.call, gpu), self.tuned(gpu.name)
        if not all(self.call.out.shape):
            return sequence.priced(None)
        if not self.call.k:
            sequence.complete(abi.SYMMETRIC, None)
            return sequence.priced(None)

        ranked, rejected = self.candidates(specs, gpu, options)
        wanted = tuned.get(self.tuning_key(options)) if tuned else None
        if measured := next((plan for choice, plan in ranked if choice == wanted), None):
            return replace(measured, rejected=rejected, is_tuned=True)
        plans = [plan for _, plan in ranked]
        check_forced(self.name, rejected, options)
        try:
            plans.append(through_gemm(sequence, lambda x: make_plan(x, specs, gpu, options, tuned)))
        except PlanError as error:
            if not plans:
                raise PlanError(f"{self.name}: {str(error).removeprefix('gemm: ')}") from None
        return _best(plans, rejected, options)

    def candidates(
        self, specs: Sequence[KernelSpec], gpu: Gpu, options: Options
    ) -> tuple[list[tuple[Config, Plan]], dict[str, str]]:
        """The plans on the op's own kernels, best first, and why each other one has none."""
        found: list[tuple[Config, Plan]] = []
        rejected = {}
        ops = (self.name, TRIANGULAR) if self.name == "syrk" else (self.name,)
        for spec in (spec for spec in specs if spec.op in ops):
            if reason := why_unsupported(spec, self.call, gpu, options):
                rejected[spec.name] = reason
                continue
            through = through_triangle if spec.op == TRIANGULAR else through_cutlass
            ways = through(Blas3Sequence(self.call, gpu), spec, options)
            found += [(Config(spec.name, schedule), plan) for schedule, plan in ways]
            if not ways:
                rejected[spec.name] = NO_SCHEDULE
        return sorted(found, key=lambda each: each[1].seconds or 0), rejected


def _best(plans: list[Plan], rejected: dict[str, str], options: Options) -> Plan:
    def overruns(plan: Plan) -> bool:
        return plan.spec is not None and overruns_margin(plan.spec, options)

    best, *others = sorted(plans, key=lambda plan: (overruns(plan), plan.seconds or 0))
    losers: dict[str, str] = {}
    for plan in others:
        if plan.kernel and plan.kernel != best.kernel and plan.seconds and best.seconds:
            reason = why_slower(plan.seconds, best.seconds)
            if overruns(plan) and not overruns(best):
                reason = OVERRUNS_MARGIN
            losers.setdefault(plan.kernel, reason)
    # A GEMM's plan says of the op's own kernels only that they are no GEMM.
    of_gemm = {name: why for name, why in best.rejected.items() if name not in losers}
    return replace(best, rejected=losers | of_gemm | rejected)
