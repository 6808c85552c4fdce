"""The steps that run a convolution on the chosen kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...catalog.abi import ConvArgs, ConvAxis
from ...catalog.conv.tables import pass_of
from ...catalog.epilogues.activations import CODES
from ...catalog.spec import KernelSpec
from ..gemm.encoding import Writer
from ..gpus import Gpu
from ..matrices import as_matrix
from .cost import split_of
from .implicit_gemm import MAX_EXTENT, ImplicitGemm, pixels_of
from .tensors import CHANNEL, GROUP, OUTER, SPACE, ConvSequence, sliced, suits, swapped, tidied
from .windows import Phase

PARTS = "parts"


def steps_of(conv: ImplicitGemm, spec: KernelSpec, gpu: Gpu, workers: int) -> ConvSequence:
    sequence = ConvSequence()
    conv = replace(conv, x=sequence.operand(conv.x, spec))
    if conv.is_weight_gradient:
        conv = replace(conv, y=sequence.operand(conv.y, spec))
        _add_weight_gradient(sequence, conv, spec, gpu, workers)
        return sequence
    if pass_of(spec) == "dgrad":
        weight = swapped(sequence.operand(swapped(conv.weight), spec))
    else:
        weight = sequence.operand(conv.weight, spec)
    result, vector = conv.y, spec.operand_alignment
    is_direct = not spec.uses_tma or suits(result, spec)
    y = tidied(result if is_direct else sequence.padded_like(result, vector), vector)
    conv = replace(conv, weight=weight, y=y)
    for launch in conv.launches:
        for piece in _pieces(conv, launch):
            sequence.launches.append(_writer(piece, launch, workers).step(spec.name))
    if not is_direct:
        sequence.copy(y, result)
    return sequence


def _add_weight_gradient(
    sequence: ConvSequence, conv: ImplicitGemm, spec: KernelSpec, gpu: Gpu, workers: int
) -> None:
    (launch,), parts = conv.launches, 0
    for piece in _pieces(conv, launch):
        writer = _writer(piece, launch, workers)
        arguments = writer.arguments
        pixels = piece.batch * pixels_of(launch)
        arguments.splits, arguments.split_steps = split_of(conv, spec, pixels, gpu, workers)
        arguments.first_part = parts
        parts += arguments.splits
        writer.relocate(arguments, "parts", PARTS)
        sequence.launches.append(writer.step(spec.name))
    arguments.summed_parts = parts
    sequence.reserve(PARTS, spec.accumulator, parts * conv.part_size(spec))


def _pieces(conv: ImplicitGemm, launch: tuple[Phase, ...]) -> Iterator[ImplicitGemm]:
    """One phase of `y`, in as many samples at a time as a kernel can count the pixels of."""
    y, most = conv.y, MAX_EXTENT // pixels_of(launch)
    for axis, phase in enumerate(launch, SPACE.start):
        y = sliced(y, axis, phase.first, phase.window.y_size, phase.step)
    for first in range(0, max(conv.batch, 1), most):
        part = (OUTER, first, min(most, conv.batch - first))
        yield replace(conv, x=sliced(conv.x, *part), y=sliced(y, *part))


def _writer(conv: ImplicitGemm, launch: Sequence[Phase], workers: int) -> Writer:
    sizes = {name: getattr(conv, name) for name in ("batch", "groups", "channels", "filters")}
    writer = Writer(ConvArgs, workers=workers, splits=1, **sizes)
    arguments = writer.arguments
    arguments.activation, arguments.out_bits = CODES[conv.form.activation], conv.form.out_bits
    arguments.axes[:] = [ConvAxis(*phase.window) for phase in launch]
    for role in ("x", "weight", "y"):
        view, part = getattr(conv, role), getattr(arguments, role)
        part.data, part.dtype = view.offset * view.dtype.bits // 8, view.dtype.code
        part.group, part.outer, part.channel = (view.strides[i] for i in (GROUP, OUTER, CHANNEL))
        part.spatial[:] = view.strides[SPACE]
        writer.relocate(part, "data", view.buffer)
    for role in ("scale", "bias"):
        if row := getattr(conv, role):
            writer.matrices({role: as_matrix(row, (), (), (conv.groups * conv.filters,))})
    arguments.bias.row_stride = 0
    return writer
