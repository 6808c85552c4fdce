"""conv2d, conv3d, conv_transpose2d and quantized_conv2d."""

from dataclasses import dataclass, replace
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_cutlass

from .bounds import Arithmetic, Ball, Expected, Keep
from .draws import Draw, Span
from .layouts import Shape, extent
from .problems import FLOATS, HALVES, Builder, Problem, unit_of

# The spans of the channels, of the filters, and of all the pixels in a batch.
REGIMES: dict[tuple[Span, Span, int], float] = {
    ((1, 20), (1, 20), 300): 35,
    ((1, 140), (1, 140), 200): 42,
    ((1, 70), (100, 300), 300): 8,
    ((200, 600), (1, 70), 100): 5,
    ((1, 32), (1, 32), 3000): 9,
    ((1, 16), (1, 16), 30_000): 1,
}


@dataclass(frozen=True)
class Geometry:
    x: Shape
    weight: Shape
    result: Shape
    stride: Shape
    before: Shape
    after: Shape
    dilation: Shape
    groups: int
    # None unless it is transposed.
    output_padding: Shape | None

    @property
    def depth(self) -> int:
        return self.x[1] // self.groups * prod(self.weight[2:])

    @property
    def longest(self) -> int:
        pixels = self.x[0] * max(prod(self.x[2:]), prod(self.result[2:]))
        return max(self.depth, self.result[1] // self.groups * prod(self.weight[2:]), pixels)

    def convolved(self, x: Tensor, weight: Tensor) -> Tensor:
        if not (x.numel() and weight.numel()):
            return x.new_zeros(self.result)
        if self.output_padding is not None:
            return F.conv_transpose2d(
                x, weight, None, self.stride, self.before, self.output_padding, self.groups,
                self.dilation,
            )  # fmt: skip
        sides = zip(self.before[::-1], self.after[::-1], strict=True)
        padded = F.pad(x, [amount for pair in sides for amount in pair])
        convolve = F.conv2d if len(self.stride) == 2 else F.conv3d
        return convolve(padded, weight, None, self.stride, 0, self.dilation, self.groups)


def _geometry(draw: Draw, op: str, transposed: bool, groups: int, named: str | None) -> Geometry:
    rank = 3 if op == "conv3d" else 2
    *spans, pixels = draw.span(REGIMES)
    spans = [(1, min(high, 160 // groups)) if groups > 1 else (low, high) for low, high in spans]
    channels, filters = map(draw.size, ("channels", "filters"), spans)
    batch = draw.size("batch", (1, 5), is_stepped=False)
    # What the reference has time for.
    taps_left = 2**17 // max(1, groups * channels * filters)
    pixels //= max(1, batch) * (4 if groups > 1 else 1)
    axes = []
    for axis in range(rank):
        most_taps = min(taps_left, draw.span({3: 8, 7: 1}))
        taps = draw.size(f"taps{axis}", (1, most_taps), least=1, is_stepped=False)
        taps_left //= taps
        stride = 1 if named == "same" else draw.pick(f"stride{axis}", (1, 2, 2, 2, 2, 3, 4, 9), 0.3)
        dilation = draw.pick(f"dilation{axis}", (1, 2, 2, 3, 5), 0.2)
        span = dilation * (taps - 1) + 1
        before = after = 0 if named else draw.pick(f"padding{axis}", (0, 1, 1, 1, 2, 3, 6), 0.6)
        if named == "same":
            before, after = (span - 1) // 2, span // 2
        extras = range(max(stride, dilation) if op == "conv_transpose2d" else 1)
        extra = draw.pick(f"extra{axis}", extras)
        if transposed:
            least, pixels = 1 - (span + extra - 2 * before - 1) // stride, pixels // stride
        else:
            least = span - before - after
        most = round(max(pixels, 1) ** (1 / (rank - axis)) * (1.5 if axis < rank - 1 else 1))
        size = draw.size(f"size{axis}", (1, most), least=max(least, 1), is_stepped=False)
        if transposed:
            out = (size - 1) * stride + span + extra - 2 * before
        else:
            out = (size + before + after - span) // stride + 1
        pixels //= size if transposed else out
        axes.append((size, taps, out, stride, before, after, dilation, extra))
    sizes, taps, outs, *steps, extra = zip(*axes, strict=True)
    weight = (groups * channels, filters) if transposed else (groups * filters, channels)
    shapes = (batch, groups * channels, *sizes), (*weight, *taps), (batch, groups * filters, *outs)
    return Geometry(*shapes, *steps, groups, extra if transposed else None)


def _memory_format(build: Builder, name: str) -> torch.memory_format | None:
    """The input's, where its strides leave no doubt."""
    layout = build.operands[name].layout
    if len(layout.shape) < 4 or min(layout.shape) < 2 or layout.is_neg:
        return None
    stand_in = torch.empty(extent(layout.shape, layout.strides), dtype=torch.uint8)
    stand_in = stand_in.as_strided(layout.shape, layout.strides)
    last = torch.channels_last if len(layout.shape) == 4 else torch.channels_last_3d
    formats = (torch.contiguous_format, last)
    return next((each for each in formats if stand_in.is_contiguous(memory_format=each)), None)


def convolution(op: str, build: Builder) -> Problem:
    draw, transposed = build.draw, op == "conv_transpose2d"
    dtype = draw.pick("dtype", (*HALVES, *FLOATS))
    groups = draw.pick("groups", (1, 2, 3, 4, 16, 40), 0.2)
    named = None if transposed else draw.pick("padding", (None, "same", "same", "valid"), 0.15)
    geometry = _geometry(draw, op, transposed, groups, named)
    start = int(geometry.x[0] == 1 and draw.flag("unbatched", 0.3))
    activation = build.activation()
    arithmetic = Arithmetic(dtype, dtype, geometry.depth, geometry.longest, activation)
    orders = "channels_last channels_last"
    build.factors(arithmetic, orders, input=geometry.x[start:], weight=geometry.weight)
    if draw.flag("bias"):
        build.addend("bias", geometry.result[1:2], dtype)
    keywords = {"stride": geometry.stride, "padding": named or geometry.before, "groups": groups}
    keywords |= {"dilation": geometry.dilation, "activation": activation}
    keywords |= {"output_padding": geometry.output_padding} if transposed else {}

    def call(**tensors: Tensor) -> Tensor:
        return getattr(torch_cutlass, op)(**tensors, **keywords)

    def formula(_: Keep, input, weight, bias=None) -> Tensor:
        total = geometry.convolved(input.view(geometry.x), weight)
        total = total if bias is None else (total.movedim(1, -1) + bias).movedim(-1, 1)
        return total[0] if start else total

    return build.product(
        *(call, formula, arithmetic, geometry.result[start:], ("input", "weight", "bias")),
        memory_format=None if start else _memory_format(build, "input"),
    )


def quantized_conv2d(build: Builder) -> Problem:
    draw = build.draw
    bits, transposed = draw.pick("bits", (8, 4), 0.35), draw.flag("transposed", 0.3)
    result = draw.pick("out_dtype", (torch.int8, *HALVES, torch.float32), 0.6)
    out_bits = draw.pick("out_bits", (8, 4), 0.3) if result == torch.int8 else 8
    geometry = _geometry(draw, "quantized_conv2d", transposed, 1, None)
    arithmetic = Arithmetic(torch.int8, result, geometry.depth, geometry.depth, build.activation())
    # One factor has any value, and the other such that the scaled sums stay exact in FP32.
    most = 9 if bits == 4 else 127
    limits = (most, max(1, min(most, 2**22 // (most * max(1, geometry.depth)))))
    limits = limits[::-1] if draw.flag("fine_weight") else limits
    for name, shape, limit in zip(
        ("x", "weight"), (geometry.x, geometry.weight), limits, strict=True
    ):
        build.add(name, build.integers(name, shape, -limit, limit), torch.int8, "channels_last")
    unit = unit_of(arithmetic) * 2.0 ** -prod(limits).bit_length()
    unit *= 64 if (result, out_bits) == (torch.int8, 8) else 8
    channels = geometry.result[1:2]
    shapes = {"channels": channels, "scalar": (), "one": (1,)}
    build.scales("scale", shapes[draw.pick("scale", tuple(shapes), 0.3)], torch.float32, unit)
    if draw.flag("bias"):
        build.addend("bias", channels, torch.float32)

    def call(**tensors: Tensor) -> Tensor:
        return torch_cutlass.quantized_conv2d(
            **tensors,
            stride=geometry.stride,
            padding=geometry.before,
            dilation=geometry.dilation,
            transposed=transposed,
            bits=bits,
            out_bits=out_bits,
            activation=arithmetic.activation,
            out_dtype=result,
        )

    def formula(_: Keep, x, weight, scale, bias=0) -> Tensor:
        sums = geometry.convolved(*(_saturated(each, bits) for each in (x, weight)))
        return (sums.movedim(1, -1) * scale + bias).movedim(-1, 1)

    problem = build.product(
        call, formula, arithmetic, geometry.result, memory_format=_memory_format(build, "x")
    )

    def in_four_bits() -> list[Expected]:
        (whole,) = problem.expect()
        return [replace(whole, ball=Ball(_saturated(whole.ball.value, 4), whole.ball.radius))]

    return replace(problem, expect=in_four_bits) if out_bits == 4 else problem


def _saturated(x: Tensor, bits: int) -> Tensor:
    return x.clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
