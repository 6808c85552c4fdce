"""From the arguments of a public op to a form."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...compat import OpOverload, name_of, schema_of
from ...planner.conv.form import Form, Ints, is_channels_last
from ...planner.views import View
from ...runtime.operators import OPERATORS, Operator
from ..dispatch.checks import Checks
from ..dispatch.describe import implement_composite
from ..dispatch.library import TensorOp, by_name, common_device

Sizes: TypeAlias = int | Sequence[int]
# Takes a public op's arguments by name, with tensors or views, to those of a private op.
Lowering = Callable[..., dict[str, Any]]

# These ops have overloads, and take the layout of the ops that they are made of.
_LIBRARY = torch.library.Library("cutlass", "FRAGMENT")


def schema_sizes(*values: Sizes | str) -> list[Any]:
    """The dispatcher spreads only Python's own integers over the axes, not NumPy's."""
    return [int(value) if isinstance(value, Integral) else value for value in values]


def overload_for(op: Any, padding: Sizes | str) -> TensorOp:
    overload: TensorOp = op.padding if isinstance(padding, str) else op.default
    return overload


def _per_axis(checks: Checks, name: str, value: Sizes, rank: int, least: int) -> Ints:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    values = values * rank if len(values) == 1 else values
    if len(values) != rank or not all(type(each) is int and each >= least for each in values):
        checks.fail(f"{name} is {value}, but must be 1 or {rank} integers of {least} or more")
    return values


def form_of(
    op: str,
    x: Tensor | View,
    weight: Tensor | View,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int = 1,
    output_padding: Sizes = 0,
    transposed: bool = False,
    activation: str | None = None,
) -> Form:
    """`x` has been given a batch axis, if it lacked only that."""
    checks, rank = Checks(op), 3 if op == "conv3d" else 2
    if len(x.shape) != rank + 2:
        checks.fail(
            f"the input has shape {tuple(x.shape)}, but must have {rank + 1} or {rank + 2} axes"
        )
    if len(weight.shape) != rank + 2:
        checks.fail(f"weight has shape {tuple(weight.shape)}, but must have {rank + 2} axes")
    if groups < 1:
        checks.fail(f"groups is {groups}, but must be 1 or more")
    stride = _per_axis(checks, "stride", stride, rank, 1)
    dilation = _per_axis(checks, "dilation", dilation, rank, 1)
    if transposed and isinstance(padding, str):
        checks.fail(f"padding is {padding!r}, but a transposed convolution takes integers")
    if padding == "same":
        if max(stride) > 1:
            checks.fail(f'stride is {stride}, but padding="same" takes a stride of 1')
        totals = [d * (int(taps) - 1) for d, taps in zip(dilation, weight.shape[2:], strict=True)]
        before, after = tuple(t // 2 for t in totals), tuple(t - t // 2 for t in totals)
    elif isinstance(padding, str) and padding != "valid":
        checks.fail(f'padding is {padding!r}, but must be "same", "valid" or integers')
    else:
        amounts = 0 if isinstance(padding, str) else padding
        before = after = _per_axis(checks, "padding", amounts, rank, 0)
    if transposed:
        extra = _per_axis(checks, "output_padding", output_padding, rank, 0)
        if any(each >= max(steps) for each, *steps in zip(extra, stride, dilation, strict=True)):
            checks.fail(
                f"output_padding is {extra}, but must be less than either the stride, {stride}, "
                f"or the dilation, {dilation}"
            )
        after = tuple(amount - each for amount, each in zip(after, extra, strict=True))
    channels_last = is_channels_last(x.strides if isinstance(x, View) else x.stride())
    return Form(op, stride, before, after, dilation, groups, transposed, channels_last, activation)


def compose(schema: str, private: OpOverload, lower: Lowering) -> None:
    """Defines a public op as a call of `private`, for the dispatcher and for `explain`."""
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    name, _, overload = schema.partition("(")[0].partition(".")
    op: OpOverload = getattr(getattr(torch.ops.cutlass, name), overload or "default")
    first, rank = schema_of(op).arguments[0].name, 3 if name == "conv3d" else 2

    def lowered(arguments: dict[str, Any]) -> dict[str, Any]:
        x = arguments[first]
        if len(x.shape) == rank + 1:
            is_view = isinstance(x, View)
            x = replace(x, shape=(1, *x.shape), strides=(0, *x.strides)) if is_view else x[None]
        return lower(name, **{**arguments, first: x})

    def call(*args: Any, **kwargs: Any) -> Tensor:
        arguments = by_name(op, args, kwargs)
        common_device(op, arguments)
        result: Tensor = private(*lowered(arguments).values())
        if args[0].dim() == rank + 2:
            return result
        # A view would lose its hooks in an in-place op.
        return result.squeeze(0).clone() if result.requires_grad else result.squeeze(0)

    implement_composite(op, call, *(("scale", "bias") if name.startswith("quantized") else ()))
    if not overload:
        inner = OPERATORS[name_of(private)]
        OPERATORS[name] = Operator(
            schema_of(op),
            lambda **arguments: inner.check(**lowered(arguments)),
            lambda **arguments: inner.problem(**lowered(arguments)),
        )
