"""`mixed_gemm`, and `_mixed_grad`, which multiplies by the same weight's transpose."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...catalog.quantized import DEFAULT_ZEROS
from ...compat import DispatchKeySet
from ...planner.problem import Problem, Scales
from ...planner.views import View
from ...runtime.dtypes import FLOAT_DTYPES, HALF_DTYPES
from ..dispatch.arithmetic import linear_epilogue
from ..dispatch.autograd import Context, Gradients, below_autograd, differentiate, primals, recorder
from ..dispatch.describe import describe
from ..dispatch.library import Result, TensorOp, declare, implement
from ..dispatch.no_gradient import Constants
from ..dispatch.row_by_row import matmul
from ..dispatch.vmap import sample_by_sample
from .checks import WEIGHT_DTYPES, QuantizedChecks
from .pack_weight import unpack_weight

MIXED_GEMM: TensorOp = declare(
    "mixed_gemm(Tensor a, Tensor weight, Tensor scales, Tensor? zeros=None, Tensor? bias=None)"
    " -> Tensor",
    copies_other_layouts=True,
)
MIXED_GRAD: TensorOp = declare(
    "_mixed_grad(Tensor grad, Tensor weight, Tensor scales, Tensor? zeros, int k) -> Tensor",
    copies_other_layouts=True,
)


def mixed_gemm(
    a: Tensor,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Returns `a @ ((q - zeros) * scales) + bias` in `a`'s dtype, contiguous.

    The scales, the zero points and the weight that they give are rounded to that dtype, and the
    products are summed in FP32. The scales of 8-bit values are not rounded to fp16. Only
    `a` and `bias` have gradients.

    Args:
        a: `(..., K)`, in bf16 or fp16.
        weight, scales, zeros: What `pack_weight(q, scales, zeros)` returned.
        bias: Of shape `(N,)`, in `a`'s dtype.
    """
    return MIXED_GEMM(a, weight, scales, zeros, bias)


def _check_factors(
    checks: QuantizedChecks,
    name: str,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    k: int | None = None,
) -> None:
    checks.dtype(name, x.dtype, HALF_DTYPES)
    checks.operands(**{name: x})
    k = x.shape[-1] if k is None else k
    checks.packed_weight(weight, k)
    checks.weight_scales(scales, zeros, k, weight.shape[0])
    if zeros is not None:
        checks.dtype("zeros", zeros.dtype, FLOAT_DTYPES)


def _check(
    a: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None
) -> list[Result]:
    checks = QuantizedChecks("mixed_gemm")
    _check_factors(checks, "a", a, weight, scales, zeros)
    if bias is not None:
        checks.exact_shape("bias", bias, weight.shape[:1], "one value for each column")
        checks.dtype("bias", bias.dtype, [a.dtype])
    return [Result((*a.shape[:-1], weight.shape[0]), a.dtype)]


def _check_grad(
    grad: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor | None, k: int
) -> list[Result]:
    checks = QuantizedChecks("_mixed_grad")
    _check_factors(checks, "grad", grad, weight, scales, zeros, k)
    checks.exact_shape("grad", grad, (*grad.shape[:-1], weight.shape[0]), "the product's")
    return [Result((*grad.shape[:-1], k), grad.dtype)]


def _expanded(
    weight: Tensor, scales: Tensor, zeros: Tensor | None, k: int, dtype: torch.dtype
) -> Tensor:
    """The `(K, N)` matrix that the kernels multiply by: values of `dtype`, held in FP32."""
    groups = scales.shape[0]
    q = torch.unflatten(unpack_weight(weight, k).float(), 0, (groups, k // max(groups, 1)))
    default_zero = DEFAULT_ZEROS.get(WEIGHT_DTYPES[weight.dtype], 0)
    centered = q - (default_zero if zeros is None else zeros.to(dtype).unsqueeze(1))
    if dtype != torch.float16 or weight.dtype == torch.uint8:
        scales = scales.to(dtype)
    return (centered * scales.unsqueeze(1)).flatten(0, 1).to(dtype).float()


def _reference(a: Tensor, bias: Tensor | None, **packed: Any) -> list[Tensor]:
    product = matmul(a.float(), _expanded(**packed, k=a.shape[-1], dtype=a.dtype))
    return linear_epilogue(product, bias, None)[:1]


def _grad_reference(grad: Tensor, **packed: Any) -> list[Tensor]:
    return [matmul(grad.float(), _expanded(**packed, dtype=grad.dtype).T)]


def _posed(
    operation: str,
    x: View,
    weight: View,
    scales: View,
    zeros: View | None,
    k: int,
    bias: View | None = None,
) -> Problem:
    groups = scales.shape[0]
    meaning = Scales(None, scales, zeros, block_k=k // groups if groups > 1 else None)
    return Problem(operation, x, weight, x.dtype, inputs={"bias": bias}, scales=meaning, weight_k=k)


def _problem(a: View, **others: Any) -> Problem:
    return _posed("mixed_gemm", a, k=a.shape[-1], **others)


def _grad_problem(grad: View, **others: Any) -> Problem:
    return _posed("mixed_grad", grad, **others)


_PACKED = Constants(
    "mixed_gemm",
    ("weight", "scales", "zeros"),
    "only a and bias have one, so detach it, or train a separate term, as LoRA does",
)


class MixedGemm(torch.autograd.Function):
    """Records either op. Each is linear in its first argument, and is the other's gradient."""

    @staticmethod
    def forward(
        ctx: Context,
        call: tuple[TensorOp, DispatchKeySet],
        x: Tensor,
        weight: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        bias_or_k: Tensor | int | None = None,
    ) -> Any:
        op, keyset = call
        out = below_autograd(op, keyset, x, weight, scales, zeros, bias_or_k)
        packed = (weight, scales) if zeros is None else (weight, scales, zeros)
        ctx.save_for_backward(*packed)
        ctx.save_for_forward(*packed)
        ctx.set_materialize_grads(False)
        ctx.call = op, x.shape[-1], out.shape
        return out

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        op, width, _ = ctx.call
        _, needs_x, *needs_packed, needs_bias = ctx.needs_input_grad
        if grad is None:
            return (None,) * 6
        weight, scales, zeros = (*ctx.saved_tensors, None)[:3]
        refused = _PACKED.gradients(grad, needs_packed, map(_PACKED.form, (weight, scales, zeros)))
        other_op, last = (MIXED_GRAD, width) if op is MIXED_GEMM else (MIXED_GEMM, None)
        grad_x = other_op(grad, weight, scales, zeros, last) if needs_x else None
        # Autograd itself sums the bias's gradient over the rows.
        return None, grad_x, *refused, grad if needs_bias else None

    @staticmethod
    def jvp(ctx: Context, _: None, *tangents: Tensor | None) -> Tensor:
        x_tangent, *packed_tangents, bias_tangent = tangents
        _PACKED.refuse_tangents(packed_tangents)
        op, _width, shape = ctx.call
        with primals(ctx) as packed:
            if x_tangent is None:
                assert bias_tangent is not None
                return bias_tangent.expand(shape).clone(memory_format=torch.contiguous_format)
            weight, scales, zeros = (*packed, None)[:3]
            tangent: Tensor = op(
                x_tangent, weight, scales, zeros, bias_tangent if op is MIXED_GEMM else shape[-1]
            )
            return tangent


_apply = recorder(MixedGemm)


def _record(op: TensorOp, keyset: DispatchKeySet, *args: Any) -> Any:
    # The dispatcher leaves out the last arguments if they are None.
    return _apply((op, keyset), *(*args, None, None)[:5])


implement(MIXED_GEMM, _check, _reference, _problem)
differentiate(MIXED_GEMM, partial(_record, MIXED_GEMM))
describe(
    MIXED_GEMM, "...k, nK_, *KN, *KN, +n -> ...n", general=partial(sample_by_sample, MIXED_GEMM)
)

implement(MIXED_GRAD, _check_grad, _grad_reference, _grad_problem)
differentiate(MIXED_GRAD, partial(_record, MIXED_GRAD))
describe(MIXED_GRAD, "...n, nK_, *KN, *KN -> ...k", general=partial(sample_by_sample, MIXED_GRAD))
