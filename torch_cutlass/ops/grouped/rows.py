"""Ops that move whole rows by index, in a fixed order. A row that `x` lacks counts as zeros."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compat import DispatchKeySet
from ...planner.standalone import LauncherProblem
from ...planner.views import View
from ...runtime.dtypes import INDEX_DTYPES, REAL_DTYPES
from ..dispatch.arithmetic import wide_dtype
from ..dispatch.autograd import (
    differentiate,
    differentiate_as,
)
from ..dispatch.checks import Checks, shape_of
from ..dispatch.derivatives import Derivatives, record_by
from ..dispatch.describe import describe_by_sample
from ..dispatch.library import Result, TensorOp, common_device, declare, implement, kernel
from ..dispatch.storage import check_storage

# Row i is x[index[i]] * weights[i]
TAKE_ROWS: TensorOp = declare("_take_rows(Tensor x, Tensor index, Tensor? weights=None) -> Tensor")
# Row t is the sum over j of x[positions[t, j]] * weights[t, j]
COMBINE_ROWS: TensorOp = declare(
    "_combine_rows(Tensor x, Tensor positions, Tensor? weights=None) -> Tensor"
)
# grad[index[i]] * weights[i], and the dot product of grad[index[i]] and x[i]
COMBINE_ROWS_GRAD = declare(
    "_combine_rows_grad(Tensor grad, Tensor x, Tensor index, Tensor weights) -> (Tensor, Tensor)"
)
# Row r is the sum of each x[i] with index[i] == r
SUM_ROWS: TensorOp = declare("_sum_rows(Tensor x, Tensor index, SymInt rows) -> Tensor")
# Row r is the sum of x[positions[bounds[r] : bounds[r + 1]]]
_SUM_SEGMENTS: TensorOp = declare(
    "_sum_segments(Tensor x, Tensor positions, Tensor bounds) -> Tensor"
)


Take = Callable[[Tensor, Tensor], Tensor]


class _RowChecks(Checks):
    def tensor(self, name: str, x: Tensor, rank: int, dtypes: tuple[torch.dtype, ...]) -> None:
        if x.dim() != rank:
            self.fail(f"{name} has shape {shape_of(x)}, but must be {rank}-D")
        self.dtype(name, x.dtype, dtypes)

    def weights(self, weights: Tensor | None, indices: Tensor, x: Tensor) -> None:
        if weights is not None:
            self.exact_shape("weights", weights, indices.shape, "one for each index")
            self.tensor("weights", weights, indices.dim(), (torch.float32, x.dtype))


def _check_take(x: Tensor, index: Tensor, weights: Tensor | None) -> list[Result]:
    checks = _RowChecks("_take_rows")
    checks.tensor("x", x, 2, (x.dtype,) if weights is None else REAL_DTYPES)
    checks.tensor("index", index, 1, INDEX_DTYPES)
    checks.weights(weights, index, x)
    return [Result((index.shape[0], x.shape[1]), x.dtype)]


def _check_combine(x: Tensor, positions: Tensor, weights: Tensor | None) -> list[Result]:
    checks = _RowChecks("_combine_rows")
    checks.tensor("x", x, 2, REAL_DTYPES)
    checks.tensor("positions", positions, 2, INDEX_DTYPES)
    checks.weights(weights, positions, x)
    return [Result((positions.shape[0], x.shape[1]), x.dtype)]


def _check_combine_grad(grad: Tensor, x: Tensor, index: Tensor, weights: Tensor) -> list[Result]:
    checks = _RowChecks("_combine_rows_grad")
    checks.tensor("grad", grad, 2, REAL_DTYPES)
    checks.tensor("x", x, 2, (grad.dtype,))
    checks.tensor("index", index, 1, INDEX_DTYPES)
    checks.exact_shape("x", x, (index.shape[0], grad.shape[1]), "a row of grad's for each index")
    checks.weights(weights, index, x)
    return [Result(shape_of(x), x.dtype), Result(shape_of(index), wide_dtype(x.dtype))]


def _check_sum(x: Tensor, index: Tensor, rows: int) -> Result:
    checks = _RowChecks("_sum_rows")
    checks.tensor("x", x, 2, REAL_DTYPES)
    checks.tensor("index", index, 1, INDEX_DTYPES)
    checks.exact_shape("index", index, x.shape[:1], "one for each row of x")
    if rows < 0:
        checks.fail(f"rows is {rows}, but must be at least 0")
    return Result((rows, x.shape[1]), x.dtype)


def _check_segments(x: Tensor, positions: Tensor, bounds: Tensor) -> list[Result]:
    checks = _RowChecks("_sum_segments")
    checks.tensor("x", x, 2, REAL_DTYPES)
    checks.tensor("positions", positions, 1, INDEX_DTYPES)
    checks.tensor("bounds", bounds, 1, INDEX_DTYPES)
    if bounds.shape[0] == 0:
        checks.fail("bounds is empty, but must have one more element than the result has rows")
    return [Result((bounds.shape[0] - 1, x.shape[1]), x.dtype)]


def _has_row(x: Tensor, index: Tensor) -> Tensor:
    return (index >= 0) & (index < x.shape[0])


def plain_take(x: Tensor, index: Tensor) -> Tensor:
    padded = torch.cat([x, x.new_zeros(1, x.shape[1])])
    return padded[torch.where(_has_row(x, index), index, x.shape[0])]


# With `plain_take` these three are the references. With our own op, autograd can follow them.
def _weighted(take: Take, x: Tensor, index: Tensor, weights: Tensor | None = None) -> Tensor:
    if weights is None:
        return take(x, index)
    return (
        take(x, index).to(wide_dtype(x.dtype))
        * torch.where(_has_row(x, index), weights, 0)[:, None]
    )


def _combined(take: Take, x: Tensor, positions: Tensor, weights: Tensor | None = None) -> Tensor:
    total = x.new_zeros((positions.shape[0], x.shape[1]), dtype=wide_dtype(x.dtype))
    for j in range(positions.shape[1]):
        weight = None if weights is None else weights[:, j]
        total = total + _weighted(take, x, positions[:, j], weight)
    return total.to(x.dtype)


def _gradients(
    take: Take, grad: Tensor, x: Tensor, index: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    partners = torch.where(_has_row(grad, index)[:, None], x, 0)
    dots = (take(grad, index).to(wide_dtype(x.dtype)) * partners).sum(1)
    return _weighted(take, grad, index, weights).to(x.dtype), dots


def _summed_segments(x: Tensor, positions: Tensor, bounds: Tensor) -> list[Tensor]:
    segments = torch.searchsorted(bounds.contiguous(), torch.arange(len(positions)), right=True)
    # The first and the last row take the positions that are outside all segments.
    sums = x.new_zeros((len(bounds) + 1, x.shape[1]), dtype=wide_dtype(x.dtype))
    return [sums.index_add_(0, segments, plain_take(x, positions).to(sums.dtype))[1:-1]]


@kernel(SUM_ROWS, "Meta")
def _fake_sum(x: Tensor, index: Tensor, rows: int) -> Tensor:
    return _check_sum(x, index, rows).allocate(common_device(SUM_ROWS, {"x": x, "index": index}))


@kernel(SUM_ROWS, "CompositeExplicitAutograd")
def _sum_in_order(x: Tensor, index: Tensor, rows: int) -> Tensor:
    _check_sum(x, index, rows)
    device = common_device(SUM_ROWS, {"x": x, "index": index})
    check_storage("_sum_rows", index=index)
    keys, positions = torch.sort(index, stable=True)
    bounds = torch.searchsorted(keys, torch.arange(rows + 1, dtype=index.dtype, device=device))
    return _SUM_SEGMENTS(x, positions, bounds)


# Taking rows and summing them are each other's gradient.
def _take_gradient(grad: Tensor, _needs: object, x: Tensor, index: Tensor, **_: Any) -> Derivatives:
    return {"x": SUM_ROWS(grad, index, x.shape[0])}


def _sum_gradient(grad: Tensor, _needs: object, index: Tensor, **_: Any) -> Derivatives:
    return {"x": TAKE_ROWS(grad, index)}


_record_take = record_by(TAKE_ROWS, _take_gradient, x=["index"])


def _differentiable_take(
    keyset: DispatchKeySet, x: Tensor, index: Tensor, weights: Tensor | None = None
) -> Any:
    if weights is None:
        return _record_take(keyset, x, index)
    _check_take(x, index, weights)
    return _weighted(TAKE_ROWS, x, index, weights).to(x.dtype)


def _taking(
    x: View, index: View, weights: View | None, partners: View | None = None
) -> LauncherProblem:
    from ...planner.launcher.rows import Taking

    return Taking(x, index, weights, partners)


def _combining(
    x: View, positions: View, weights: View | None = None, bounds: View | None = None
) -> LauncherProblem:
    from ...planner.launcher.rows import Combining

    return Combining(x, positions, weights, bounds)


implement(TAKE_ROWS, _check_take, lambda **x: [_weighted(plain_take, **x)], _taking)
implement(COMBINE_ROWS, _check_combine, lambda **x: [_combined(plain_take, **x)], _combining)
implement(
    COMBINE_ROWS_GRAD,
    _check_combine_grad,
    partial(_gradients, plain_take),
    lambda grad, x, index, weights: _taking(grad, index, weights, partners=x),
)
implement(_SUM_SEGMENTS, _check_segments, _summed_segments, _combining)
for _op in (TAKE_ROWS, SUM_ROWS, COMBINE_ROWS, COMBINE_ROWS_GRAD):
    describe_by_sample(_op)
differentiate(TAKE_ROWS, _differentiable_take)
differentiate(SUM_ROWS, record_by(SUM_ROWS, _sum_gradient, x=["index"]))
differentiate_as(COMBINE_ROWS, partial(_combined, TAKE_ROWS), _check_combine)
differentiate_as(COMBINE_ROWS_GRAD, partial(_gradients, TAKE_ROWS), _check_combine_grad)
