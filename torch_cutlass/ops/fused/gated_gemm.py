"""`gated_gemm`, and `_gated_gemm_saving`, which also returns the two products."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...catalog.epilogues.definitions.mlp import GATE
from ...compat import DispatchKeySet
from ...planner.problem import Problem
from ...planner.views import View
from ...runtime.operators import MATRIX
from ..dense.derivatives import (
    form_of,
    left_gradient,
    product_tangent,
    right_gradient,
    shared_operand,
)
from ..dispatch.activations import ACTIVATIONS, gate_backward
from ..dispatch.arithmetic import wide_product, widened
from ..dispatch.autograd import (
    Context,
    Gradients,
    below_autograd,
    differentiate,
    plus,
    primals,
    recorder,
)
from ..dispatch.checks import Checks
from ..dispatch.describe import describe
from ..dispatch.epilogues import run_epilogue
from ..dispatch.library import Result, TensorOp, declare, implement

_ARGUMENTS = (
    "Tensor a, Tensor b_gate, Tensor b_up, Tensor? bias_gate=None, Tensor? bias_up=None, *, "
    'str activation="silu"'
)
GATED_GEMM: TensorOp = declare(f"gated_gemm({_ARGUMENTS}) -> Tensor")
GATED_GEMM_SAVING = declare(
    f"_gated_gemm_saving({_ARGUMENTS}) -> (Tensor out, Tensor gate, Tensor up)"
)


def gated_gemm(
    a: Tensor,
    b_gate: Tensor,
    b_up: Tensor,
    bias_gate: Tensor | None = None,
    bias_up: Tensor | None = None,
    *,
    activation: str = "silu",
) -> Tensor:
    """Returns `activation(a @ b_gate + bias_gate) * (a @ b_up + bias_up)` from one kernel.

    The weights have one shape, and may be two tensors or two views of one. A bias is `(N,)`.
    """
    return GATED_GEMM(a, b_gate, b_up, bias_gate, bias_up, activation=activation)


def _check(
    a: Tensor, b_gate: Tensor, b_up: Tensor, activation: str, **biases: Tensor | None
) -> list[Result]:
    checks = Checks("gated_gemm")
    given = {name: bias for name, bias in biases.items() if bias is not None}
    checks.operands(a=a, b_gate=b_gate, b_up=b_up, **given)
    shape = checks.product(a, b_gate, "b_gate")
    checks.exact_shape("b_up", b_up, b_gate.shape, "b_gate's")
    for name, bias in given.items():
        if b_gate.dim() == 1:
            checks.fail(f"{name} needs weights with columns, but b_gate is a vector")
        checks.exact_shape(name, bias, b_gate.shape[-1:], "one value for each column")
    checks.activation(activation, a)
    return [Result(shape, a.dtype)]


def _reference(
    a: Tensor,
    b_gate: Tensor,
    b_up: Tensor,
    bias_gate: Tensor | None,
    bias_up: Tensor | None,
    activation: str,
) -> list[Tensor]:
    """Returns the result and the two products, each with its bias."""
    products = wide_product(a, b_gate), wide_product(a, b_up)
    biases = {"bias": bias_gate, "bias_up": bias_up}
    inputs = {name: widened(bias) for name, bias in biases.items() if bias is not None}
    return run_epilogue(GATE, products, inputs, activation, wanted=GATE.ports)


def _problem(
    a: View, b_gate: View, b_up: View, bias_gate: View | None, bias_up: View | None, activation: str
) -> Problem:
    biases = {"bias": bias_gate, "bias_up": bias_up}
    return Problem("gated_gemm", a, b_gate, a.dtype, b_up, biases, activation=activation)


class GatedGemm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        keyset: DispatchKeySet,
        activation: str,
        a: Tensor,
        b_gate: Tensor,
        b_up: Tensor,
        *biases: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        out, gate, up = below_autograd(
            GATED_GEMM_SAVING, keyset, a, b_gate, b_up, *biases, activation=activation
        )
        trains_weights = any(ctx.needs_input_grad[3:5])
        ctx.save_for_backward(a if trains_weights else None, b_gate, b_up, gate, up)
        ctx.save_for_forward(a, b_gate, b_up, gate, up)
        ctx.set_materialize_grads(False)
        ctx.activation, ctx.a_form = activation, form_of(a)
        return out, gate, up

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None, *product_grads: Tensor | None) -> Gradients:
        a, *weights, gate, up = ctx.saved_tensors
        needs_a, *needs_weights = ctx.needs_input_grad[2:5]
        needs_biases = ctx.needs_input_grad[5:]
        if grad is not None:
            through_gate = gate_backward(grad, gate, up, ctx.activation)
            product_grads = tuple(map(plus, product_grads, through_gate))
        grad_a = None
        weight_grads: list[Tensor | None] = [None, None]
        bias_grads: list[Tensor | None] = [None, None]
        for index, (product_grad, weight) in enumerate(zip(product_grads, weights, strict=True)):
            if product_grad is None:
                continue
            operand = shared_operand(product_grad, readers=needs_a + needs_weights[index])
            if needs_a:
                grad_a = left_gradient(operand, weight, ctx.a_form, onto=grad_a)
            if needs_weights[index]:
                weight_grads[index] = right_gradient(operand, a, form_of(weight))
            if needs_biases[index]:
                bias_grads[index] = product_grad.sum_to_size(weight.shape[-1])
        return None, None, grad_a, *weight_grads, *bias_grads

    @staticmethod
    def jvp(ctx: Context, *tangents: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        a_tangent, b_gate_tangent, b_up_tangent, of_bias_gate, of_bias_up = tangents[2:]
        forward, backward = ACTIVATIONS[ctx.activation]
        with primals(ctx) as (a, b_gate, b_up, gate, up):
            gate_tangent = product_tangent(
                a, b_gate, a_tangent, b_gate_tangent, gate, addend=of_bias_gate
            )
            up_tangent = product_tangent(a, b_up, a_tangent, b_up_tangent, up, addend=of_bias_up)
            tangent = backward(gate_tangent, gate) * up + forward(gate) * up_tangent
        return tangent, gate_tangent, up_tangent


_record = recorder(GatedGemm)


def _record_saving(keyset: DispatchKeySet, *given: Tensor | None, activation: str = "silu") -> Any:
    # The dispatcher leaves out the last arguments if they are None.
    return _record(keyset, activation, *(*given, None, None)[:5])


def _with_biases_after(
    a: Tensor,
    b_gate: Tensor,
    b_up: Tensor,
    bias_gate: Tensor | None,
    bias_up: Tensor | None,
    activation: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """For a bias that vmap maps. The kernel has one for all batches."""
    _, *products = GATED_GEMM_SAVING(a, b_gate, b_up, activation=activation)
    pairs = zip(products, (bias_gate, bias_up), strict=True)
    gate, up = (x if bias is None else x + bias.to(x.dtype) for x, bias in pairs)
    return ACTIVATIONS[activation].forward(gate) * up, gate, up


_AXES = "...mk, ...kn, ...kn, +n, +n -> ...mn"
_RANKS = {"b_gate": MATRIX, "b_up": MATRIX}

implement(GATED_GEMM, _check, _reference, _problem, folds_beside=_RANKS)
differentiate(GATED_GEMM, lambda *args, **kwargs: _record_saving(*args, **kwargs)[0])
describe(GATED_GEMM, _AXES, activated=True, general=lambda **x: _with_biases_after(**x)[0])

implement(
    GATED_GEMM_SAVING,
    lambda **arguments: 3 * _check(**arguments),
    _reference,
    lambda **arguments: replace(_problem(**arguments), wanted=("pre", "pre_up")),
    folds_beside=_RANKS,
)
differentiate(GATED_GEMM_SAVING, _record_saving)
describe(GATED_GEMM_SAVING, f"{_AXES}, ...mn, ...mn", activated=True, general=_with_biases_after)
