"""A convolution, its transpose and its weight gradient are each other's derivatives."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...compat import DispatchKeySet
from ...planner.conv.form import Form, is_channels_last, read, written
from ..dispatch.activations import ACTIVATIONS
from ..dispatch.autograd import differentiate, plus
from ..dispatch.derivatives import Derivatives, product_rule, record_by
from .passes import CONV, WEIGHT_GRAD
from .reference import per_channel


def _exact(form: Form, sizes: Sequence[int], taps: Sequence[int]) -> Form:
    """Takes off the padding what no window reaches, so that the transpose has these sizes."""
    if form.transposed:
        return form
    axes = zip(sizes, form.spans(taps), form.stride, form.before, form.after, strict=True)
    after = tuple(hi - int((size + lo + hi - span) % step) for size, span, step, lo, hi in axes)
    return form._replace(after=after)


@lru_cache(maxsize=4096)
def _pass_form(form: Form, transposed: bool, last: bool, taps: tuple[int, ...] = ()) -> str:
    return written(form._replace(transposed=transposed, channels_last=last, filter_size=taps))


def _convolve(form: Form, x: Tensor, weight: Tensor, transposed: bool, like: Tensor) -> Tensor:
    return CONV(x, weight, None, _pass_form(form, transposed, is_channels_last(like.stride())))


def _gradients(
    grad: Tensor, needs: Collection[str], input: Tensor, weight: Tensor, bias: object, form: str
) -> Derivatives:
    exact, found = _exact(read(form), input.shape[2:], weight.shape[2:]), {}
    if "input" in needs:
        found["input"] = _convolve(exact, grad, weight, not exact.transposed, like=input)
    if "weight" in needs:
        taps, last = tuple(map(int, weight.shape[2:])), is_channels_last(weight.stride())
        factors = (grad, input) if exact.transposed else (input, grad)
        found["weight"] = WEIGHT_GRAD(*factors, _pass_form(exact, False, last, taps))
    if "bias" in needs:
        # Without its dtype, autocast would widen the sum.
        found["bias"] = grad.sum((0, *range(2, grad.dim())), dtype=grad.dtype)
    return found


def _tangent(out: Tensor, tangents: Derivatives, **call: Any) -> Tensor | None:
    bias = tangents.pop("bias", None)
    total = plus(torch.zeros_like(out), product_rule(CONV, out, tangents, **call | {"bias": None}))
    return plus(total, None if bias is None else per_channel(bias, out.dim()))


def _second_gradients(
    outer: Tensor, needs: Collection[str], input: Tensor, grad: Tensor, form: str
) -> Derivatives:
    """Those of `_conv_weight_grad`, whose own gradient has a weight's shape."""
    found = {}
    if "input" in needs:
        found["input"] = _convolve(read(form), grad, outer, True, like=input)
    if "grad" in needs:
        found["grad"] = _convolve(read(form), input, outer, False, like=grad)
    return found


_record_conv = record_by(CONV, _gradients, _tangent, input=["weight"], weight=["input"])


def _record(
    keyset: DispatchKeySet, x: Tensor, weight: Tensor, bias: Tensor | None, form: str
) -> Any:
    """The activation's derivative needs its input, so here it runs on its own."""
    activation = read(form).activation
    if activation is None or activation not in ACTIVATIONS:  # The op's check refuses others.
        return _record_conv(keyset, x, weight, bias, form)
    linear = written(read(form)._replace(activation=None))
    return ACTIVATIONS[activation].forward(_record_conv(keyset, x, weight, bias, linear))


differentiate(CONV, _record)
differentiate(
    WEIGHT_GRAD, record_by(WEIGHT_GRAD, _second_gradients, input=["grad"], grad=["input"])
)
