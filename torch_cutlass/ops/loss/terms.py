"""What each row needs round the GEMM that stores its terms. Each op is one launch."""

from typing import Any

import torch
from torch import Tensor

from ...planner.plan import LOSSES, SHIFTS, STARTS
from ...planner.standalone import LauncherProblem
from ...planner.views import View
from ..dispatch.library import Result, declare, implement
from ..grouped.rows import COMBINE_ROWS_GRAD, TAKE_ROWS
from .products import LossChecks
from .row_passes import SCALE_ROWS
from .softmax import LN_2, Pull, Rivals, Settings, Softmax

# A row with a higher exponent is computed again. bf16 and FP32 end at 127, and sums need room.
HIGHEST_EXPONENT = 60

# TcStartsArgs, TcShiftsArgs and TcLossesArgs say what these are.
START_TERMS = declare(
    "_start_terms(Tensor x, Tensor weight, Tensor? bias, Tensor order, Tensor target, "
    "Tensor scale, Tensor? gain, Tensor(a!)? terms) -> (Tensor rows, Tensor own, Tensor shift)"
)
RAISE_SHIFTS = declare(
    "_raise_shifts(Tensor best, Tensor shift, Tensor scale, Tensor limit) "
    "-> (Tensor raised, Tensor offset, Tensor raised_limit)"
)
# `terms` has a spare last column, and the three results a spare last element.
ROW_LOSSES = declare(
    "_row_losses_(Tensor order, Tensor target, Tensor own, Tensor offset, Tensor mass, "
    "Tensor raised_mass, Tensor? moment, Tensor? raised_moment, Tensor? weight, Tensor? of_loss, "
    "Tensor(a!) loss, Tensor(b!)? entropy, Tensor(c!)? factor, Tensor(d!)? terms, "
    "Tensor(e!)? rows, *, float scale, float z_loss, bool is_capped) -> ()"
)


def started(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    order: Tensor,
    target: Tensor,
    scale: Tensor,
    gain: Tensor | None,
    terms: Tensor | None,
    settings: Settings | None = None,
) -> list[Tensor]:
    """`_start_terms` from other ops, between which ranks can add up their scores."""
    rows, counts = TAKE_ROWS(x, order), (order >= 0) & (order < len(x))
    own = COMBINE_ROWS_GRAD(weight, rows, target, scale.expand(len(rows)))[1]
    if bias is not None:
        own += TAKE_ROWS(bias[:, None], target)[:, 0]
    if settings:
        settings.summed(own)
    if gain is not None:
        own.mul_(gain).tanh_()
    if terms is not None:
        SCALE_ROWS(terms, counts.float())
    return [rows, own, (own * scale).where(counts, torch.inf)]


def complete_terms(terms: Tensor, target: Tensor, pull: Pull, capped: Tensor | None) -> Tensor:
    """Writes the targets' entries, and returns the factor that makes each row its gradient.

    `capped` has the targets' scores, if there is a cap.
    """
    exact = pull.of_target / pull.of_term
    if capped is not None:
        exact *= 1 - capped.square()
    rounded = exact.nan_to_num_(0).to(terms.dtype)
    terms.scatter_(1, target.long().remainder_(terms.shape[1])[:, None], rounded[:, None])
    # The target's entry is the largest, so the factor makes up for its rounding.
    return exact.div_(rounded).nan_to_num_(1).mul_(pull.of_term)


def _check_rows(checks: LossChecks, order: Tensor, target: Tensor, **rows: Tensor | None) -> int:
    m = order.numel()
    checks.vectors(m, torch.int64, order=order)
    checks.vectors(m, torch.int32, target=target)
    for name, x in rows.items():
        if x is not None:
            checks.matrix(name, x)
            checks.exact_shape(name, x, (m, x.shape[1]), "a row for each target")
            checks.dtype(name, x.dtype, [torch.bfloat16])
    return m


def _check_start(
    x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor, gain: Tensor | None, **rows: Any
) -> list[Result]:
    checks = LossChecks("_start_terms")
    m = _check_rows(checks, **rows)
    for name, matrix in (("x", x), ("weight", weight)):
        checks.matrix(name, matrix)
        checks.dtype(name, matrix.dtype, [torch.bfloat16])
    checks.exact_shape("weight", weight, (weight.shape[0], x.shape[1]), "the columns of x")
    checks.vectors(weight.shape[0], x.dtype, bias=bias)
    checks.vectors(1, torch.float32, scale=scale, gain=gain)
    return [Result((m, x.shape[1]), x.dtype), *[Result((m,), torch.float32)] * 2]


def _check_shifts(best: Tensor, shift: Tensor, scale: Tensor, limit: Tensor) -> list[Result]:
    checks, m = LossChecks("_raise_shifts"), best.numel()
    checks.vectors(m, torch.float32, best=best, shift=shift)
    checks.vectors(1, torch.float32, scale=scale)
    checks.vectors(1, torch.int32, limit=limit)
    return [*[Result((m,), torch.float32)] * 2, Result((1,), torch.int32)]


def _raised(best: Tensor, shift: Tensor, scale: Tensor, limit: Tensor) -> list[Tensor]:
    peak = best * scale
    overflows = (torch.arange(len(best)) < limit) & (peak - shift > HIGHEST_EXPONENT)
    raised = peak.where(overflows, shift)
    return [raised, (raised - shift) * LN_2, limit * overflows.any()]


def _check_losses(**given: Any) -> list[Result]:
    def picked(names: str) -> dict[str, Any]:
        return {name: given[name] for name in names.split()}

    checks, length = LossChecks("_row_losses_"), given["loss"].numel()
    m = _check_rows(checks, **picked("order target terms rows"))
    checks.vectors(m, torch.float32, **picked("own offset mass raised_mass moment raised_moment"))
    checks.vectors(length - 1, torch.float32, **picked("weight of_loss"))
    checks.vectors(length, torch.float32, **picked("loss entropy factor"))
    for names in ("moment raised_moment entropy", "of_loss factor terms"):
        if len({x is None for x in picked(names).values()}) > 1:
            checks.fail(f"{names.replace(' ', ', ')} must all be given, or none")
    if given["rows"] is not None and given["factor"] is None:
        checks.fail("rows is given, but goes only with a factor")
    return []


def _losses(order: Tensor, scale: float, z_loss: float, **given: Any) -> list[Tensor]:
    counts = (order >= 0) & (order < len(given["loss"]) - 1)
    tokens, own, offset = order[counts], given["own"][counts], given["offset"][counts]
    weight = None if given["weight"] is None else given["weight"][tokens]
    names = ("mass",) if given["moment"] is None else ("mass", "moment")
    sums = [given[f"raised_{x}"][counts].where(offset > 0, given[x][counts]) for x in names]
    settings = Settings(logit_scale=scale, z_loss=z_loss)
    # Only `is_top` would read the best rival.
    softmax = Softmax(Rivals(own, own, offset, *sums), settings, "moment" in names)
    given["loss"][tokens] = softmax.loss(weight, 0)
    if "moment" in names:
        given["entropy"][tokens] = softmax.entropy
    if given["of_loss"] is None:
        return []
    pull, terms = softmax.pull(given["of_loss"][tokens], None, weight, 0), given["terms"][counts]
    capped = own if given["is_capped"] else None
    factor = complete_terms(terms, given["target"][counts], pull, capped)
    given["factor"][tokens], given["terms"][counts] = factor, terms
    if given["rows"] is not None:
        SCALE_ROWS(given["rows"], torch.ones_like(given["own"]).masked_scatter_(counts, factor))
    return []


def _width(x: View | None) -> int:
    return x.shape[1] if x else 0


def _start_problem(order: View, x: View, weight: View, **views: View | None) -> LauncherProblem:
    from ...planner.launcher.softmax import RowPass

    (tokens, k), wide = x.shape, ("f32", order.shape)
    numbers = {"n": _width(views["terms"]), "k": k, "tokens": tokens, "classes": weight.shape[0]}
    results = {"rows": ("bf16", (*order.shape, k)), "own": wide, "shift": wide}
    return RowPass(STARTS, {"order": order, "x": x, "weight": weight, **views}, numbers, results)


def _shifts_problem(**views: View) -> LauncherProblem:
    from ...planner.launcher.softmax import RowPass

    wide = "f32", views["best"].shape
    results = {"raised": wide, "offset": wide, "raised_limit": ("s32", (1,))}
    return RowPass(SHIFTS, views, {"highest": HIGHEST_EXPONENT}, results)


def _losses_problem(
    order: View, scale: float, z_loss: float, is_capped: bool, **views: Any
) -> LauncherProblem:
    from ...planner.launcher.softmax import RowPass

    sizes = {"n": _width(views["terms"]), "k": _width(views["rows"])}
    numbers = {"scale": scale, "z_loss": z_loss, "is_capped": is_capped, **sizes}
    numbers["tokens"] = views["loss"].shape[0] - 1
    return RowPass(LOSSES, {"order": order, **views}, numbers, {})


implement(START_TERMS, _check_start, started, _start_problem)
implement(RAISE_SHIFTS, _check_shifts, _raised, _shifts_problem)
implement(ROW_LOSSES, _check_losses, _losses, _losses_problem)
