"""The private ops of fused projections, whose K goes on in LoRA's operands."""

import torch
from torch import Tensor

from .bounds import ACTIVATIONS, Arithmetic, Ball, Expected
from .problems import FLOATS, HALVES, Builder, Problem

OPERATIONS = ("gemm", "gated_gemm", "activation_grad", "gate_grad")
ops = torch.ops.cutlass


def extended(build: Builder) -> Problem:
    draw = build.draw
    operation = draw.pick("operation", OPERATIONS)
    dtype = draw.pick("dtype", (*HALVES, *HALVES, *FLOATS))
    (m, n, k), rank = draw.mnk(), draw.size("rank", (0, 150), is_stepped=False)
    activation = draw.pick("activation", (*ACTIVATIONS, *[None] * 4 * (operation == "gemm")))
    halves = draw.pick("halves", ("gate_first", "up_first")) if "gate" in operation else None
    is_backward = operation.endswith("grad")
    arithmetic = Arithmetic(dtype, dtype, k + rank, k + rank, activation)
    width = 2 * n if operation == "gated_gemm" else n
    build.factors(arithmetic, "rows rows", a=(m, k), b=(k, width))
    build.add("a2", build.integers("a2", (m, rank), -1, 1), dtype)
    build.add("b2", build.integers("b2", (rank, width), -1, 1) / 8, dtype)
    if is_backward:
        build.add("pre", build.integers("pre", (m, 2 * n if halves else n), -32, 32) / 8, dtype)
    else:
        build.addend("bias", (width,), dtype)
    if not activation:
        build.addend("c", (m, n), dtype)

    def call(**tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        if not activation:
            return ops._extended_gemm(**tensors)
        op, rest = (ops._hidden_grad, {}) if is_backward else (ops._hidden, {"b_up": None})
        return op(**tensors, **rest, activation=activation, halves=halves)

    def expect() -> list[Expected]:
        x = {name: operand.values for name, operand in build.operands.items()}
        total = x["a"] @ x["b"] + x["a2"] @ x["b2"] + x.get("bias", 0) + x.get("c", 0)
        if is_backward:
            balls = [_backward(arithmetic, halves, arithmetic.entering(total), x["pre"])]
        else:
            balls = (
                [_forward(arithmetic, halves, total), Ball(total)] if activation else [Ball(total)]
            )
        names = ("the result", "the second result")
        return [
            Expected(name, ball, dtype, torch.contiguous_format)
            for name, ball in zip(names, balls, strict=False)
        ]

    return Problem(build.operands, call, expect)


def _backward(arithmetic: Arithmetic, halves: str | None, flow: Ball, pre: Tensor) -> Ball:
    dtype, order = arithmetic.result, -1 if halves == "up_first" else 1
    if not halves:
        return flow.times(arithmetic.slope(Ball(pre)))
    (gate, up), flow = map(Ball, pre.tensor_split(2, 1)[::order]), flow.perhaps_rounded(dtype)
    balls = (
        flow.times(up).perhaps_rounded(dtype).times(arithmetic.slope(gate)),
        flow.times(arithmetic.activated(gate)),
    )
    return Ball(*(torch.cat(pair[::order], 1) for pair in zip(*balls, strict=True)))


def _forward(arithmetic: Arithmetic, halves: str | None, pre: Tensor) -> Ball:
    dtype, order = arithmetic.result, -1 if halves == "up_first" else 1
    if not halves:
        return arithmetic.activated(arithmetic.entering(pre))
    gate, up = (Ball(x).perhaps_rounded(dtype) for x in pre.tensor_split(2, 1)[::order])
    return arithmetic.activated(gate).perhaps_rounded(dtype).times(up)
