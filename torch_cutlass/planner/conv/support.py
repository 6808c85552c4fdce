"""Which kernels may run a convolution, and why the others may not."""

from dataclasses import replace
from math import prod

from ...catalog.conv.kernels import shipped
from ...catalog.conv.tables import pass_of, rank_of
from ...catalog.non_gemm import KINDS
from ...catalog.spec import KernelSpec
from ...catalog.targets import target_for
from ..gpus import Gpu
from ..plan import PlanError
from ..problem import Options
from ..support import why_not_these_options, why_not_this_gpu
from .implicit_gemm import MAX_EXTENT, ImplicitGemm
from .tensors import SPACE

MAX_TMA_STRIDE = 8


def why_unsupported(spec: KernelSpec, conv: ImplicitGemm, gpu: Gpu, options: Options) -> str | None:
    if spec.op not in KINDS["conv"]:
        return f"it computes {spec.op}, not a convolution"
    if reason := why_not_this_gpu(spec, gpu):
        return reason
    if spec.dtype_a != conv.dtype.name:
        return f"it multiplies {spec.dtype_a}, not {conv.dtype.name}"
    if (pass_of(spec) == "wgrad") != conv.is_weight_gradient:
        return f"it computes {'no' if conv.is_weight_gradient else 'a'} weight gradient"
    if rank_of(spec) < len(conv.form.stride):
        return "it has only two spatial axes"
    if conv.is_weight_gradient and conv.part_size(spec) >= 2 * MAX_EXTENT:
        return f"with its channels padded, the weight must have under {2 * MAX_EXTENT} elements"
    if conv.depth(spec, prod(conv.weight.shape[SPACE])) > MAX_EXTENT:
        return f"with its channels padded, a filter must have at most {MAX_EXTENT} elements"
    if spec.uses_tma and (reason := _why_not_tma(spec, conv)):
        return reason
    return why_not_these_options(spec, options)


def _why_not_tma(spec: KernelSpec, conv: ImplicitGemm) -> str | None:
    if conv.groups > 1:
        return "it takes no groups"
    # The spatial axes share 16 bits for each corner of the windows, and for a tap's offset.
    offsets = 1 << (16 // rank_of(spec))
    corners = range(-offsets // 2, offsets // 2)
    for window in (phase.window for axis in conv.axes for phase in axis):
        if window.stride > MAX_TMA_STRIDE:
            return f"TMA takes strides of up to {MAX_TMA_STRIDE}"
        if (window.taps - 1) * window.dilation >= offsets - 1:
            return f"TMA takes filters that span fewer than {offsets} places"
        if window.start not in corners or window.overhang not in corners:
            return f"TMA takes windows that start within {corners[-1]} places of the edges"
    return None


def check_extents(conv: ImplicitGemm) -> None:
    form = conv.form
    padding = max(map(abs, (*form.before, *form.after)))
    steps = max((*form.stride, *form.dilation))
    largest = max(
        prod(conv.y.shape[SPACE]),
        max(conv.x.shape[SPACE]) + 2 * padding,
        conv.groups * max(conv.channels, conv.filters),
        steps,
    )
    if largest > MAX_EXTENT:
        raise PlanError(
            f"{form.op}: a sample's pixels, each padded axis, the channels and each step must "
            f"be at most {MAX_EXTENT}, not {largest}; convolve slices of the input"
        )


def what_is_missing(conv: ImplicitGemm, gpu: Gpu, options: Options) -> str:
    device, arch = gpu.description, target_for(gpu.arch)
    specs = list(shipped(arch)) if arch else []
    if not specs:
        return f"there is no kernel for convolutions on {device}; they need a target from sm_80 on"
    unforced = replace(options, family=None)
    able = [spec for spec in specs if not why_unsupported(spec, conv, gpu, unforced)]
    if not able:
        return "the weight is too large for any kernel; convolve slices of its channels"
    if options.family not in (None, able[0].family):
        return (
            f"there is no {options.family} kernel for convolutions on {device}; "
            "leave the family option unset"
        )
    return (
        f"no kernel for {conv.dtype.name} convolutions is built for {device}; "
        f"run `torch-cutlass build --arch {arch} --op {able[0].op}`"
    )
