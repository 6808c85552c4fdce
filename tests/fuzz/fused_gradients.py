"""The private ops with which the MLP and expert modules take a product back through an activation.

No public op reaches their kernels.
"""

import torch
from torch import Tensor

from tests.support.reference import grouped_gemm

from .bounds import ACTIVATIONS, Arithmetic, Ball, Expected
from .grouped import draw_ends
from .problems import FLOATS, HALVES, Builder, Problem

EPILOGUES = ("activation", "activation_bias", "gate", "grouped_gate")


def fused_gradient(build: Builder) -> Problem:
    draw = build.draw
    epilogue = draw.pick("epilogue", EPILOGUES)
    is_grouped = epilogue == "grouped_gate"
    dtype = draw.pick("dtype", HALVES if is_grouped else (*HALVES, *HALVES, *FLOATS))
    (m, n, k), activation = draw.mnk(), draw.pick("activation", tuple(ACTIVATIONS))
    arithmetic = Arithmetic(dtype, dtype, k, max(m, k, n * is_grouped), activation)
    room = min(20, 2**19 // max(1, n * k))
    groups = [draw.size("groups", (1, room), is_stepped=False)] if is_grouped else []
    build.factors(arithmetic, "rows rows", a=(m, k), b=(*groups, k, n))
    ends = draw_ends(build, *groups, m) if is_grouped else None
    saved = ("gate", "up") if "gate" in epilogue else ("pre",)
    for name in saved:
        build.add(name, build.integers(name, (m, n), -32, 32) / 8, dtype)
        if is_grouped:
            build.spoil(name, torch.arange(m)[:, None] >= ends[-1])
    if is_grouped:
        build.add("weights", build.integers("weights", (m,), -8, 8) / 8, torch.float32)
        build.spoil("weights", torch.arange(m) >= ends[-1])

    def call(**tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        op = getattr(torch.ops.cutlass, f"_{epilogue}_grad")
        return op(*tensors.values(), activation=activation)

    def expect() -> list[Expected]:
        a, b, pre, *up = (build.operands[name].values for name in ("a", "b", *saved))
        flow = arithmetic.entering(grouped_gemm(a, b, ends[1:]) if ends else a @ b)
        slope, unscaled = arithmetic.slope(Ball(pre)), flow
        if is_grouped:
            in_group = torch.arange(m)[:, None] < ends[-1]
            weights = Ball(build.operands["weights"].values[:, None] * in_group)
            flow = flow.perhaps_rounded(dtype).times(weights)
        if up:
            balls = [
                flow.perhaps_rounded(dtype).times(Ball(*up)).perhaps_rounded(dtype).times(slope),
                flow.perhaps_rounded(dtype).times(arithmetic.activated(Ball(pre))),
            ]
        else:
            balls = [flow.times(slope)]
        if epilogue == "activation_bias":
            value, radius = balls[0].perhaps_rounded(dtype)
            balls.append(Ball(value.sum(0), (radius + arithmetic.sum_error * value.abs()).sum(0)))
        if is_grouped:
            parts = zip(*(each.widened(torch.zeros_like(pre)) for each in balls), strict=True)
            balls = [Ball(*(torch.cat(pair, 1) for pair in parts))]
            hidden = arithmetic.activated(Ball(pre)).times(Ball(*up))
            terms = unscaled.perhaps_rounded(dtype).times(hidden)
            value, radius = terms.widened(arithmetic.sum_error * terms.value.abs())
            balls += [Ball(value.sum(1), radius.sum(1)), hidden.times(weights)]
        names = ("the result", "the second result", "the third result")
        dtypes = (dtype, torch.float32 if is_grouped else dtype, dtype)
        return [
            Expected(name, ball, own, torch.contiguous_format)
            for name, ball, own in zip(names, balls, dtypes, strict=False)
        ]

    return Problem(build.operands, call, expect)
