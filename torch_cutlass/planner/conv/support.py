"""Which kernels may run a convolution, and why the others may not."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod

from ...catalog.conv.kernels import shipped
from ...catalog.conv.tables import pass_of, rank_of
from ...catalog.non_gemm import KINDS
from ...catalog.spec import KernelSpec
from ..gpus import Gpu
from ..plan import PlanError
from ..problem import Options
from ..support import (
    Admission,
    arch_for,
    sift,
    why_not_these_options,
    why_not_this_gpu,
    within_margin,
)
from .implicit_gemm import MAX_EXTENT, Task
from .tensors import SPACE

MAX_TMA_STRIDE = 8


def why_unsupported(spec: KernelSpec, task: Task, gpu: Gpu, options: Options) -> str | None:
    if spec.op not in KINDS["conv"]:
        return f"it computes {spec.op}, not a convolution"
    if reason := why_not_this_gpu(spec, gpu):
        return reason
    if spec.dtype_a != task.dtype.name:
        return f"it multiplies {spec.dtype_a}, not {task.dtype.name}"
    if (pass_of(spec) == "wgrad") != task.is_weight_gradient:
        return f"it computes {'no' if task.is_weight_gradient else 'a'} weight gradient"
    if rank_of(spec) < len(task.form.stride):
        return "it has only two spatial axes"
    if task.is_weight_gradient and task.part_size(spec) >= 2 * MAX_EXTENT:
        return f"with its channels padded, the weight must have under {2 * MAX_EXTENT} elements"
    if task.depth(spec, prod(task.weight.shape[SPACE])) > MAX_EXTENT:
        return f"with its channels padded, a filter must have at most {MAX_EXTENT} elements"
    if spec.uses_tma and (reason := _why_not_tma(spec, task)):
        return reason
    return why_not_these_options(spec, options)


def _why_not_tma(spec: KernelSpec, task: Task) -> str | None:
    if task.groups > 1:
        return "it takes no groups"
    # The spatial axes share 16 bits for each corner of the windows, and for a tap's offset.
    offsets = 1 << (16 // rank_of(spec))
    corners = range(-offsets // 2, offsets // 2)
    for window in (phase.window for axis in task.axes for phase in axis):
        if window.stride > MAX_TMA_STRIDE:
            return f"TMA takes strides of up to {MAX_TMA_STRIDE}"
        if (window.taps - 1) * window.dilation >= offsets - 1:
            return f"TMA takes filters that span fewer than {offsets} places"
        if window.start not in corners or window.overhang not in corners:
            return f"TMA takes windows that start within {corners[-1]} places of the edges"
    return None


def check_extents(task: Task) -> None:
    form = task.form
    padding = max(map(abs, (*form.before, *form.after)))
    steps = max((*form.stride, *form.dilation))
    largest = max(
        prod(task.y.shape[SPACE]),
        max(task.x.shape[SPACE]) + 2 * padding,
        task.groups * max(task.channels, task.filters),
        steps,
    )
    if largest > MAX_EXTENT:
        raise PlanError(
            f"{form.op}: a sample's pixels, each padded axis, the channels and each step must "
            f"be at most {MAX_EXTENT}, not {largest}; convolve slices of the input"
        )


def admit(task: Task, specs: Sequence[KernelSpec], gpu: Gpu, options: Options) -> Admission:
    """The kernels that may run the task, at least one, and the reason against each other."""
    why_not = partial(why_unsupported, task=task, gpu=gpu, options=options)
    admitted, rejected = sift(task.form.op, specs, why_not, options)
    if not admitted:
        raise PlanError(f"{task.form.op}: {_what_is_missing(task, gpu, options)}")
    return within_margin(admitted, rejected, options)


def _what_is_missing(task: Task, gpu: Gpu, options: Options) -> str:
    device, arch = gpu.description, arch_for(gpu)
    specs = list(shipped(arch)) if arch else []
    if not specs:
        return f"there is no kernel for convolutions on {device}; they need a target from sm_80 on"
    unforced = replace(options, family=None)
    able = [spec for spec in specs if not why_unsupported(spec, task, gpu, unforced)]
    if not able:
        return "the weight is too large for any kernel; convolve slices of its channels"
    if options.family not in (None, able[0].family):
        return (
            f"there is no {options.family} kernel for convolutions on {device}; "
            "leave the family option unset"
        )
    return (
        f"no kernel for {task.dtype.name} convolutions is built for {device}; "
        f"run `torch-cutlass build --arch {arch} --op {able[0].op}`"
    )
