"""quantize, and FP8 training's operands. The docs give each rounding, so all bits are known."""

from math import prod

import torch
from torch import Tensor

import torch_cutlass
from torch_cutlass.ops.dispatch.halves import HALF_STEPS
from torch_cutlass.ops.float8 import operands
from torch_cutlass.ops.float8.operands import STRAIGHT, TRANSPOSED, WIDE
from torch_cutlass.testing.cases.microscaled import FP4_VALUES
from torch_cutlass.testing.reference import rounded

from .bounds import Ball, Expected
from .draws import Span
from .layouts import Shape
from .microscales import FORMATS, FP4, paired, swizzled
from .problems import FP8, HALVES, Builder, Problem

LARGEST = {FP8[0]: 448, FP8[1]: 57344, torch.int8: 127, FP4: 6}
BLOCKS = (None, (1, -1), (-1, 1), (1, 128), (128, 1), (128, 128))
SMALLEST = 2.0**-126
REGIMES: dict[tuple[Span, Span], float] = {
    ((1, 40), (1, 70)): 25,
    ((1, 400), (1, 400)): 60,
    ((1, 30), (1000, 9000)): 5,
    ((1000, 9000), (1, 30)): 5,
    ((1, 4), (30_000, 80_000)): 2,
    ((500, 1200), (500, 1200)): 1.5,
}


def quantize(build: Builder) -> Problem:
    draw = build.draw
    recipe = draw.pick("format", (None, *FORMATS), 0.25) if build.has_microscaling else None
    source = draw.pick("source", (*HALVES, torch.float32))
    if recipe:
        dtype = draw.pick("dtype", FP8) if recipe == "mxfp8" else FP4
        block = (1, FORMATS[recipe].block)
    else:
        dtype, block = draw.pick("dtype", (*FP8, torch.int8)), draw.pick("block", BLOCKS)
    m, n = map(draw.size, "mn", draw.span(REGIMES))
    transposed = draw.flag("transposed", 0.4)
    rows = (m,)
    if not transposed and (block is None or block[0] == 1):
        rows = () if draw.flag("vector", 0.05) else (*build.batches(m, n, 1)[0], m)
    x = build.add("x", _values(build, (*rows, n), source), source)
    factor = 1.0
    if recipe == "nvfp4" and draw.flag("global_scale"):
        given = torch.tensor(draw.pick("factor", (0.5, 0.013, 37.0))).double()
        factor = build.add("global_scale", given, torch.float32).item()
    elif recipe == "nvfp4" and x.numel() and 0 < x.abs().max() < 6 * 2.0**-8:
        factor = torch.nan

    def call(x: Tensor, global_scale: Tensor | None = None) -> list[Tensor]:
        results = torch_cutlass.quantize(x, dtype, block, transposed, global_scale)
        return [each.view(torch.uint8) if each.dtype == FP4 else each for each in results]

    def pair(matrix: Tensor, rows: Shape, suffix: str) -> list[Expected]:
        if recipe:
            q, scale = _microscaled(matrix, dtype, recipe, factor)
        else:
            q, scale = _scaled(matrix, dtype, block or (-1, -1))
            scale = scale.view(*rows, scale.shape[1]) if block and block[0] == 1 else scale
        q, q_dtype = q.view(*rows, q.shape[1]), torch.uint8 if dtype == FP4 else dtype
        scale_dtype = FORMATS[recipe].scale_dtype if recipe else torch.float32
        return [
            Expected(f"q{suffix}", Ball(q), q_dtype, torch.contiguous_format),
            Expected(f"scale{suffix}", Ball(scale), scale_dtype),
        ]

    def expect() -> list[Expected]:
        first = pair(x.view(prod(rows), n), rows, "")
        return first + pair(x.T.contiguous(), (n,), "_t") if transposed else first

    return Problem(build.operands, call, expect)


def float8_operands(build: Builder) -> Problem:
    """Rectifiers of small numbers are exact in FP32. Other activations differ in no other code."""
    draw = build.draw
    kind = draw.pick("kind", ("tokens", "weights", "hidden", "gradient"))
    recipe, dtype = (
        draw.pick("recipe", ("row", "block")),
        draw.pick("source", (*HALVES, torch.float32)),
    )
    m, n = map(draw.size, "mn", draw.span(REGIMES))
    wanted = draw.pick("wanted", range(1, WIDE if kind in ("tokens", "weights") else 2 * WIDE))
    block = (1, -1) if recipe == "row" else (128 if kind == "weights" else 1, 128)
    hidden_t, gate = None, ()
    if kind in ("tokens", "weights"):
        others = draw.pick("others", range(3)) if kind == "weights" else 0
        rows = [m, *(draw.size(f"m{i}", (1, 200)) for i in range(others if n < 9000 else 0))]
        order = draw.pick("order", ("rows", "columns"), 0.3)
        parts = enumerate(_values(build, (sum(rows), n), dtype).split(rows))
        whole = torch.cat([build.add(f"x{i}", x, dtype, order) for i, x in parts])
    else:
        gate = draw.pick("activation", ("relu", "relu2")), draw.pick("halves", (None, *HALF_STEPS))
        whole, hidden = _gate(build, m, n, dtype, *gate, is_backward=kind == "gradient")
        hidden_t = hidden.T if kind == "gradient" and draw.flag("wants_hidden") else None

    def call(**tensors: Tensor) -> list[Tensor]:
        again = None
        if kind == "tokens":
            forms = operands.of_tokens(tensors["x0"], recipe, wanted)
        elif kind == "weights":
            forms = operands.of_weights([*tensors.values()], recipe, wanted)
        elif kind == "hidden":
            forms = operands.of_hidden(tensors["pre"], *gate, recipe, wanted)
        else:
            inputs = tensors["flow"], tensors["pre"], *gate, recipe, wanted, hidden_t is not None
            forms, again = operands.of_pre_gradient(*inputs)
        pairs = [*(forms.straight or ()), *(forms.transposed or ()), *(again or ())]
        return pairs if forms.wide is None else [*pairs, forms.wide]

    def expect() -> list[Expected]:
        matrices = {
            "": whole if wanted & STRAIGHT else None,
            "_t": whole.T if wanted & TRANSPOSED else None,
            " of the hidden values": hidden_t,
        }
        expected = []
        for suffix, matrix in matrices.items():
            if matrix is not None:
                q, scale = _scaled(matrix.contiguous(), FP8[0], block)
                expected.append(Expected(f"q{suffix}", Ball(q), FP8[0]))
                expected.append(Expected(f"scale{suffix}", Ball(scale), torch.float32))
        return [*expected, Expected("wide", Ball(whole), dtype)] if wanted & WIDE else expected

    return Problem(build.operands, call, expect)


def _gate(
    build: Builder,
    m: int,
    n: int,
    dtype: torch.dtype,
    activation: str,
    halves: str | None,
    is_backward: bool,
) -> tuple[Tensor, Tensor]:
    """Adds the operands. Gives the matrix to be quantized and the hidden values, both rounded."""
    pre = build.add("pre", build.integers("pre", (m, 2 * n if halves else n), -31, 31) / 8, dtype)
    gate, up = (pre[:, :n], pre[:, n:])[:: HALF_STEPS[halves]] if halves else (pre, 1)
    active, slope = gate.relu(), (gate > 0).double()
    active, slope = (active**2, 2 * active) if activation == "relu2" else (active, slope)
    whole = hidden = active * up
    if is_backward:
        sizes = 2 ** build.integers("sizes", (m, 1), -3, 3)
        flow = build.add("flow", build.integers("flow", (m, n), -31, 31) * sizes / 8, dtype)
        parts = flow * up * slope, flow * active
        whole = torch.cat(parts[:: HALF_STEPS[halves]], 1) if halves else parts[0]
    return whole.to(dtype).double(), hidden.to(dtype).double()


def _values(build: Builder, shape: Shape, dtype: torch.dtype) -> Tensor:
    """Rows differ in size, so that no block's scale serves its neighbour."""
    x = torch.randn(shape, generator=build.generator("x"))
    x *= 2 ** build.integers("sizes", (*shape[:-1], 1), -3, 3).float()
    x *= build.draw.pick("magnitude", (1, 0, 1e-38, 1e-6, 300, 1e30), 0.25)
    special = build.draw.pick("special", (None, torch.nan, torch.inf, -torch.inf, 6e4), 0.2)
    if special and x.numel():
        x.view(-1)[build.integers("place", (), 0, x.numel() - 1).long()] = special
    return x.to(dtype).double()


def _in_fp32(x: Tensor) -> Tensor:
    """One operation on FP32 values, made in FP64 and then rounded, has FP32's own result."""
    return x.float().double()


def _block_maxima(x: Tensor, block: Shape) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """NaN for a block that is not finite. Then the index that gives each element its own."""
    maxima, places = x.abs(), []
    for axis, (size, length) in enumerate(zip(x.shape, block, strict=True)):
        places.append(torch.arange(size) // (length if length > 0 else max(size, 1)))
        if length != 1:
            parts = maxima.split(length, axis) if length > 0 else [maxima]
            maxima = torch.cat(
                [part.amax(axis, True) if size else part.sum(axis, True) for part in parts], axis
            ).narrow(axis, 0, -(-size // length) if length > 0 else 1)
    return maxima.where(maxima.isfinite(), torch.nan), (places[0][:, None], places[1])


def _scaled(x: Tensor, dtype: torch.dtype, block: Shape) -> tuple[Tensor, Tensor]:
    maxima, own = _block_maxima(x, block)
    scale = _in_fp32(maxima / LARGEST[dtype]).clamp(min=SMALLEST)
    q = _in_fp32(x * _in_fp32(1 / scale)[own])
    return q if dtype in FP8 else q.nan_to_num(0), scale


def _microscaled(
    x: Tensor, dtype: torch.dtype, recipe: str, factor: float
) -> tuple[Tensor, Tensor]:
    maxima, own = _block_maxima(x, (1, FORMATS[recipe].block))
    if recipe == "nvfp4":
        wanted = _in_fp32(_in_fp32(maxima / 6) / factor).clamp(min=2.0**-9)
        wanted = wanted.where(wanted <= 464, torch.nan)
        scale, padding = rounded(wanted, FP8[0]).double(), 0
        q = _in_fp32(x * _in_fp32(1 / _in_fp32(scale * factor))[own])
    else:
        scale, padding = 2 ** (maxima / LARGEST[dtype]).log2().ceil().clamp(min=-127), SMALLEST / 2
        q = _in_fp32(x / scale[own])
    if dtype == FP4:
        halfway, q = (FP4_VALUES[1:8] + FP4_VALUES[:7]) / 2, q.nan_to_num(0)
        down, up = (torch.bucketize(q.abs(), halfway, right=right) for right in (False, True))
        q = paired(torch.where(down % 2 == 0, down, up) + 8 * q.signbit()).double()
    return q, swizzled(scale, padding)
