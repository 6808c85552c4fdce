"""Moves the rows that count to the front. Their number stays on the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat import assert_on_device
from ...planner.plan import ORDER
from ...planner.standalone import LauncherProblem
from ...planner.views import View
from ..dispatch.library import Result, declare, implement
from ..dispatch.shortcut import shortened
from ..grouped.rows import TAKE_ROWS
from .products import LossChecks
from .softmax import Settings

# TcOrderArgs says what these are.
ORDER_ROWS = declare(
    "_order_rows(Tensor target, Tensor? is_wanted, *, int? ignore_index, int classes, "
    "int first_class, int own_classes) -> (Tensor order, Tensor columns, "
    "Tensor limits, Tensor is_in_range)"
)

# With fewer rows, the kernels that take no limit are faster than any skipping.
FEW_ROWS = 256

_take_rows = shortened(TAKE_ROWS)


class Rows(NamedTuple):
    """A call's rows in the order in which they are multiplied, or a chunk of them."""

    # The call's row at each place. Those that count come first, and the others have `tokens`.
    order: Tensor
    tokens: int
    # int32, among this rank's classes, or else -1.
    target: Tensor
    # int32. A chunk has only the first: how many rows count from that place on.
    limit: Tensor

    @classmethod
    def of(cls, target: Tensor, is_wanted: Tensor | None, settings: Settings, share: int) -> "Rows":
        target, ignored, classes = target.long(), settings.ignore_index, settings.classes
        order, columns, limits, is_in_range = ORDER_ROWS(
            target,
            None if is_wanted is None else is_wanted.view(torch.uint8),
            ignore_index=ignored,
            classes=classes,
            first_class=settings.first_class,
            own_classes=share,
        )
        if not target.is_cpu:
            assert_on_device(is_in_range, "cutlass: a target is out of bounds")
        elif not is_in_range:
            strays = target[_is_used(target, ignored) & ~_is_below(target, classes)]
            raise IndexError(f"Target {int(strays[0])} is out of bounds.")
        return cls(order, target.shape[0], columns, limits)

    def chunk(self, start: int, length: int) -> "Rows":
        part = slice(start, start + length)
        return Rows(self.order[part], self.tokens, self.target[part], self.limit[start : start + 1])

    @property
    def counts(self) -> Tensor:
        return self.order < self.tokens

    @property
    def gemm_limit(self) -> Tensor | None:
        return self.limit if self.order.shape[0] > FEW_ROWS else None

    def taken(self, x: Tensor) -> Tensor:
        """From a vector or a matrix in the call's order, with zeros for rows that do not count."""
        rows: Tensor = _take_rows(x if x.dim() == 2 else x.unsqueeze(1), self.order)
        return rows if x.dim() == 2 else rows.squeeze(1)

    def put(self, results: Tensor, values: Tensor) -> None:
        """In the call's order. A last, spare row of `results` takes those that do not count."""
        results.index_copy_(0, self.order, values)


def _is_used(target: Tensor, ignore_index: int | None) -> Tensor:
    return torch.ones_like(target).bool() if ignore_index is None else target != ignore_index


def _is_below(index: Tensor, end: int) -> Tensor:
    return (index >= 0) & (index < end)


def _check(target: Tensor, is_wanted: Tensor | None, **_: int | None) -> list[Result]:
    checks, m = LossChecks("_order_rows"), target.numel()
    checks.vectors(m, torch.int64, target=target)
    checks.vectors(m, torch.uint8, is_wanted=is_wanted)
    long, short = Result((m,), torch.int64), Result((m,), torch.int32)
    return [long, short, short, Result((1,), torch.int32)]


def _reference(
    target: Tensor,
    is_wanted: Tensor | None,
    ignore_index: int | None,
    classes: int,
    first_class: int,
    own_classes: int,
) -> list[Tensor]:
    m, is_used, is_class = len(target), _is_used(target, ignore_index), _is_below(target, classes)
    counts = is_used & is_class & (True if is_wanted is None else is_wanted != 0)
    rows = counts.nonzero()[:, 0]
    order, columns = torch.full((m,), m), torch.full((m,), -1)
    own = target[rows] - first_class
    order[: len(rows)], columns[: len(rows)] = rows, own.where(_is_below(own, own_classes), -1)
    limits = (len(rows) - torch.arange(m)).clamp(min=0)
    return [order, columns, limits, (is_class | ~is_used).all()]


def _problem(
    target: View, is_wanted: View | None, ignore_index: int | None, **numbers: Any
) -> LauncherProblem:
    from ...planner.launcher.softmax import RowPass

    numbers |= {"ignore_index": ignore_index or 0, "has_ignore_index": ignore_index is not None}
    long, short = ("s64", target.shape), ("s32", target.shape)
    results = {"order": long, "columns": short, "limits": short, "is_in_range": ("s32", (1,))}
    return RowPass(ORDER, {"target": target, "is_wanted": is_wanted}, numbers, results)


implement(ORDER_ROWS, _check, _reference, _problem)
