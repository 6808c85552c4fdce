"""Passes over the rows of stored logits. TcSoftmaxArgs and TcScaleArgs have the formulas."""

from typing import Any

import torch
from torch import Tensor

from ...catalog.epilogues.definitions.softmax import LEAST_EXPONENT, NO_SCORE
from ...planner.plan import SCALE, SOFTMAX
from ...planner.standalone import LauncherProblem
from ...planner.views import View
from ..dispatch.arithmetic import wide_dtype, widened
from ..dispatch.library import Result, declare, implement
from ..dispatch.row_by_row import mapped
from .products import LossChecks, unspecified_below, wanted_rows

_SHARED = "Tensor target, Tensor scale, Tensor? gain, Tensor? class_weight, Tensor? limit"
_STATISTICS = ("best", "mass", "moment", "total", "own")
SOFTMAX_STATISTICS = declare(
    f"_softmax_statistics(Tensor logits, {_SHARED}) "
    f"-> ({', '.join(f'Tensor {name}' for name in _STATISTICS)})"
)
SOFTMAX_GRADIENT = declare(
    f"_softmax_gradient_(Tensor(a!) logits, {_SHARED}, Tensor best, Tensor of_term, "
    "Tensor of_target, Tensor? of_exponent, Tensor? of_class) -> ()"
)
SCALE_ROWS = declare("_scale_rows_(Tensor(a!) x, Tensor factor) -> ()")


def _check_softmax(
    logits: Tensor,
    target: Tensor,
    scale: Tensor,
    gain: Tensor | None,
    class_weight: Tensor | None,
    limit: Tensor | None,
    **of_rows: Tensor | None,
) -> list[Result]:
    checks = LossChecks("_softmax_gradient_" if of_rows else "_softmax_statistics")
    checks.matrix("logits", logits)
    (m, n), wide = logits.shape, wide_dtype(logits.dtype)
    checks.vectors(m, torch.int32, target=target)
    checks.vectors(1, wide, scale=scale, gain=gain)
    checks.vectors(n, wide, class_weight=class_weight)
    checks.vectors(1, torch.int32, limit=limit)
    checks.vectors(m, wide, **of_rows)
    return [] if of_rows else [Result((m,), wide)] * len(_STATISTICS)


def _scores(logits: Tensor, target: Tensor, gain: Tensor | None) -> tuple[Tensor, Tensor]:
    """And where the targets are."""
    scores = widened(logits) if gain is None else mapped(torch.tanh, widened(logits) * gain)
    return scores, torch.arange(logits.shape[1]) == target[: len(logits), None]


def _statistics(
    logits: Tensor,
    target: Tensor,
    scale: Tensor,
    gain: Tensor | None,
    class_weight: Tensor | None,
    limit: Tensor | None,
) -> list[Tensor]:
    scores, is_target = _scores(logits[: wanted_rows(len(logits), limit)], target, gain)
    rivals = scores.masked_fill(is_target, -torch.inf)
    best = rivals.amax(1).clamp(min=NO_SCORE)
    exponents = ((rivals - best[:, None]) * scale).clamp(min=LEAST_EXPONENT)
    terms = mapped(torch.exp2, exponents)
    weighted = scores if class_weight is None else scores * class_weight
    sums = (x.sum(1) for x in (terms, terms * exponents, weighted, scores.where(is_target, 0)))
    return [unspecified_below(x, len(logits)) for x in (best, *sums)]


def _gradient(
    logits: Tensor,
    target: Tensor,
    scale: Tensor,
    gain: Tensor | None,
    class_weight: Tensor | None,
    limit: Tensor | None,
    **of_rows: Tensor | None,
) -> list[Tensor]:
    rows = wanted_rows(len(logits), limit)
    scores, is_target = _scores(logits[:rows], target, gain)
    row: dict[str, Any] = {name: 0 if x is None else x[:rows, None] for name, x in of_rows.items()}
    exponents = ((scores - row["best"]) * scale).clamp(min=LEAST_EXPONENT)
    spread = mapped(torch.exp2, exponents) * (row["of_term"] + row["of_exponent"] * exponents)
    spread -= row["of_class"] * (1 if class_weight is None else class_weight)
    gradients = torch.where(is_target, row["of_target"], spread)
    logits[:rows] = gradients if gain is None else gradients * (1 - scores * scores)
    return []


def _check_scale(x: Tensor, factor: Tensor) -> list[Result]:
    checks = LossChecks("_scale_rows_")
    checks.matrix("x", x)
    checks.vectors(x.shape[0], wide_dtype(x.dtype), factor=factor)
    return []


def _scaled(x: Tensor, factor: Tensor) -> list[Tensor]:
    x.copy_(torch.where(factor[:, None] == 0, 0, x * factor[:, None]))
    return []


def _pass(
    entry: str, role: str, matrix: View, *results: str, **vectors: View | None
) -> LauncherProblem:
    from ...planner.launcher.softmax import RowPass

    forms = dict.fromkeys(results, (matrix.dtype.accumulator, matrix.shape[:1]))
    return RowPass(entry, {role: matrix, **vectors}, {"n": matrix.shape[1]}, forms)


implement(
    SOFTMAX_STATISTICS,
    _check_softmax,
    _statistics,
    lambda logits, **vectors: _pass(SOFTMAX, "logits", logits, *_STATISTICS, **vectors),
)
implement(
    SOFTMAX_GRADIENT,
    _check_softmax,
    _gradient,
    lambda logits, **vectors: _pass(SOFTMAX, "logits", logits, **vectors),
)
implement(SCALE_ROWS, _check_scale, _scaled, lambda x, factor: _pass(SCALE, "x", x, factor=factor))
