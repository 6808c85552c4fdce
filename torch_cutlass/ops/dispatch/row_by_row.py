"""The steps of the CPU references that must obey `batch_invariant`."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...runtime.options import is_batch_invariant
from .activations import ACTIVATIONS


def activated(activation: str | None, pre: Tensor) -> Tensor:
    return pre if activation is None else mapped(ACTIVATIONS[activation].forward, pre)


def mapped(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """On the CPU, PyTorch's vector loop and its tail round differently, so rows go one by one."""
    if not (
        is_batch_invariant() and isinstance(x, Tensor) and x.is_cpu and x.dim() > 1 and x.numel()
    ):
        return function(x)
    return torch.stack([function(row) for row in x.flatten(0, -2)]).view(x.shape)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """BLAS orders a sum by the sizes and addresses, so under the option each row is one call."""
    return _row_by_row(a, b) if is_batch_invariant() and a.numel() and b.numel() else a @ b


def _row_by_row(a: Tensor, b: Tensor) -> Tensor:
    if b.dim() <= 2:
        b = b.clone(memory_format=torch.contiguous_format)
        rows = [row.clone() @ b for row in a.reshape(-1, a.shape[-1])]
        return torch.stack(rows).view((*a.shape[:-1], *b.shape[1:]))
    if a.dim() == 1:
        return _row_by_row(a[None], b).squeeze(-2)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, -1, -1) for x in (a, b))
    return torch.stack([_row_by_row(*pair) for pair in zip(a, b, strict=True)])
