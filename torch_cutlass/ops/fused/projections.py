"""The products of a transformer block, with their biases, adapters, gates and residuals."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..dense.gemm import gemm
from ..dense.linear import linear
from ..dispatch.activations import ACTIVATIONS
from .mlp import GATED_MLP, MLP

Halves = Literal["gate_first", "up_first"]
_LEAST_MERGED_TOKENS = 1024


class Adapter(NamedTuple):
    """LoRA's term: `scale * dropout(x) @ a.T @ b.T`."""

    a: Tensor  # (rank, K)
    b: Tensor  # (N, rank)
    scale: float = 1.0
    dropout: float = 0.0  # The chance that an input is dropped. It is 0 outside training.


class Projection(NamedTuple):
    weight: Tensor  # (N, K), with any strides.
    bias: Tensor | None = None
    adapter: Adapter | None = None


def project(
    x: Tensor,
    projection: Projection,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + activation(projection(x))`."""
    weight, bias, adapter = projection
    if adapter is None and residual is not None and activation is None:
        out_dtype = torch.float32 if residual.dtype == torch.float32 else None
        return gemm(x, weight.t(), bias, residual, out_dtype=out_dtype)
    if adapter is None:
        out = linear(x, weight, bias, activation=activation)
    else:
        a, b, scale, dropout = adapter
        out = linear(x, weight, bias)
        kept = functional.dropout(x.to(a.dtype), dropout)
        out = (out + linear(linear(kept, a), b) * scale).to(out.dtype)
        out = ACTIVATIONS[activation].forward(out)
    return out if residual is None else residual + out


def project_merged(x: Tensor, projections: Sequence[Projection]) -> Tensor:
    """The projections of `x`, side by side along the last axis."""
    return torch.cat([project(x, each) for each in projections], -1)


def merging_pays(x: Tensor, projections: Sequence[Projection]) -> bool:
    """Whether `project_merged`, which copies the weights, is faster than `project` for each."""
    return bool(x.numel() >= _LEAST_MERGED_TOKENS * x.shape[-1])


def feed_forward(
    x: Tensor,
    first: Projection,
    up: Projection | None,
    down: Projection | None,
    activation: str,
    *,
    halves: Halves | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + down(activation(first(x)) * up(x))`. With `halves`, `first` holds `up` too."""
    is_plain = all(each is None or each.adapter is None for each in (first, up, down))
    if is_plain and down is not None and halves is None and residual is None:
        if up is None:
            return MLP(x, *first[:2], *down[:2], activation=activation)
        if first.bias is None and up.bias is None and down.bias is None:
            return GATED_MLP(x, first.weight, up.weight, down.weight, activation=activation)
    if halves is not None:
        pre, factor = project(x, first).chunk(2, -1)[:: 1 if halves == "gate_first" else -1]
        hidden = ACTIVATIONS[activation].forward(pre) * factor
    else:
        hidden = project(x, first, activation=activation)
        hidden = hidden if up is None else hidden * project(x, up)
    if down is not None:
        return project(hidden, down, residual=residual)
    return hidden if residual is None else residual + hidden
