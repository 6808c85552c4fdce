"""Where the backend departs from Inductor's decompositions, which run before any pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..compat import OpOverload, inductor
from .nodes import aten

Table = dict[OpOverload, Callable[..., Any]]


class Decompositions(Table):
    def __init__(self, batch_invariant: bool) -> None:
        super().__init__(inductor.select_decompositions())
        self._batch_invariant = batch_invariant
        if batch_invariant:
            # Inductor makes sums of some products with one row, which a batch's would not match.
            for op in (aten.mm.default, aten.addmm.default, aten.bmm.default):
                self.pop(op, None)
            self.update(_AS_MATRICES)
        for op in (aten.addmm.default, aten.baddbmm.default):
            self[op] = partial(_adding, self.get(op))

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        """Inductor pickles the table for its cache key, and cannot pickle the functions."""
        return Decompositions, (self._batch_invariant,)


def _adding(
    inductors: Callable[..., Any] | None, c: Tensor, a: Tensor, b: Tensor, **scalars: Any
) -> Any:
    """A scalar of 0 means that its term is not read. Inductor would multiply NaN by it."""
    unread = {name for name, x in scalars.items() if isinstance(x, int | float) and x == 0}
    if "alpha" in unread:
        shape = (*a.shape[:-1], b.shape[-1])
        if "beta" in unread:
            return a.new_zeros(shape)
        scaled = (c * scalars.get("beta", 1)).to(a.dtype)
        return scaled.expand(shape).clone(memory_format=torch.contiguous_format)
    return NotImplemented if unread or inductors is None else inductors(c, a, b, **scalars)


def _addbmm(c: Tensor, a: Tensor, b: Tensor, **scalars: Any) -> Tensor:
    return torch.addmm(c, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scalars)


def _addmv(c: Tensor, a: Tensor, x: Tensor, **scalars: Any) -> Tensor:
    return torch.addmm(c.unsqueeze(-1), a, x.unsqueeze(1), **scalars).squeeze(1)


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return torch.mm(x.unsqueeze(0), y.unsqueeze(1)).squeeze()


_AS_MATRICES: Table = {
    aten.addbmm.default: _addbmm,
    aten.addmv.default: _addmv,
    aten.mv.default: lambda a, x: torch.mm(a, x.unsqueeze(1)).squeeze(1),
    aten.dot.default: _dot,
    aten.vdot.default: lambda x, y: _dot(x.conj(), y),
}
