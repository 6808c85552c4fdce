"""A convolution's tensors as views of six axes, and the copies that make kernels able to read them.

The axes are the group, the sample or filter, three of space, and the channel.
"""

from dataclasses import replace
from math import prod

from ...catalog.abi import NibblesArgs
from ...catalog.conv.tables import DIRECT, run_of
from ...catalog.dtypes import DType
from ...catalog.spec import KernelSpec
from ..gemm.encoding import Writer, clear_step
from ..gemm.launch_sequence import LaunchSequence
from ..gemm.launches import Copy
from ..matrices import MAX_TMA_STRIDE_BYTES, TMA_FILL_SPAN_BYTES, Matrix, round_up
from ..plan import NIBBLES
from ..views import TMA_ALIGNMENT_BYTES, View, packed_strides

GROUP, OUTER, CHANNEL = 0, 1, 5
SPACE = slice(2, 5)


def six_axes(view: View, groups: int, *, is_weight: bool = False) -> View:
    """Groups divide the first axis of a weight, and the second of other tensors."""
    outer, channel, *space = zip(view.shape, view.strides, strict=True)
    size, stride = outer if is_weight else channel
    share = (size // groups, stride)
    outer, channel = (share, channel) if is_weight else (outer, share)
    axes = [(groups, prod(share)), outer, *[(1, 0)] * (3 - len(space)), *space, channel]
    shape, strides = zip(*axes, strict=True)
    return replace(view, shape=shape, strides=strides)


def swapped(view: View) -> View:
    """A weight with its filters for channels, and its channels for filters."""
    shape, strides = (
        (axes[GROUP], axes[CHANNEL], *axes[SPACE], axes[OUTER])
        for axes in (view.shape, view.strides)
    )
    return replace(view, shape=shape, strides=strides)


def sliced(view: View, axis: int, first: int, size: int, step: int = 1) -> View:
    shape, strides = list(view.shape), list(view.strides)
    offset = view.offset + first * strides[axis]
    shape[axis], strides[axis] = size, step * strides[axis]
    return replace(view, shape=tuple(shape), strides=tuple(strides), offset=offset)


def suits(view: View, spec: KernelSpec) -> bool:
    """Whether the kernel can run along the view's last axis in place."""
    if 0 in view.shape or spec.schedule == DIRECT:
        return True
    vector, size = spec.operand_alignment, view.dtype.bytes
    if view.shape[CHANNEL] % vector or (view.shape[CHANNEL] > 1 and view.strides[CHANNEL] != 1):
        return False
    axes = [axis for axis in zip(view.shape[:CHANNEL], view.strides, strict=False) if axis[0] > 1]
    if vector > 1 and (view.misalignment + view.offset * size) % TMA_ALIGNMENT_BYTES:
        return False
    if any(stride % vector for _, stride in axes):
        return False
    if not spec.uses_tma:
        return True
    span = (sum((count - 1) * stride for count, stride in axes) + view.shape[CHANNEL]) * size
    # The driver may judge a tensor map's span by its sizes, or by its last stride.
    mapped = max([prod(view.shape), *map(prod, axes)]) * size
    if span < TMA_FILL_SPAN_BYTES <= mapped or mapped >= MAX_TMA_STRIDE_BYTES:
        return False
    return all(stride for _, stride in axes)


def tidied(view: View, vector: int) -> View:
    """With the strides that axes of size 1 would have if they were packed, as TMA wants."""
    strides, extent = list(view.strides), 1
    for axis in reversed(range(len(strides))):
        strides[axis] = strides[axis] if view.shape[axis] > 1 else extent
        extent = round_up(max(extent, view.shape[axis] * strides[axis]), vector)
    return replace(view, strides=tuple(strides))


class ConvSequence(LaunchSequence):
    def padded_like(self, view: View, multiple: int) -> View:
        """New channels-last memory, with room for each group's channels to be such a multiple."""
        groups, *outer, channels = view.shape
        shape = (*outer, groups, round_up(channels, multiple))
        *strides, group, _ = packed_strides(shape)
        name = self.reserve(f"padded_{view.buffer}", view.dtype, prod(shape))
        return View(name, view.dtype, view.shape, (group, *strides, 1))

    def copy(self, source: View, target: View) -> None:
        def matrix(view: View) -> Matrix:
            axes = zip(view.shape, view.strides, strict=True)
            kept = tuple(axis for axis in axes if axis[0] > 1)
            return Matrix(view.buffer, view.dtype, (kept,), view.offset)

        self.launches.append(Copy(matrix(source), matrix(target)))

    def operand(self, view: View, spec: KernelSpec) -> View:
        """The view, or a copy of it that the kernel can read along its last axis."""
        vector, run, has_nibbles = spec.operand_alignment, run_of(spec), spec.operand.bits == 4
        if 0 in view.shape:
            return view
        name, multiple = view.buffer, max(vector, run)
        is_padded = view.shape[CHANNEL] % multiple != 0
        # Packing takes a whole buffer at once.
        has_gaps = has_nibbles and tidied(view, 1).strides != packed_strides(view.shape)
        is_copied = is_padded or has_gaps or not suits(view, spec)
        if is_copied:
            source, view = view, self.padded_like(view, multiple)
            if is_padded and not spec.uses_tma:  # TMA fills with zeros by itself.
                words = self.workspace[-1].shape[0] * view.dtype.bytes // 4
                self.launches.append(clear_step(view.buffer, words))
            self.copy(source, view)
        if is_copied or has_nibbles or run > 1:
            self.copies.append(name)
        view = tidied(view, vector)
        size = prod(view.shape[:CHANNEL]) * round_up(view.shape[CHANNEL], multiple)
        view = self._interleaved(view, run, size) if run > 1 else view
        return self._packed(view, spec.operand, size) if has_nibbles else view

    def _interleaved(self, view: View, run: int, size: int) -> View:
        """A copy in NC/xHWx layout, with x = `run`. Its channel stride is that of one run."""
        shape = (*view.shape[:2], -(-view.shape[CHANNEL] // run), *view.shape[SPACE], run)
        strides = (*view.strides[:2], run, *view.strides[SPACE], 1)
        name = self.reserve(f"interleaved_{view.buffer}", view.dtype, size)
        target = View(name, view.dtype, shape, packed_strides(shape))
        self.copy(replace(view, shape=shape, strides=strides), target)
        group, outer, channel, *space, _ = target.strides
        return replace(target, shape=view.shape, strides=(group, outer, *space, channel))

    def _packed(self, view: View, dtype: DType, size: int) -> View:
        name = self.reserve(f"packed_{view.buffer}", view.dtype, size // 2)
        writer = Writer(NibblesArgs, source=view.offset, count=size // 8)
        writer.relocate(writer.arguments, "source", view.buffer)
        writer.relocate(writer.arguments, "target", name)
        self.launches.append(writer.step(NIBBLES))
        return View(name, dtype, view.shape, view.strides)
