"""How a lazy tensor follows from a head's call: as values, and as a formula for a loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....compat import ATEN_TO_COPY, ATEN_UNSAFE_VIEW
from ....ops.dense.linear import linear
from ....runtime.dtypes import REAL_DTYPES

aten = torch.ops.aten
Step = Callable[[Tensor], Tensor]

ALIASES = {aten.detach.default, aten.alias.default}
_RESHAPES = {aten.view.default, ATEN_UNSAFE_VIEW, aten.unsqueeze.default, aten.squeeze.dim}
_SLICES = {aten.slice.Tensor, aten.select.int}
_COPIES = {aten.clone.default, ATEN_TO_COPY}
_PRODUCTS, _QUOTIENTS = {aten.mul.Tensor, aten.mul.Scalar}, {aten.div.Tensor, aten.div.Scalar}


class Snapshot(NamedTuple):
    """Copies of a head's operands, which nothing else can change."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None

    def logits(self) -> Tensor:
        with torch.autocast(self.x.device.type, enabled=False):
            return linear(*self)


@dataclass(frozen=True)
class Recipe:
    """The tensor is `outer * tanh(inner * logits)`, or with no `outer` just `inner * logits`."""

    # A meta tensor with its shape, strides and dtype.
    blank: Tensor
    # From the head's logits to the tensor that owns its memory, and on to this view of that.
    to_base: tuple[Step, ...] = ()
    to_view: tuple[Step, ...] = ()
    # From the head's input to the rows whose logits it has.
    to_rows: tuple[Step, ...] = ()
    inner: float = 1.0
    outer: float | None = None

    def after(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Recipe | None":
        """That of `op(tensor, *args, **kwargs)`, if it has one."""

        def step(x: Tensor) -> Tensor:
            result: Tensor = op(x, *args, **kwargs)
            return result

        if op in ALIASES:
            return self
        if op in _RESHAPES or op in _SLICES:
            return self._viewed(step, args[0] if op in _SLICES and args else 0, op in _SLICES)
        if op in _COPIES:
            is_plain = all(kwargs.get(name) in _PLAIN[name] for name in _PLAIN)
            dtype = kwargs.get("dtype") or self.blank.dtype
            return self._computed(step, dtype) if is_plain and dtype in REAL_DTYPES else None
        if op is aten.tanh.default and self.outer is None:
            return replace(self._computed(step), outer=1.0)
        is_scaling = op in _PRODUCTS or op in _QUOTIENTS
        if not (is_scaling and type(args[0]) in (int, float) and 0 < args[0] < math.inf):
            return None
        factor, scaled = args[0] if op in _PRODUCTS else 1 / args[0], self._computed(step)
        if self.outer is None:
            return replace(scaled, inner=self.inner * factor)
        return replace(scaled, outer=self.outer * factor)

    def _viewed(self, step: Step, axis: int, is_slice: bool) -> "Recipe | None":
        """Only views that keep each row whole."""
        blank, before = step(self.blank), self.blank.shape
        is_same = blank.shape == before
        cuts_classes = is_slice and axis % len(before) == len(before) - 1 and not is_same
        if blank.shape[-1:] != before[-1:] or cuts_classes:
            return None

        def reshaped(x: Tensor) -> Tensor:
            return x.reshape(*blank.shape[:-1], x.shape[-1])

        to_rows = () if is_same else (step if is_slice else reshaped,)
        return replace(
            self, blank=blank, to_view=(*self.to_view, step), to_rows=self.to_rows + to_rows
        )

    def _computed(self, step: Step, dtype: torch.dtype | None = None) -> "Recipe":
        blank = torch.empty(self.blank.shape, dtype=dtype or self.blank.dtype, device="meta")
        return replace(self, blank=blank, to_base=(*self.to_base, *self.to_view, step), to_view=())


# The keywords with which a copy has only another dtype.
_PLAIN: dict[str, tuple[object, ...]] = {
    "device": (None,),
    "layout": (None, torch.strided),
    "pin_memory": (None, False),
    "memory_format": (None, torch.preserve_format, torch.contiguous_format),
}


def followed(steps: tuple[Step, ...], x: Tensor) -> Tensor:
    for step in steps:
        x = step(x)
    return x
