"""`mixed_gemm`, and `_mixed_grad`, which multiplies by the same weight's transpose."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...catalog.quantized import DEFAULT_ZEROS
from ...planner.problem import Problem, Scales
from ...planner.views import View
from ...runtime.dtypes import FLOAT_DTYPES, HALF_DTYPES
from ...runtime.operators import ANY_RANK, MATRIX
from ..dispatch.arithmetic import linear_epilogue
from ..dispatch.autograd import differentiate
from ..dispatch.derivatives import Derivatives, record_by
from ..dispatch.describe import describe
from ..dispatch.library import Result, TensorOp, declare, implement
from ..dispatch.no_gradient import Constants
from ..dispatch.row_by_row import matmul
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
    checks.operands(HALF_DTYPES, **{name: x})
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


# Each op is linear in its first argument, and is the other's gradient.
def _gradients(
    grad: Tensor, needs: Collection[str], a: Tensor, bias: object, **packed: Any
) -> Derivatives:
    found = _PACKED.gradients(grad, needs, **packed)
    if "a" in needs:
        found["a"] = MIXED_GRAD(grad, *packed.values(), a.shape[-1])
    # Autograd itself sums the bias's gradient over the rows.
    return found | {"bias": grad} if "bias" in needs else found


def _second_gradients(
    outer: Tensor, needs: Collection[str], grad: Tensor, k: int, **packed: Any
) -> Derivatives:
    found = _PACKED.gradients(outer, needs, **packed)
    return found | {"grad": MIXED_GEMM(outer, *packed.values())} if "grad" in needs else found


def _tangent(op: TensorOp, out: Tensor, tangents: Derivatives, **call: Any) -> Tensor:
    _PACKED.refuse_tangents(out, tangents)
    if tangents.keys() == {"bias"}:
        return tangents["bias"].expand(out.shape).clone(memory_format=torch.contiguous_format)
    call.pop("bias", None)
    return op(**call | tangents)


_record = record_by(MIXED_GEMM, _gradients, partial(_tangent, MIXED_GEMM), a=_PACKED.names)
_record_grad = record_by(
    MIXED_GRAD, _second_gradients, partial(_tangent, MIXED_GRAD), grad=_PACKED.names
)

_RANKS = {"weight": (3, ANY_RANK), "scales": MATRIX, "zeros": MATRIX}

implement(MIXED_GEMM, _check, _reference, _problem, folds_beside=_RANKS)
differentiate(MIXED_GEMM, _record)
describe(MIXED_GEMM, "...k, nK_, *KN, *KN, +n -> ...n")

implement(MIXED_GRAD, _check_grad, _grad_reference, _grad_problem, folds_beside=_RANKS)
differentiate(MIXED_GRAD, _record_grad)
describe(MIXED_GRAD, "...n, nK_, *KN, *KN -> ...k")
