"""`conv2d`, `conv3d` and `conv_transpose2d`."""

from typing import Any

import torch
from torch import Tensor

from ...planner.conv.form import written
from .arguments import Sizes, compose, form_of, overload_for, schema_sizes
from .passes import CONV


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
) -> Tensor:
    """Returns `activation(F.conv2d(...))`, in the memory format of `input`.

    Args:
        input, weight: Of one floating-point dtype. Channels-last tensors are read in place.
        padding: Integers, "same" or "valid".
        activation: "relu", "relu2", "gelu", "gelu_tanh", "quick_gelu" or "silu".
    """
    op = overload_for(torch.ops.cutlass.conv2d, padding)
    geometry = schema_sizes(stride, padding, dilation, groups)
    return op(input, weight, bias, *geometry, activation=activation)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
) -> Tensor:
    """Returns `activation(F.conv3d(...))`. The arguments are as for `conv2d`."""
    op = overload_for(torch.ops.cutlass.conv3d, padding)
    geometry = schema_sizes(stride, padding, dilation, groups)
    return op(input, weight, bias, *geometry, activation=activation)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    activation: str | None = None,
) -> Tensor:
    """Returns `activation(F.conv_transpose2d(...))`, in the memory format of `input`."""
    op = torch.ops.cutlass.conv_transpose2d.default
    geometry = schema_sizes(stride, padding, output_padding, groups, dilation)
    result: Tensor = op(input, weight, bias, *geometry, activation=activation)
    return result


def _lower(op: str, input: Any, weight: Any, bias: Any, **others: Any) -> dict[str, Any]:
    form = form_of(op, input, weight, transposed=op == "conv_transpose2d", **others)
    return {"input": input, "weight": weight, "bias": bias, "form": written(form)}


def _define(name: str, geometry: str) -> None:
    tensors = "Tensor input, Tensor weight, Tensor? bias=None"
    compose(f"{name}({tensors}, {geometry}, *, str? activation=None) -> Tensor", CONV, _lower)


for _rank in (2, 3):
    for _suffix, _padding in (
        ("", f"int[{_rank}] padding=0"),
        (".padding", 'str padding="valid"'),
    ):
        _define(
            f"conv{_rank}d{_suffix}",
            f"int[{_rank}] stride=1, {_padding}, int[{_rank}] dilation=1, int groups=1",
        )
_define(
    "conv_transpose2d",
    "int[2] stride=1, int[2] padding=0, int[2] output_padding=0, int groups=1, int[2] dilation=1",
)
