"""A linear layer on DTensors, whose ranks each quantize and multiply their own tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..weights.distributed import K, N, dtensor, split_axis


def local_weight(weight: Any, x: Any) -> Tensor:
    """Where the ranks split the tokens and not the weight, each has a term of its gradient."""
    pairs = zip(weight.placements, x.placements, strict=True)
    gradient = [
        dtensor().Partial() if w.is_replicate() and p.is_shard() and p.dim != x.dim() - 1 else w
        for w, p in pairs
    ]
    local: Tensor = weight.to_local(grad_placements=gradient)
    return local


def parallel_linear(
    x: Any, weight: Any, bias: Any, product: Callable[[Tensor, Tensor | None], Tensor]
) -> Tensor:
    """`product` takes a rank's input and bias. `weight` has N and K as its first axes."""
    dt, mesh, axis = dtensor(), weight.device_mesh, split_axis(weight)
    if not hasattr(x, "placements") or (
        mesh.ndim > 1 and set(weight.placements) != {dt.Replicate()}
    ):
        raise RuntimeError(
            "a quantized layer with a distributed weight needs a DTensor as its input, and a mesh "
            "of one axis to split the weight over"
        )
    features = dt.Shard(x.dim() - 1)
    # The placements of the input, of its gradient, and of the result.
    if axis == N:
        taken, gradient, given = [dt.Replicate()], [dt.Partial()], [features]
    elif axis == K:
        taken, gradient, given = [features], [features], [dt.Partial()]
    else:
        taken = [dt.Replicate() if p == features or p.is_partial() else p for p in x.placements]
        gradient = given = taken
    rows = x.redistribute(mesh, taken).to_local(grad_placements=gradient)
    local_bias = None
    if axis == N and bias is not None and bias.shape == (weight.shape[N],):
        local_bias, bias = bias.redistribute(mesh, [dt.Shard(0)]).to_local(), None
    local = product(rows, local_bias)
    whole = torch.empty(*x.shape[:-1], weight.shape[N], device="meta")
    out: Tensor = dt.DTensor.from_local(
        local, mesh, given, shape=whole.shape, stride=whole.stride()
    )
    return out if bias is None else out + bias.to(out.dtype)
