"""Plans syrk, syr2k, symm and trmm: by a kernel that knows the triangle, or by a plain GEMM."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..catalog import blas3_abi
from ..catalog.kinds.blas3 import FORCED_ONLY
from ..catalog.spec import KernelSpec
from .blas3_call import Blas3Call
from .blas3_drafts import Draft
from .blas3_routes import through_cutlass, through_gemm, through_triangle
from .candidates import Choice
from .encoding import overlaps_launches
from .gpus import Gpu
from .interfaces import MAX_EXTENT, MAX_GRID_EXTENT, SM80_SWIZZLE
from .plan import Plan, PlanError
from .planning import NO_SCHEDULE, make_plan
from .problem import Options
from .schedules import TRIANGULAR
from .standalone import Standalone
from .support import runs_on, why_not_these_options


@dataclass(frozen=True)
class Blas3Problem(Standalone):
    call: Blas3Call
    # The measured choices for a GPU of this name, by tuning key.
    tuned: Callable[[str], Mapping[str, Choice]] = lambda gpu_name: {}

    @property
    def name(self) -> str:
        return self.call.op

    def tuning_key(self, options: Options) -> str:
        return f"{self.call} {options}"

    def plan(self, specs: Sequence[KernelSpec], gpu: Gpu, options: Options) -> Plan:
        draft, tuned = self._draft(gpu, options), self.tuned(gpu.name)
        if not all(self.call.out.shape):
            return draft.plan(None)
        if not self.call.k:
            draft.complete(blas3_abi.SYMMETRIC, None)
            return draft.plan(None)

        ranked, rejected = self.candidates(specs, gpu, options)
        wanted = tuned.get(self.tuning_key(options)) if tuned else None
        if measured := next((plan for choice, plan in ranked if choice == wanted), None):
            return replace(measured, rejected=rejected, is_tuned=True)
        plans = [plan for _, plan in ranked]
        if options.kernel in rejected:
            reason = rejected[options.kernel]
            raise PlanError(f"{self.name}: kernel {options.kernel} cannot run: {reason}")
        try:
            plans.append(through_gemm(draft, lambda x: make_plan(x, specs, gpu, options, tuned)))
        except PlanError as error:
            if not plans:
                raise PlanError(f"{self.name}: {str(error).removeprefix('gemm: ')}") from None
        return _best(plans, rejected, options)

    def candidates(
        self, specs: Sequence[KernelSpec], gpu: Gpu, options: Options
    ) -> tuple[list[tuple[Choice, Plan]], dict[str, str]]:
        """By the op's own kernels, best first, and the reason against each that has none."""
        found: list[tuple[Choice, Plan]] = []
        rejected = {}
        ops = (self.name, TRIANGULAR) if self.name == "syrk" else (self.name,)
        for spec in (spec for spec in specs if spec.op in ops):
            if reason := _why_not(spec, self.call, gpu, options):
                rejected[spec.name] = reason
                continue
            draft = self._draft(gpu, options)
            is_ours = spec.op == TRIANGULAR
            ways = list(
                through_triangle(draft, spec, options)
                if is_ours
                else [through_cutlass(draft, spec)]
            )
            found += [(Choice(spec.name, schedule), plan) for schedule, plan in ways]
            if not ways:
                rejected[spec.name] = NO_SCHEDULE
        return sorted(found, key=lambda each: each[1].seconds or 0), rejected

    def _draft(self, gpu: Gpu, options: Options) -> Draft:
        return Draft(self.call, gpu, overlaps_launches(gpu, options))


def _best(plans: list[Plan], rejected: dict[str, str], options: Options) -> Plan:
    def overruns_margin(plan: Plan) -> bool:
        return bool(options.sm_margin and plan.spec and not plan.spec.uses_tma)

    best, *others = sorted(plans, key=lambda plan: (overruns_margin(plan), plan.seconds or 0))
    losers: dict[str, str] = {}
    for plan in others:
        if plan.kernel and plan.kernel != best.kernel and plan.seconds and best.seconds:
            reason = f"estimated {plan.seconds / best.seconds - 1:.0%} slower"
            if overruns_margin(plan) and not overruns_margin(best):
                reason = "it cannot leave SMs free"
            losers.setdefault(plan.kernel, reason)
    # A GEMM's plan says of the op's own kernels only that they are no GEMM.
    of_gemm = {name: why for name, why in best.rejected.items() if name not in losers}
    return replace(best, rejected=losers | of_gemm | rejected)


def _why_not(spec: KernelSpec, call: Blas3Call, gpu: Gpu, options: Options) -> str | None:
    traits, is_forced = set(spec.traits), options.kernel == spec.name
    if not runs_on(spec.arch, gpu):
        return f"it is built for sm_{spec.arch}, and the {gpu.name} is sm_{gpu.arch}"
    if spec.operand.torch_name != call.a.dtype.torch_name:
        return f"it multiplies {spec.operand.torch_name}, not {call.a.dtype.torch_name}"
    for argument in ("hermitian",) if call.is_rank_update else ("hermitian", "left", "upper"):
        if (argument in traits) != getattr(call, argument):
            return f"it takes {argument}={argument in traits}"
    if "unit" in traits and not call.unit_diagonal:
        return "it takes unit_diagonal=True"
    if spec.dtype_a == "tf32" and not options.allow_tf32:
        return 'it rounds to TF32, which takes torch.set_float32_matmul_precision("high")'
    if traits & {*FORCED_ONLY, "tf32"} and not is_forced:
        return "it rounds more than the plain product does, so it runs only when forced by name"
    if options.batch_invariant and not is_forced:
        return "batch_invariant keeps to the plain GEMM, whose sums do not depend on the batch"
    return _why_too_large(spec, call) or why_not_these_options(spec, options)


def _why_too_large(spec: KernelSpec, call: Blas3Call) -> str | None:
    batch, m, n = call.batched(call.out).shape
    if max(batch, m, n, call.k) >= MAX_EXTENT:
        return f"it takes sizes below {MAX_EXTENT}"
    columns = MAX_GRID_EXTENT * SM80_SWIZZLE * spec.tile[1]
    if spec.family == "cutlass" and (batch > MAX_GRID_EXTENT or n > columns):
        return f"its grid holds {MAX_GRID_EXTENT} batches of {columns} columns"
    return None
