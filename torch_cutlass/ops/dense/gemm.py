"""`gemm`, and `_gemm_saving`, which also returns what the activation was applied to."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...catalog.dtypes import DType
from ...compat import DispatchKeySet, OpOverload
from ...planner.problem import Problem
from ...planner.views import View
from ...runtime.operators import MATRIX
from ..dispatch.activations import ACTIVATIONS
from ..dispatch.arithmetic import default_result, factors, is_integer, pre_activation
from ..dispatch.autograd import (
    Context,
    Gradients,
    below_autograd,
    differentiate,
    plus,
    primals,
    recorder,
    times,
)
from ..dispatch.checks import Checks
from ..dispatch.describe import describe
from ..dispatch.library import Result, TensorOp, declare, implement
from ..dispatch.row_by_row import activated
from ..dispatch.storage import check_storage
from .derivatives import form_of, left_gradient, product_tangent, right_gradient, shared_operand
from .plain_product import differentiate_product
from .wide_gradients import as_operand

_ARGUMENTS = (
    "Tensor a, Tensor b, Tensor? bias=None, Tensor? c=None, *, "
    "float alpha=1., float beta=1., str? activation=None, ScalarType? out_dtype=None"
)
GEMM: TensorOp = declare(f"gemm({_ARGUMENTS}) -> Tensor")
GEMM_SAVING = declare(f"_gemm_saving({_ARGUMENTS}) -> (Tensor out, Tensor pre)")


def gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 1,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns `activation(alpha * a @ b + beta * c + bias)`, contiguous.

    Args:
        a, b: Operands of one dtype and any strides, multiplied as by `torch.matmul`.
        bias: Of shape `(N,)`, in the operands' dtype or the result's.
        c: Broadcasts to the result, in either dtype too. It is not read when `beta` is 0.
        alpha, beta: Complex only with complex operands, and then at the cost of a further pass.
            `a` and `b` are not read when `alpha` is 0.
        activation: "relu", "relu2", "gelu", "gelu_tanh", "quick_gelu" or "silu".
        out_dtype: `torch.float32` widens the result of 16-bit operands. int8 and uint8 give int32.
    """
    if alpha == 1 and beta == 1 and activation is None and out_dtype is None:
        # Parsing keywords is a good part of a call's host time.
        return _plain_gemm(a, b, bias) if c is None else GEMM(a, b, bias, c)
    if isinstance(alpha, complex) or isinstance(beta, complex):
        check(a, b, bias, c, alpha.real, beta.real, activation, out_dtype)
        Checks("gemm").complex_scalars(a, alpha=alpha, beta=beta)
        if alpha.imag or beta.imag:
            return _with_complex_scalars(a, b, bias, c, alpha, beta)
        alpha, beta = alpha.real, beta.real
    return GEMM(a, b, bias, c, alpha=alpha, beta=beta, activation=activation, out_dtype=out_dtype)


def _with_complex_scalars(
    a: Tensor, b: Tensor, bias: Tensor | None, c: Tensor | None, alpha: complex, beta: complex
) -> Tensor:
    """A schema has only real scalars, so the others scale a tensor."""
    check_storage("gemm", bias=bias, c=c)
    if c is not None and beta.imag:
        c, beta = c * beta, 1
    if not alpha.imag:
        return GEMM(a, b, bias, c, alpha=alpha.real, beta=beta.real)
    total = GEMM(a, b) * alpha
    if c is not None:
        # With a beta of 0, `c` is not read but still gets a gradient.
        total = total.add(c if beta else c.where(c.new_zeros((), dtype=torch.bool), 0), alpha=beta)
    return total if bias is None else total + bias


def check(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    alpha: float,
    beta: float,
    activation: str | None,
    out_dtype: torch.dtype | None,
) -> list[Result]:
    checks = Checks("gemm")
    default_dtype = checks.operands(a=a, b=b)
    shape, dtype = checks.product(a, b), out_dtype or default_dtype
    checks.result_dtype("out_dtype", dtype, a)
    if bias is not None:
        if b.dim() == 1:
            checks.fail("bias needs b to be (..., K, N), but b is a vector; pass the bias as c")
        checks.exact_shape("bias", bias, shape[-1:], "one value for each column")
        checks.addend("bias", bias, a, shape, dtype)
    if c is not None:
        checks.addend("c", c, a, shape, dtype)
    checks.scalars(a, alpha=alpha, beta=beta)
    checks.activation(activation, a)
    return [Result(shape, dtype)]


def reference(activation: str | None, out_dtype: object, **terms: Any) -> list[Tensor]:
    """Returns the result and the pre-activation."""
    pre = pre_activation(**terms)
    return [activated(activation, pre), pre]


def problem(
    a: View,
    b: View,
    bias: View | None,
    c: View | None,
    alpha: float,
    beta: float,
    activation: str | None,
    out_dtype: DType | None,
) -> Problem:
    return Problem(
        "gemm",
        *factors(a, b, alpha),
        out_dtype or default_result(a),
        inputs={"bias": bias, "c": c if beta != 0 else None},
        has_scalars=True,
        activation=activation,
    )


def _with_bias_in_c(
    op: OpOverload, bias: Tensor, c: Tensor | None, beta: float, **arguments: Any
) -> Any:
    """Unlike the bias, `c` may differ from batch to batch."""
    if c is not None and beta != 0:
        bias = bias.to(arguments["out_dtype"] or bias.dtype).add(
            c, alpha=int(beta) if is_integer(c) else beta
        )
    return op(c=bias, **arguments)


class Gemm(torch.autograd.Function):
    """Records either op. `keywords` holds those that differ from their defaults."""

    @staticmethod
    def forward(
        ctx: Context,
        call: tuple[bool, DispatchKeySet, dict[str, Any]],
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        c: Tensor | None,
    ) -> Any:
        saves, keyset, keywords = call
        results = below_autograd(GEMM_SAVING if saves else GEMM, keyset, a, b, bias, c, **keywords)
        pre = results[1] if saves else results
        _, needs_a, needs_b, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(
            a if needs_b else None, b if needs_a else None, pre if saves else None
        )
        ctx.save_for_forward(a, b, pre)
        ctx.set_materialize_grads(False)
        ctx.call = saves, keywords, a.dtype, form_of(a), form_of(b)
        return results

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None, grad_pre: Tensor | None = None) -> Gradients:
        a, b, pre = ctx.saved_tensors
        _, keywords, operand_dtype, a_form, b_form = ctx.call
        _, needs_a, needs_b, needs_bias, needs_c = ctx.needs_input_grad
        alpha, beta = keywords.get("alpha", 1.0), keywords.get("beta", 1.0)
        if grad is not None:
            grad = ACTIVATIONS[keywords.get("activation")].backward(grad, pre)
        grad = plus(grad, grad_pre)
        if grad is None:
            return (None,) * 5
        operand = shared_operand(as_operand(grad, operand_dtype), readers=needs_a + needs_b)
        # Autograd itself sums the last two over the axes that they were broadcast along.
        return (
            None,
            left_gradient(operand, b, a_form, alpha) if needs_a else None,
            right_gradient(operand, a, b_form, alpha) if needs_b else None,
            grad if needs_bias else None,
            times(grad, beta) if needs_c else None,
        )

    @staticmethod
    def jvp(ctx: Context, _: None, *tangents: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
        a_tangent, b_tangent, bias_tangent, c_tangent = tangents
        saves, keywords, *_forms = ctx.call
        alpha, beta = keywords.get("alpha", 1.0), keywords.get("beta", 1.0)
        with primals(ctx) as (a, b, pre):
            of_c = None if c_tangent is None else times(c_tangent.to(pre.dtype), beta)
            addend = plus(bias_tangent, of_c)
            tangent = product_tangent(a, b, a_tangent, b_tangent, pre, alpha, addend)
            if not saves:
                return tangent
            return ACTIVATIONS[keywords.get("activation")].backward(tangent, pre), tangent


_record = recorder(Gemm)


def record_gemm(
    keyset: DispatchKeySet,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    *,
    always_saves: bool = False,
    **keywords: Any,
) -> Any:
    saves = always_saves or keywords.get("activation") is not None
    results = _record((saves, keyset, keywords), a, b, bias, c)
    return results if saves == always_saves else results[0]


implement(GEMM, check, reference, problem, folds_beside={"b": MATRIX})
_plain_gemm = differentiate_product(GEMM, record_gemm, b_is_weight=False)

implement(
    GEMM_SAVING,
    lambda **arguments: 2 * check(**arguments),
    reference,
    lambda **arguments: replace(problem(**arguments), wanted=("pre",)),
    folds_beside={"b": MATRIX},
)
differentiate(GEMM_SAVING, partial(record_gemm, always_saves=True))

for _op, _results in ((GEMM, "...mn"), (GEMM_SAVING, "...mn, ...mn")):
    _equation = f"...mk, ...kn, +n, +...mn -> {_results}"
    describe(_op, _equation, activated=True, general=partial(_with_bias_in_c, _op))
