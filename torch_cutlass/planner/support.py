"""The rules by which the planner of every op admits a kernel, or says why not."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches

from ..catalog.spec import FAMILIES, KernelSpec
from ..catalog.targets import is_compatible
from ..catalog.variants import why_only_forced
from .gpus import Gpu
from .plan import PlanError
from .problem import Options

NO_SCHEDULE = "it has no schedule for these sizes and options"
OVERRUNS_MARGIN = "it cannot leave SMs free"
NEEDS_FAST_ACCUM = "it keeps its sums in the tensor cores, which takes fast_accum=True"
ROUNDS_OTHERWISE = "batch_invariant keeps to kernels that round alike"
TF32_SWITCH = 'torch.set_float32_matmul_precision("high"), and no NVIDIA_TF32_OVERRIDE=0'

# The kernels that may run a problem, and by name the reason against each other.
Admission = tuple[list[KernelSpec], dict[str, str]]


def runs_on(arch: int, gpu: Gpu) -> bool:
    return is_compatible(arch, gpu.arch)


def check_options(operation: str, specs: Sequence[KernelSpec], gpu: Gpu, options: Options) -> None:
    if not 0 <= options.sm_margin < gpu.sms:
        raise PlanError(
            f"{operation}: sm_margin must be from 0 to {gpu.sms - 1}, since the {gpu.name} has "
            f"{gpu.sms} SMs, not {options.sm_margin}"
        )
    if options.family not in (None, *FAMILIES):
        raise PlanError(
            f"{operation}: family must be one of {list(FAMILIES)}, not {options.family!r}"
        )
    if options.kernel is not None and all(spec.name != options.kernel for spec in specs):
        near = get_close_matches(options.kernel, [spec.name for spec in specs])
        hint = f"the nearest are {', '.join(near)}" if near else "kernels() lists those that are"
        raise PlanError(f"{operation}: no kernel named {options.kernel!r} is loaded; {hint}")


def why_not_this_gpu(spec: KernelSpec, gpu: Gpu) -> str | None:
    if runs_on(spec.arch, gpu):
        return None
    return f"it is built for sm_{spec.arch}, and the {gpu.name} is sm_{gpu.arch}"


def why_not_these_options(spec: KernelSpec, options: Options) -> str | None:
    if spec.dtype_a == "tf32" and not options.allow_tf32:
        return f"it rounds to TF32, which takes {TF32_SWITCH}"
    if (flaw := why_only_forced(spec)) and options.kernel != spec.name:
        return f"{flaw}, so it runs only when forced by name"
    if options.family not in (None, spec.family):
        return f"options ask for the {options.family} family"
    if options.kernel not in (None, spec.name):
        return "options ask for another kernel"
    return None


def sift(
    op: str,
    specs: Iterable[KernelSpec],
    why_not: Callable[[KernelSpec], str | None],
    what_is_missing: Callable[[], str],
    options: Options,
) -> Admission:
    """Admits at least one, or raises. Those that overrun the margin lose, unless all do."""
    able, rejected = [], {}
    for spec in specs:
        if reason := why_not(spec):
            rejected[spec.name] = reason
        else:
            able.append(spec)
    check_forced(op, rejected, options)
    if not able:
        raise PlanError(f"{op}: {what_is_missing()}")
    overrunning = {spec.name: OVERRUNS_MARGIN for spec in able if overruns_margin(spec, options)}
    keeping = [spec for spec in able if spec.name not in overrunning]
    return (keeping, rejected | overrunning) if keeping else (able, rejected)


def check_forced(op: str, rejected: Mapping[str, str], options: Options) -> None:
    if options.kernel and options.kernel in rejected:
        raise PlanError(f"{op}: kernel {options.kernel} cannot run: {rejected[options.kernel]}")


def overruns_margin(spec: KernelSpec, options: Options) -> bool:
    """An SM80-style kernel has a block for each tile, and so takes every SM."""
    return options.sm_margin > 0 and not spec.uses_tma


def why_slower(seconds: float, best_seconds: float) -> str:
    return f"estimated {seconds / best_seconds - 1:.0%} slower"


def fastest(seconds: Mapping[KernelSpec, float]) -> tuple[KernelSpec, dict[str, str]]:
    """The fastest kernel, and by name how far each other one is behind, nearest first."""
    best, *others = sorted(seconds, key=seconds.__getitem__)
    return best, {spec.name: why_slower(seconds[spec], seconds[best]) for spec in others}
