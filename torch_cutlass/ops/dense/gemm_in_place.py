"""`gemm_`: accumulates a product into a tensor."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ...compat import AFTER_IN_PLACE, DispatchKeySet, OpOverload, dispatch_below_in_place, neg_view
from ...planner.problem import Problem
from ...planner.views import View
from ...runtime.calls import Operand
from ...runtime.overlap import overlap, overlaps_itself
from ..dispatch.arithmetic import factors, pre_activation
from ..dispatch.autograd import differentiate
from ..dispatch.checks import Checks
from ..dispatch.describe import describe
from ..dispatch.library import Result, declare, implement, kernel
from ..dispatch.storage import check_storage
from .gemm import gemm

GEMM_IN_PLACE = declare(
    "gemm_(Tensor(a!) out, Tensor a, Tensor b, *, float alpha=1., float beta=1.) -> ()"
)
_CHECKS = Checks("gemm_")


def gemm_(out: Tensor, a: Tensor, b: Tensor, *, alpha: complex = 1, beta: complex = 1) -> Tensor:
    """Sets `out = alpha * a @ b + beta * out` and returns `out`. It has no gradient.

    `out` has the product's shape and any strides, and shares no memory with an operand. It may be
    FP32 with 16-bit operands, and is not read when `beta` is 0, nor are they when `alpha` is.
    """
    if out.dtype.is_complex and torch.compiler.is_compiling():
        # Inductor cannot compile an op of ours that writes to a complex tensor.
        check(out, a, b, alpha.real, beta.real)
        if torch.is_grad_enabled() and any(x.requires_grad for x in (out, a, b)):
            _refuse_gradient()
        return out.copy_(gemm(a, b, c=out, alpha=alpha, beta=beta))
    if isinstance(alpha, complex) or isinstance(beta, complex):
        check(out, a, b, alpha.real, beta.real)
        _CHECKS.complex_scalars(a, alpha=alpha, beta=beta)
        if alpha.imag or beta.imag:
            # A schema has only real scalars. The op makes its checks before `out` changes.
            check_storage("gemm_", out=out)
            kept = out * beta if beta else 0
            GEMM_IN_PLACE(out, a, b, alpha=float(alpha != 0), beta=0.0)
            return out.mul_(alpha).add_(kept)
        alpha, beta = alpha.real, beta.real
    GEMM_IN_PLACE(out, a, b, alpha=alpha, beta=beta)
    return out


def check(out: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float) -> list[Result]:
    _CHECKS.operands(a=a, b=b)
    _CHECKS.exact_shape("out", out, _CHECKS.product(a, b), "the product's")
    _CHECKS.result_dtype("out", out.dtype, a)
    _CHECKS.scalars(a, alpha=alpha, beta=beta)
    return []


def _check_memory(out: Tensor, **operands: Tensor) -> None:
    """What the launcher does on CUDA. `check` cannot, since it sees no addresses."""
    written = Operand.of(out)
    if overlaps_itself(written):
        _CHECKS.fail(
            f"elements of out overlap in memory (strides {out.stride()}); write to a clone"
        )
    for name, x in operands.items():
        distance = x.data_ptr() - out.data_ptr()
        if x.numel() and out.numel() and overlap(written, Operand.of(x), distance):
            _CHECKS.fail(f"out overlaps {name} in memory; clone one of them")


def reference(out: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float) -> list[Tensor]:
    _check_memory(out, a=a, b=b)
    out.copy_(pre_activation(a, b, c=out, alpha=alpha, beta=beta))
    return []


def problem(out: View, a: View, b: View, alpha: float, beta: float) -> Problem:
    c = out if beta != 0 else None
    return Problem(
        "gemm", *factors(a, b, alpha), out.dtype, inputs={"c": c}, out=out, has_scalars=True
    )


def _refuse_gradient(*args: Any, **kwargs: Any) -> NoReturn:
    _CHECKS.fail(
        "a gradient is required, but this op has none; "
        "call it under torch.no_grad(), or use gemm(a, b, c=out)"
    )


def track_writes(op: OpOverload) -> None:
    """Tells autograd that `op` writes its first argument, and has no gradient."""

    @kernel(op, "ADInplaceOrView", with_keyset=True)
    def bump_version(keyset: DispatchKeySet, out: Tensor, *args: Tensor, **kwargs: Any) -> None:
        with dispatch_below_in_place():
            op.redispatch(keyset & AFTER_IN_PLACE, out, *args, **kwargs)
        torch.autograd.graph.increment_version(out)

    differentiate(op, _refuse_gradient)


@kernel(GEMM_IN_PLACE, "Negative")
def _fold_signs(*tensors: Tensor, alpha: float = 1.0, beta: float = 1.0) -> None:
    """Moves lazy negations into alpha. PyTorch's fallback needs an op to return what it wrote."""
    sign = (-1) ** sum(x.is_neg() for x in tensors)
    stored = (neg_view(x) if x.is_neg() else x for x in tensors)
    GEMM_IN_PLACE(*stored, alpha=sign * alpha, beta=beta)


implement(GEMM_IN_PLACE, check, reference, problem)
track_writes(GEMM_IN_PLACE)
describe(GEMM_IN_PLACE, "+...mn, ...mk, ...kn ->")
