"""The ops on either side of an MLP's hidden values. They take matrices, and LoRA's `a2 @ b2`.

`_hidden` gives `pre = a @ b + a2 @ b2 + bias`, and before it the hidden values: `act(pre)`, or with
`halves` the activation of one half of its columns times the other. `b_up`, if it is given, holds
the later columns of `b`. `_hidden_grad` takes their gradient `a @ b + a2 @ b2` back to `pre`.
`_recomputing_gate_grad` does so for a gate, and gives the hidden values again.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...planner.problem import Problem
from ...planner.views import View
from ..dense.extended_gemm import (
    along_k,
    check_extension,
    check_matrices,
    describe_inner,
    extended,
    products_of,
)
from ..dense.gemm import gemm
from ..dispatch.activations import ACTIVATIONS
from ..dispatch.arithmetic import pre_activation, wide_product, widened
from ..dispatch.autograd import differentiate_as
from ..dispatch.checks import Checks, either
from ..dispatch.halves import HALF_STEPS, gradient_of_pre, hidden_of
from ..dispatch.library import Result, TensorOp, declare, implement
from ..dispatch.row_by_row import activated

_REST = "Tensor? a2, Tensor? b2, *, str activation, str? halves=None"
HIDDEN = declare(
    f"_hidden(Tensor a, Tensor b, Tensor? b_up, Tensor? bias, {_REST})"
    " -> (Tensor hidden, Tensor pre)"
)
HIDDEN_GRAD: TensorOp = declare(f"_hidden_grad(Tensor a, Tensor b, Tensor pre, {_REST}) -> Tensor")
RECOMPUTING_GATE_GRAD = declare(
    "_recomputing_gate_grad(Tensor a, Tensor b, Tensor pre, *, str activation, str halves)"
    " -> (Tensor grad, Tensor hidden)"
)


def _check_activation(checks: Checks, a: Tensor, activation: str, halves: str | None) -> None:
    checks.activation(activation, a)
    if halves is not None and halves not in HALF_STEPS:
        checks.fail(f"halves is {halves!r}, but must be {either(HALF_STEPS)}")


def _split(x: View) -> tuple[View, View]:
    """Its first and its last columns."""
    first = replace(x, shape=(*x.shape[:-1], x.shape[-1] // 2))
    return first, replace(first, offset=x.offset + first.shape[-1] * x.strides[-1])


def _check_hidden(
    a: Tensor,
    b: Tensor,
    b_up: Tensor | None,
    bias: Tensor | None,
    a2: Tensor | None,
    b2: Tensor | None,
    activation: str,
    halves: str | None,
) -> list[Result]:
    checks = Checks("_hidden")
    check_matrices(checks, a=a, b=b, b_up=b_up, a2=a2, b2=b2)
    _check_activation(checks, a, activation, halves)
    m, n = checks.product(a, b)
    if b_up is not None:
        checks.exact_shape("b_up", b_up, b.shape, "b's")
        n = 2 * n
    if b_up is not None and halves is None:
        checks.fail("b_up is given, but halves is None")
    if halves is not None and n % 2 != 0:
        checks.fail(f"the product has {n} columns, but halves needs an even number")
    check_extension(checks, a2, b2, (m, n))
    if bias is not None:
        checks.operands(a=a, bias=bias)
        checks.exact_shape("bias", bias, (n,), "one value for each column")
    return [Result((m, n if halves is None else n // 2), a.dtype), Result((m, n), a.dtype)]


def _whole(a: Tensor, b: Tensor, b_up: Tensor | None, **further: Any) -> tuple[Tensor, Tensor]:
    return along_k(a, b if b_up is None else torch.cat([b, b_up], 1), **further)


def _hidden_reference(
    bias: Tensor | None, activation: str, halves: str | None, **operands: Any
) -> list[Tensor]:
    pre = pre_activation(*_whole(**operands), bias)
    return [hidden_of(pre, partial(activated, activation), halves), pre]


def _hidden_composed(
    bias: Tensor | None, activation: str, halves: str | None, **operands: Any
) -> tuple[Tensor, Tensor]:
    pre = gemm(*_whole(**operands), bias)
    return hidden_of(pre, ACTIVATIONS[activation].forward, halves), pre


def _hidden_problem(
    a: View,
    b: View,
    b_up: View | None,
    bias: View | None,
    a2: View | None,
    b2: View | None,
    activation: str,
    halves: str | None,
) -> Problem:
    problem = partial(Problem, a=a, out_dtype=a.dtype, activation=activation)
    if halves is None:
        return extended(problem("gemm", b=b, inputs={"bias": bias}, wanted=("pre",)), a2, b2, None)
    step, saved = HALF_STEPS[halves], ("pre", "pre_up")
    gate, up = ((b, b_up) if b_up else _split(b))[::step]
    biases = dict(zip(("bias", "bias_up")[::step], _split(bias), strict=True)) if bias else {}
    gated = problem(
        "gated_gemm", b=gate, b_up=up, inputs=biases, wanted=saved, joined=saved[::step]
    )
    return extended(gated, a2, *_split(b2)[::step]) if b2 else gated


def _check_grad(
    a: Tensor,
    b: Tensor,
    pre: Tensor,
    a2: Tensor | None,
    b2: Tensor | None,
    activation: str,
    halves: str | None,
    op: str = "_hidden_grad",
) -> list[Result]:
    checks = Checks(op)
    check_matrices(checks, a=a, b=b, pre=pre, a2=a2, b2=b2)
    _check_activation(checks, a, activation, halves)
    m, n = checks.product(a, b)
    check_extension(checks, a2, b2, (m, n))
    shape = (m, n if halves is None else 2 * n)
    checks.exact_shape("pre", pre, shape, "the product's, or with halves twice its columns")
    return [Result(shape, a.dtype)]


def _grad_reference(
    pre: Tensor, activation: str, halves: str | None, **operands: Any
) -> list[Tensor]:
    return [gradient_of_pre(wide_product(*along_k(**operands)), widened(pre), activation, halves)]


def _grad_composed(pre: Tensor, activation: str, halves: str | None, **operands: Any) -> Tensor:
    return gradient_of_pre(gemm(*along_k(**operands)), pre, activation, halves)


def _grad_problem(
    a: View,
    b: View,
    pre: View,
    a2: View | None,
    b2: View | None,
    activation: str,
    halves: str | None,
) -> Problem:
    problem = Problem("activation_grad", a, b, a.dtype, inputs={"pre": pre}, activation=activation)
    if halves is not None:
        step = HALF_STEPS[halves]
        saved = dict(zip(("pre", "pre_up")[::step], _split(pre), strict=True))
        joined = ("out", "out_up")[::step]
        problem = replace(problem, operation="gate_grad", inputs=saved, joined=joined)
    return extended(problem, a2, b2, None)


def _check_recomputing(a: Tensor, b: Tensor, **others: Any) -> list[Result]:
    (grad,) = _check_grad(a, b, a2=None, b2=None, op="_recomputing_gate_grad", **others)
    return [grad, Result((a.shape[0], b.shape[1]), a.dtype)]


def _recomputing_reference(pre: Tensor, activation: str, halves: str, **ab: Tensor) -> list[Tensor]:
    (grad,) = _grad_reference(pre, activation, halves, a2=None, b2=None, **ab)
    return [grad, hidden_of(widened(pre), partial(activated, activation), halves)]


def _recomputing_composed(
    a: Tensor, b: Tensor, pre: Tensor, activation: str, halves: str
) -> tuple[Tensor, Tensor]:
    hidden = hidden_of(pre, ACTIVATIONS[activation].forward, halves)
    return gradient_of_pre(gemm(a, b), pre, activation, halves), hidden


def _recomputing_problem(**arguments: Any) -> Problem:
    return replace(_grad_problem(a2=None, b2=None, **arguments), operation="recomputing_gate_grad")


implement(HIDDEN, _check_hidden, _hidden_reference, _hidden_problem)
differentiate_as(HIDDEN, _hidden_composed, _check_hidden)
describe_inner(HIDDEN, products_of)

implement(HIDDEN_GRAD, _check_grad, _grad_reference, _grad_problem)
differentiate_as(HIDDEN_GRAD, _grad_composed, _check_grad)
describe_inner(HIDDEN_GRAD, products_of)

implement(RECOMPUTING_GATE_GRAD, _check_recomputing, _recomputing_reference, _recomputing_problem)
differentiate_as(RECOMPUTING_GATE_GRAD, _recomputing_composed, _check_recomputing)
describe_inner(RECOMPUTING_GATE_GRAD, products_of)
