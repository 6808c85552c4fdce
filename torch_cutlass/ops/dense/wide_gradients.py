"""Products of an FP32 gradient and an fp16 operand. They give FP32, which autograd rounds.

A cast of the gradient to fp16 could overflow or vanish where the product does neither. bf16 has
the range of FP32, so for bf16 operands a cast is enough.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ..dispatch.autograd import may_be_differentiated
from ..dispatch.checks import known
from ..dispatch.library import TensorOp
from ..dispatch.storage import check_storage
from .realign import REALIGN

# A line's largest magnitude is scaled to between 2^14 and 2^15, by a normal FP32 power of two.
_TOP_EXPONENT = 14
_LEAST_EXPONENT = -126


def as_operand(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """`grad` cast to the operands' `dtype`. Beside fp16 it stays as it is, for its range."""
    return grad if dtype == torch.float16 else grad.to(dtype)


def needs_range(left: Tensor, right: Tensor) -> bool:
    return {left.dtype, right.dtype} == {torch.float16, torch.float32}


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """A backward pass that is compiled, or run by `torch.func`, has its forward's autocast."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def wide_gemm(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
) -> Tensor:
    """As `gemm`, with a power of two for each line of the gradient along K."""
    gemm: TensorOp = torch.ops.cutlass.gemm.default
    if may_be_differentiated(left, right) or left.shape[-1] == 0:
        # The derivatives of a scaled operand would pass through fp16 under a scale not their own.
        check_storage("gemm", a=left, b=right)
        with without_autocast(left):
            total = gemm(left.float(), right.float(), alpha=alpha)
    elif left.dtype == torch.float32:
        left, scale = _in_fp16(left, -1)
        total = gemm(left, right, alpha=alpha, out_dtype=torch.float32) * scale
    else:
        right, scale = _in_fp16(right, -2)
        total = gemm(left, right, alpha=alpha, out_dtype=torch.float32) * scale
    return sum((x for x in (bias, c) if x is not None), total)


def _in_fp16(grad: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    exponent = grad.abs().amax(axis, keepdim=True).log2().floor() - _TOP_EXPONENT
    scale = exponent.clamp(_LEAST_EXPONENT, -_LEAST_EXPONENT).exp2()
    return (grad / scale).half(), scale


def split_product(product: Callable[..., Tensor], left: Tensor, right: Tensor) -> Tensor:
    """`product(left, right)` from three in bf16, which together keep 16 bits of each factor.

    For ragged groups, which must share no scale with each other or with what lies past the last.
    """
    check_storage("grouped_gemm", a=left, b=right)
    (left, left_rest), (right, right_rest) = (terms_of(x, 2) for x in (left, right))
    pairs = (left_rest, right), (left, right_rest), (left, right)
    with without_autocast(left):
        first, second, largest = (product(*pair, out_dtype=torch.float32) for pair in pairs)
    return first + second + largest


def terms_of(x: Tensor, count: int) -> list[Tensor]:
    """Tensors of bf16, each of which holds the next 8 bits of `x`."""
    terms, rest = [], x.float()
    for _ in range(count - 1):
        # Through an op, since Inductor would skip a rounding between two steps that it fuses.
        term = rest.bfloat16()
        terms.append(REALIGN(term.mT).mT if known(term.stride(-2) == 1) else REALIGN(term))
        rest = rest - terms[-1]
    return [*terms, rest.bfloat16()]
