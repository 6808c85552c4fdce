"""`linear_cross_entropy` and `linear_log_probs`."""

import math
import sys
from typing import Any, Literal, overload

import torch
from torch import Tensor

from ...compat import name_of
from ...runtime.dtypes import HALF_DTYPES, INDEX_DTYPES, REAL_DTYPES
from ..dispatch.arithmetic import wide_dtype
from ..dispatch.autocast import cast_under_autocast, lowered
from ..dispatch.checks import Checks, either, shape_of
from ..dispatch.library import TensorOp, common_device, declare, kernel
from .derivatives import REDUCTIONS, Loss
from .softmax import Settings

_OPERANDS = "Tensor input, Tensor linear_weight, Tensor target, Tensor? linear_bias=None"
LINEAR_CROSS_ENTROPY: TensorOp = declare(
    f'linear_cross_entropy({_OPERANDS}, Tensor? weight=None, *, str reduction="mean", '
    "int ignore_index=-100, float label_smoothing=0., float? softcap=None, float logit_scale=1., "
    "float z_loss=0.) -> Tensor"
)
LINEAR_LOG_PROBS = declare(
    f"linear_log_probs({_OPERANDS}, *, float? softcap=None, float logit_scale=1., "
    "bool entropy=False, int? ignore_index=None) -> Tensor[]"
)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
) -> Tensor:
    """Returns `F.cross_entropy(F.linear(input, linear_weight, linear_bias), target)`, in FP32.

    It never holds all the logits, and skips the rows that are ignored.

    Args:
        input: `(..., H)`.
        linear_weight: `(V, H)`, in the input's dtype or in FP32.
        target: `(...)`, each row's class.
        weight, reduction, ignore_index, label_smoothing: As for `F.cross_entropy`.
        softcap: Makes each logit `softcap * tanh(logit / softcap)`.
        logit_scale: Multiplies the logits, before the cap.
        z_loss: Adds this times `logsumexp(logits) ** 2` to each row's loss.
    """
    return LINEAR_CROSS_ENTROPY(
        *(input, linear_weight, target, linear_bias, weight),
        reduction=reduction,
        ignore_index=-100 if ignore_index is None else ignore_index,
        label_smoothing=label_smoothing,
        softcap=softcap,
        logit_scale=logit_scale,
        z_loss=z_loss,
    )


@overload
def linear_log_probs(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, entropy: Literal[True], **others: Any
) -> tuple[Tensor, Tensor]: ...


@overload
def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    entropy: Literal[False] = False,
    **others: Any,
) -> Tensor: ...


def linear_log_probs(  # type: ignore[misc]
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    entropy: bool = False,
    ignore_index: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns the log-probability of each target, in FP32 and in the target's shape.

    The arguments are those of `linear_cross_entropy`.

    Args:
        entropy: Also returns the entropy of each row's distribution. Both have gradients.
        ignore_index: Rows with this target are skipped, and give 0.
    """
    results: list[Tensor] = LINEAR_LOG_PROBS(
        *(input, linear_weight, target, linear_bias),
        softcap=softcap,
        logit_scale=logit_scale,
        entropy=entropy,
        ignore_index=ignore_index,
    )
    return (results[0], results[1]) if entropy else results[0]


def _check_tensors(checks: Checks, loss: Loss) -> None:
    x, weight, bias, target, class_weight = loss[:5]
    checks.operands(REAL_DTYPES, input=x)
    if weight.dim() < 2 or weight.shape[-1] != x.shape[-1] or weight.shape[0] == 0:
        checks.fail(
            f"input has shape {shape_of(x)} and linear_weight has shape {shape_of(weight)}, but "
            "they must be (..., H) and (V, H), with at least one class"
        )
    dtypes = (x.dtype, torch.float32) if x.dtype in HALF_DTYPES else (x.dtype,)
    checks.dtype("linear_weight", weight.dtype, dtypes)
    if bias is not None:
        checks.exact_shape("linear_bias", bias, weight.shape[:-1], "a value for each logit")
        checks.dtype("linear_bias", bias.dtype, dtypes)
    if target.is_floating_point() and checks.op == name_of(LINEAR_CROSS_ENTROPY):
        shape = (*x.shape[:-1], *weight.shape[:-1])
        checks.exact_shape("target", target, shape, "a probability for each logit")
    else:
        checks.dtype("target", target.dtype, (*INDEX_DTYPES, torch.uint8))
        shape = (*x.shape[:-1], *weight.shape[1:-1])
        checks.exact_shape("target", target, shape, "a class for each row of input")
    if class_weight is not None:
        checks.exact_shape("weight", class_weight, weight.shape[:1], "a value for each class")
        checks.dtype("weight", class_weight.dtype, REAL_DTYPES)
        if class_weight.requires_grad and torch.is_grad_enabled():
            checks.fail("weight requires a gradient, but the classes' weights have none; detach it")


def _check_settings(checks: Checks, reduction: str, settings: Settings) -> None:
    if reduction not in REDUCTIONS:
        checks.fail(f"reduction is {reduction!r}, but must be {either(REDUCTIONS)}")
    if not 0 <= settings.label_smoothing <= 1:
        checks.fail(f"label_smoothing is {settings.label_smoothing}, but must be from 0 to 1")
    if settings.softcap is not None and not 0 < settings.softcap < math.inf:
        checks.fail(f"softcap is {settings.softcap}, but must be None or a positive number")
    for name in ("logit_scale", "z_loss"):
        if not math.isfinite(value := getattr(settings, name)):
            checks.fail(f"{name} is {value}, but must be finite")


def _results(
    op: Any,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    **keywords: Any,
) -> list[Tensor]:
    checks, settings = Checks(name_of(op)), Settings(**keywords)
    loss = Loss(x, weight, bias, target, class_weight, None, None, reduction, settings)
    _check_tensors(checks, loss)
    _check_settings(checks, reduction, settings)
    names = "input", "linear_weight", "linear_bias", "target", "weight"
    common_device(op, dict(zip(names, loss, strict=False)))
    loss = loss._replace(settings=settings._replace(classes=weight.shape[0]))
    dtensor = sys.modules.get("torch.distributed.tensor")
    if not (dtensor and any(isinstance(each, dtensor.DTensor) for each in loss[:5])):
        return results_of(loss)
    from .distributed import localised, replicated

    return [replicated(each, x) for each in results_of(localised(checks, loss))]


def results_of(loss: Loss) -> list[Tensor]:
    """For checked arguments, whose `x` may have leading axes."""
    x, target, settings = loss.x, loss.target, loss.settings
    *leading, features = x.shape
    tokens, class_weight = math.prod(leading), loss.class_weight
    if settings.logit_scale <= 0:  # The kernels look for the highest product.
        sign, scale = -1 if settings.logit_scale else 0, -settings.logit_scale or 1.0
        loss = loss._replace(
            bias=None if loss.bias is None else loss.bias * sign,
            settings=settings._replace(logit_scale=scale),
        )
        x = x * sign
    results = loss._replace(
        x=x.reshape(tokens, features),
        target=target.reshape(tokens, *target.shape[len(leading) :]),
        class_weight=None if class_weight is None else class_weight.to(wide_dtype(x.dtype)),
    ).results()
    if loss.is_reduced:
        return results
    # FSDP2 warns of a result that is a view.
    return [each.reshape((*leading, *each.shape[1:])).clone() for each in results]


def _cross_entropy(*tensors: Any, ignore_index: int = -100, **keywords: Any) -> Tensor:
    return _results(LINEAR_CROSS_ENTROPY, *tensors, ignore_index=ignore_index, **keywords)[0]


def _log_probs(*tensors: Any, entropy: bool = False, **keywords: Any) -> list[Tensor]:
    surprise, *moments = _results(
        LINEAR_LOG_PROBS, *tensors, reduction="none", moments=entropy, **keywords
    )
    return [0 - surprise, *moments[:1]]


def _cast(arguments: tuple[Any, ...], dtype: torch.dtype, _: object) -> list[Any]:
    """An FP32 weight or bias is rounded inside, so that its gradient need not be."""
    cast = [lowered(arguments[0], dtype), *arguments[1:]]
    for index in (1, 3):
        if index < len(cast) and cast[index] is not None and cast[index].dtype != torch.float32:
            cast[index] = lowered(cast[index], dtype)
    return cast


for _op, _function in ((LINEAR_CROSS_ENTROPY, _cross_entropy), (LINEAR_LOG_PROBS, _log_probs)):
    cast_under_autocast(_op, _cast)
    for _key in ("CompositeImplicitAutograd", "FuncTorchBatched"):
        kernel(_op, _key)(_function)
