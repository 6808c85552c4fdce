"""gemm, gemm_, linear and gated_gemm."""

from functools import partial
from math import prod

import torch
from torch import Tensor

import torch_cutlass
from tests.support import reference

from .bounds import ACTIVATIONS, Arithmetic, Keep
from .layouts import Shape
from .problems import COMPLEX, FLOATS, HALVES, Builder, Problem, batch_shape, formula_of

# Most kernels have 16 bits.
REAL = (*HALVES, *HALVES, *FLOATS, torch.float32)
ALL = (*REAL, torch.int8, torch.uint8, *COMPLEX)


def _shapes(build: Builder, b_has_batches: bool = True) -> tuple[Shape, Shape, Shape, int]:
    """Of `a`, `b` and their product, and the longest sum."""
    m, n, k = build.draw.mnk()
    vectors = build.draw.pick("vectors", ("", "a", "b", "ab"), 0.08)
    a_batch, b_batch = build.batches(m, n, k)
    a = (k,) if "a" in vectors else (*a_batch, m, k)
    b = (k,) if "b" in vectors else (*b_batch * b_has_batches, k, n)
    batch = batch_shape(a[:-2], b[:-2])
    shape = (*batch, *a[-2:-1], *b[1:][-1:])
    return a, b, shape, max(k, prod(batch) * max(m, n))


def _arithmetic(
    build: Builder,
    dtype: torch.dtype,
    depth: int,
    longest: int,
    activation: str | None = None,
    may_widen: bool = False,
    is_gated: bool = False,
) -> Arithmetic:
    result = dtype if dtype.is_floating_point or dtype.is_complex else torch.int32
    if may_widen and dtype in HALVES and build.draw.flag("widens", 0.25):
        result = torch.float32
    uses_tf32 = build.allows_tf32 and dtype == torch.float32
    return Arithmetic(dtype, result, depth, longest, activation, is_gated, uses_tf32)


def _addend_dtype(build: Builder, name: str, arithmetic: Arithmetic) -> torch.dtype:
    is_narrow = arithmetic.operand in HALVES and arithmetic.result == torch.float32
    is_narrow = is_narrow and build.draw.flag(f"{name}.narrow")
    return arithmetic.operand if is_narrow else arithmetic.result


def gemm(build: Builder, dtypes: tuple[torch.dtype, ...] = ALL[:-2]) -> Problem:
    draw = build.draw
    dtype = draw.pick("dtype", dtypes)
    a, b, shape, longest = _shapes(build)
    activation = build.activation() if dtype.is_floating_point else None
    arithmetic = _arithmetic(build, dtype, a[-1], longest, activation, may_widen=True)
    build.factors(arithmetic, "rows columns", a=a, b=b)
    scalars = {name: build.scalar(name, dtype) for name in ("alpha", "beta")}
    build.spoil_factors(scalars["alpha"], "a", "b")
    if len(b) > 1 and draw.flag("bias", 0.4):
        build.addend("bias", shape[-1:], _addend_dtype(build, "bias", arithmetic))
    if draw.flag("c", 0.4):
        build.addend("c", build.broadcast("c", shape), _addend_dtype(build, "c", arithmetic))
        if scalars["beta"] == 0:
            build.spoil("c")
    out_dtype = arithmetic.result if dtype in HALVES and arithmetic.result != dtype else None

    call = partial(torch_cutlass.gemm, **scalars, activation=activation, out_dtype=out_dtype)

    def formula(keep: Keep, c=None, **others: Tensor) -> Tensor:
        return reference.gemm(c=None if c is None else keep(c.expand(shape)), **others)

    return build.product(call, formula, arithmetic, shape, ("a", "b", "bias", "c"), scalars)


def complex_gemm(build: Builder) -> Problem:
    return gemm(build, COMPLEX)


def gemm_in_place(build: Builder) -> Problem:
    dtype = build.draw.pick("dtype", ALL)
    a, b, shape, _ = _shapes(build)
    arithmetic = _arithmetic(build, dtype, a[-1], a[-1], may_widen=True)
    build.factors(arithmetic, "rows columns", a=a, b=b)
    build.addend("out", shape, arithmetic.result, may_repeat=False)
    scalars = {name: build.scalar(name, dtype) for name in ("alpha", "beta")}
    build.spoil_factors(scalars["alpha"], "a", "b")
    if scalars["beta"] == 0:
        build.spoil("out")

    def call(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
        torch_cutlass.gemm_(out, a, b, **scalars)
        return out

    def formula(_: Keep, out, **others: Tensor) -> Tensor:
        return reference.gemm(c=out, **others)

    return build.product(
        call, formula, arithmetic, shape, constants=scalars, memory_format=None, written="out"
    )


def linear(build: Builder) -> Problem:
    dtype = build.draw.pick("dtype", ALL)
    x, b, shape, longest = _shapes(build, b_has_batches=False)
    activation = build.activation() if dtype.is_floating_point else None
    arithmetic = _arithmetic(build, dtype, x[-1], longest, activation)
    build.factors(arithmetic, "rows rows", x=x, weight=b[::-1])
    if kind := build.draw.pick("bias", (None, "row", "row", "row", "any"), 0.6):
        bias = b[1:] if kind == "row" else build.broadcast("bias", shape)
        build.addend("bias", bias, arithmetic.result)

    call = partial(torch_cutlass.linear, activation=activation)
    return build.product(call, formula_of("linear"), arithmetic, shape, ("x", "weight", "bias"))


def gate_weights(build: Builder, arithmetic: Arithmetic, a: Shape, b: Shape):
    """Adds `a` and a gate's weights. Returns what takes the two from the operands by name."""
    sharing = build.draw.pick("sharing", (None, "halves", "interleaved"), 0.4)
    if sharing is None:
        build.factors(arithmetic, "rows columns columns", a=a, b=b, b_up=b)
        return lambda b, b_up: (b, b_up)
    n = b[-1]
    build.factors(arithmetic, "rows columns", a=a, b=(*b[:-1], 2 * n))
    if sharing == "halves":
        return lambda b: (b[..., :n], b[..., n:])
    return lambda b: (b[..., 0::2], b[..., 1::2])


def gated_gemm(build: Builder) -> Problem:
    dtype = build.draw.pick("dtype", REAL)
    a, b, shape, longest = _shapes(build)
    activation = build.draw.pick("activation", tuple(ACTIVATIONS))
    arithmetic = _arithmetic(build, dtype, a[-1], 2 * longest, activation, is_gated=True)
    split = gate_weights(build, arithmetic, a, b)
    for name in ("bias_gate", "bias_up") if len(b) > 1 else ():
        if build.draw.flag(name, 0.3):
            build.addend(name, b[-1:], dtype)

    def call(a: Tensor, bias_gate=None, bias_up=None, **weights: Tensor) -> Tensor:
        tensors = a, *split(**weights), bias_gate, bias_up
        return torch_cutlass.gated_gemm(*tensors, activation=activation)

    def formula(keep: Keep, a, bias_gate=0, bias_up=0, **weights: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = split(**weights)
        return keep(a) @ gate + bias_gate, keep(a) @ up + bias_up

    leaves = ("a", "b", "b_up", "bias_gate", "bias_up")
    return build.product(call, formula, arithmetic, shape, leaves)
