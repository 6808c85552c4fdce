"""A norm with the residual additions round it, as one kernel forward and one backward."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ...catalog import abi
from ...compat import (
    AFTER_AUTOGRAD,
    DispatchKeySet,
    any_requires_grad,
    caller,
    dispatch_below_in_place,
    hidden_from_dynamo,
    is_transformed,
    redispatcher,
    unsafe_view,
)
from ...planner.standalone import LauncherProblem
from ..dispatch.arithmetic import widened
from ..dispatch.autograd import Context, Gradients, differentiate_as, single_level_apply, times
from ..dispatch.checks import shape_of
from ..dispatch.describe import describe_by_sample
from ..dispatch.library import Result, declare, implement, kernel
from ..dispatch.shortcut import is_plain_call
from .checks import ABSENT, RowChecks, result_if, rounded_if
from .formulas import Norm

__all__ = ["MAX_RANK", "MAX_WIDTH", "Norm", "Normalize", "normalize"]

MAX_WIDTH: int = abi.MAX_NORM_WIDTH
MAX_RANK = 3

# norm(stream) + residual, and stream = x + addend_scale * addend, which is empty with no addend
NORMALIZE = declare(
    "_normalize(Tensor x, Tensor? addend, Tensor? residual, Tensor? weight, Tensor? bias, "
    "float eps, bool centers, float offset, float addend_scale, ScalarType out_dtype) "
    "-> (Tensor, Tensor)"
)
# The gradients of x, addend, weight and bias. One whose dtype is None is empty.
NORMALIZE_GRAD = declare(
    "_normalize_grad(Tensor grad, Tensor stream, Tensor? grad_stream, Tensor? weight, "
    "float eps, bool centers, float offset, float addend_scale, ScalarType? x_dtype, "
    "ScalarType? addend_dtype, ScalarType? weight_dtype, ScalarType? bias_dtype) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)


def normalize(
    x: Tensor,
    norm: Norm,
    out_dtype: torch.dtype,
    *,
    addend: Tensor | None = None,
    addend_scale: float = 1.0,
    residual: Tensor | None = None,
    alias: bool = True,
) -> tuple[Tensor, Tensor]:
    """Returns `norm(stream) + residual`, and `stream`, which is `x + addend_scale * addend`.

    With no addend, `stream` is a view of `x`, whose gradient the backward kernel adds to the
    norm's. Without `alias` it is then `x` itself. Both results of the kernel are contiguous.
    """
    if x.dim() > MAX_RANK:
        RowChecks("_normalize").shaped(x.shape, "x's shape", addend=addend, residual=residual)
        y, stream = normalize(
            x.flatten(0, -MAX_RANK),
            norm,
            out_dtype,
            addend=None if addend is None else addend.flatten(0, -MAX_RANK),
            addend_scale=addend_scale,
            residual=None if residual is None else residual.flatten(0, -MAX_RANK),
        )
        return unsafe_view(y, x.shape), stream.view(x.shape) if alias or addend is not None else x
    weight, bias, eps, centers, offset = norm
    tensors, settings = (x, addend, residual, weight, bias), (eps, centers, offset, addend_scale)
    if is_dynamo_compiling() or not is_plain_call(*tensors):
        y, stream = NORMALIZE(*tensors, *settings, out_dtype)
    else:
        y, stream = _eagerly(tensors, settings, out_dtype, alias)
        if stream is not None:
            return y, stream
    return y, x if addend is None else stream


def _check_rows(checks: RowChecks, name: str, x: Tensor) -> tuple[int, ...]:
    shape = shape_of(x)
    if not (0 < len(shape) <= MAX_RANK and 0 < shape[-1] <= MAX_WIDTH):
        checks.fail(
            f"{name} has shape {shape}, but must have 1 to {MAX_RANK} axes, "
            f"and 1 to {MAX_WIDTH} columns"
        )
    checks.real(**{name: x.dtype})
    return shape


def check_normalize(
    x: Tensor,
    addend: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    **_: Any,
) -> list[Result]:
    checks = RowChecks("_normalize")
    shape = _check_rows(checks, "x", x)
    checks.shaped(shape, "x's shape", addend=addend, residual=residual)
    checks.shaped(shape[-1:], "an element for each column", weight=weight, bias=bias)
    checks.real(out_dtype=out_dtype)
    stream = ABSENT if addend is None else Result(shape, torch.promote_types(x.dtype, addend.dtype))
    return [Result(shape, out_dtype), stream]


def _check_grad(
    grad: Tensor, stream: Tensor, grad_stream: Tensor | None, weight: Tensor | None, **others: Any
) -> list[Result]:
    checks = RowChecks("_normalize_grad")
    shape = _check_rows(checks, "stream", stream)
    checks.shaped(shape, "stream's shape", grad=grad, grad_stream=grad_stream)
    checks.shaped(shape[-1:], "an element for each column", weight=weight)
    dtypes = {f"{x}_dtype": others[f"{x}_dtype"] for x in ("x", "addend", "weight", "bias")}
    checks.real(**dtypes)
    return list(map(result_if, (shape, shape, shape[-1:], shape[-1:]), dtypes.values()))


def composed_norm(
    x: Tensor,
    addend: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centers: bool,
    offset: float,
    addend_scale: float,
    out_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    if addend is not None:
        dtype = torch.promote_types(x.dtype, addend.dtype)
        x = (widened(x) + addend_scale * widened(addend)).to(dtype)
    y = Norm(weight, bias, eps, centers, offset)(x)
    y = y if residual is None else y + residual
    return y.to(out_dtype).contiguous(), rounded_if(x, None) if addend is None else x.contiguous()


def _composed_grad(
    grad: Tensor,
    stream: Tensor,
    grad_stream: Tensor | None,
    weight: Tensor | None,
    eps: float,
    centers: bool,
    offset: float,
    addend_scale: float,
    **dtypes: torch.dtype | None,
) -> tuple[Tensor, ...]:
    of_x, of_weight, of_bias = Norm(weight, None, eps, centers, offset).gradients(grad, stream)
    of_x = of_x if grad_stream is None else of_x + grad_stream
    values = {"x": of_x, "addend": of_x * addend_scale, "weight": of_weight, "bias": of_bias}
    return tuple(rounded_if(x, dtypes[f"{name}_dtype"]) for name, x in values.items())


_call, _redispatch = caller(NORMALIZE), redispatcher(NORMALIZE)
_call_grad = caller(NORMALIZE_GRAD)


def prepare_backward(
    ctx: Context, tensors: tuple[Any, ...], stream: Tensor | None, settings: tuple[Any, ...]
) -> None:
    """For `Normalize.backward`. `stream` is the node's second result."""
    x, addend, weight, _ = tensors
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x if addend is None else stream, weight)
    ctx.settings = settings
    # Each gradient's dtype, or None where it is not needed.
    ctx.dtypes = dtypes = [y.dtype if y is not None and y.requires_grad else None for y in tensors]
    if stream is not None and stream is not x and (addend is None or not (dtypes[0] or dtypes[1])):
        ctx.mark_non_differentiable(stream)


class Normalize(torch.autograd.Function):
    """It gets no keyset from a call that has not been through the dispatcher."""

    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        addend: Tensor | None,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        settings: tuple[Any, ...],
        out_dtype: torch.dtype,
        alias: bool,
        keyset: DispatchKeySet | None,
    ) -> tuple[Tensor, Tensor | None]:
        if keyset is None:
            with dispatch_below_in_place():
                y, stream = _call(x, addend, residual, weight, bias, *settings, out_dtype)
        else:
            y, stream = _redispatch(keyset, x, addend, residual, weight, bias, *settings, out_dtype)
        if addend is None and keyset is None:
            stream = x if alias and x.requires_grad else None
        prepare_backward(ctx, (x, addend, weight, bias), stream, settings)
        return y, stream

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None, grad_stream: Tensor | None) -> Gradients:
        settings, dtypes = ctx.settings, ctx.dtypes
        x_dtype, addend_dtype, weight_dtype, bias_dtype = dtypes
        of_x = of_addend = of_weight = of_bias = None
        if grad is None:
            of_x = grad_stream
            if addend_dtype and grad_stream is not None:
                of_addend = times(grad_stream, settings[-1])
        elif any(dtypes):
            stream, weight = ctx.saved_tensors
            is_shared = addend_dtype == x_dtype and settings[-1] == 1
            arguments = (grad, stream, grad_stream, weight, *settings, x_dtype)
            arguments += (None if is_shared else addend_dtype, weight_dtype, bias_dtype)
            if is_grad_enabled() or not is_plain_call(grad, grad_stream, stream, weight):
                of_x, of_addend, of_weight, of_bias = NORMALIZE_GRAD(*arguments)
            else:
                with dispatch_below_in_place():
                    of_x, of_addend, of_weight, of_bias = _call_grad(*arguments)
            of_addend = of_x if is_shared else of_addend
        return (
            of_x if x_dtype else None,
            of_addend if addend_dtype else None,
            grad if ctx.needs_input_grad[2] else None,
            of_weight if weight_dtype else None,
            of_bias if bias_dtype else None,
            *(None,) * 4,
        )


_record = single_level_apply(Normalize)


@hidden_from_dynamo
def _eagerly(
    tensors: tuple[Tensor | None, ...], settings: tuple[Any, ...], dtype: torch.dtype, alias: bool
) -> Any:
    """The stream is None if it is `x` itself."""
    if is_grad_enabled() and any_requires_grad(*tensors):
        if (x := tensors[0]) is not None and x.is_inference():  # Autograd cannot save one.
            tensors = x.clone(), *tensors[1:]
        return _record(*tensors, settings, dtype, alias, None)
    with dispatch_below_in_place():
        y, stream = _call(*tensors, *settings, dtype)
    return y, None if tensors[1] is None else stream


@kernel(NORMALIZE, "Autograd", with_keyset=True)
def _on_autograd(keyset: DispatchKeySet, *arguments: Any) -> Any:
    tensors, settings, dtype = arguments[:5], arguments[5:-1], arguments[-1]
    if is_transformed():
        check_normalize(*tensors, dtype)  # type: ignore[call-arg]
        return composed_norm(*arguments)
    if is_grad_enabled() and any_requires_grad(*tensors):
        return _record(*tensors, settings, dtype, False, keyset & AFTER_AUTOGRAD)
    return _redispatch(keyset & AFTER_AUTOGRAD, *arguments)


def _normalizing(**arguments: Any) -> LauncherProblem:
    from ...planner.launcher.norms import Normalizing

    return Normalizing(**arguments)


def _normalizing_grad(**arguments: Any) -> LauncherProblem:
    from ...planner.launcher.norms import NormalizingGrad

    return NormalizingGrad(**arguments)


implement(NORMALIZE, check_normalize, composed_norm, _normalizing)
implement(NORMALIZE_GRAD, _check_grad, _composed_grad, _normalizing_grad)
differentiate_as(NORMALIZE_GRAD, _composed_grad, _check_grad)
describe_by_sample(NORMALIZE)
describe_by_sample(NORMALIZE_GRAD)
