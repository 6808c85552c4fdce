"""The ops that make two operands of up to three LoRA adapters, and take their gradients apart.

The column has the adapters' `a` one below another. The diagonal has their `b` side by side, each
from its row `start` on, among zeros.

Without autocast, PEFT multiplies by FP32 adapters in FP32. Rounding them would be the same error
for every token, which no sum over tokens averages out. So each is split into a high and a low term
of bf16, which makes an adapter of three `terms` times the rank:

    b @ a = [b_high, b_low, b_high] @ [a_high; a_high; a_low]

A fourth term holds what those two leave over, so that all of FP32's bits count. `_split_thin` then
gives the thin products the same terms, where rounding them would spoil the adapters' gradients.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...catalog import abi
from ...planner.plan import Buffer
from ...planner.standalone import LauncherProblem, Standalone
from ...runtime.dtypes import REAL_DTYPES
from ..dispatch.arithmetic import widened
from ..dispatch.autograd import differentiate_as
from ..dispatch.checks import Checks, shape_of
from ..dispatch.describe import describe_by_sample
from ..dispatch.library import Result, declare, implement

MAX_ADAPTERS: int = abi.MAX_ADAPTERS
RANK_STEP: int = abi.RANK_STEP
SPLIT_TERMS: int = abi.SPLIT_TERMS
EXACT_TERMS: int = abi.EXACT_TERMS


def _for_each(text: str) -> str:
    return ", ".join(text.format(i) for i in range(MAX_ADAPTERS))


STACK_ADAPTERS = declare(
    "_stack_adapters(ScalarType dtype, int terms, int n, "
    f"{_for_each('Tensor? a{0}=None, Tensor? b{0}=None, int start{0}=0')})"
    " -> (Tensor column, Tensor diagonal)"
)
# Results are empty for an adapter of rank 0, and for an operand that is left out.
UNSTACK_GRADIENTS = declare(
    "_unstack_gradients(Tensor? column, Tensor? diagonal, int terms, "
    f"{_for_each('int start{0}=0, int features{0}=0, int rank{0}=0')})"
    f" -> ({_for_each('Tensor a{0}, Tensor b{0}')})"
)
# `sums` is a product with the column's transpose, or with the diagonal if it `is_back`.
SPLIT_THIN = declare(
    f"_split_thin(Tensor sums, bool is_back, {_for_each('int rank{0}=0')}) -> Tensor"
)


def _grouped(arguments: dict[str, Any], *names: str) -> list[tuple[Any, ...]]:
    return [tuple(arguments[f"{name}{i}"] for name in names) for i in range(MAX_ADAPTERS)]


def _given(arguments: dict[str, Any]) -> list[tuple[Any, ...]]:
    adapters = _grouped(arguments, "a", "b", "start")
    return [(a, b, start) for a, b, start in adapters if a is not None or b is not None]


def _check_place(checks: Checks, start: int, features: int, rank: int, n: int | None) -> None:
    if rank < 0 or rank % RANK_STEP != 0:
        checks.fail(f"an adapter has rank {rank}, but needs a multiple of {RANK_STEP}")
    if start < 0 or features < 0 or (n is not None and start + features > n):
        checks.fail(f"rows {start} to {start + features} are not all in the diagonal")


def _check_terms(checks: Checks, terms: int) -> None:
    if terms not in (1, SPLIT_TERMS, EXACT_TERMS):
        checks.fail(f"terms is {terms}, but must be 1, {SPLIT_TERMS} or {EXACT_TERMS}")


def _split(x: Tensor, dtype: torch.dtype, terms: int, low: int) -> list[Tensor]:
    """`low` is the place of the low term."""
    high = x.to(dtype)
    rest = (x - high).detach()  # Its derivative is zero.
    by_place = {low: rest.to(dtype), abi.LOWEST: (rest - rest.to(dtype)).to(dtype)}
    return [by_place.get(place, high) for place in range(terms)]


def _total(x: Tensor, axis: int, first: int, rank: int, terms: int, low: int) -> Tensor:
    """Of one adapter's terms, which start at `first`. The high one counts once."""
    places = (place for place in (0, low, abi.LOWEST) if place < terms)
    high, *others = (widened(x.narrow(axis, first + place * rank, rank)) for place in places)
    return sum(others, high.clone(memory_format=torch.contiguous_format)).to(x.dtype)


def _check(dtype: torch.dtype, terms: int, n: int, **arguments: Any) -> list[Result]:
    checks, adapters = Checks("_stack_adapters"), _given(arguments)
    _check_terms(checks, terms)
    checks.dtype("dtype", dtype, (torch.bfloat16,) if terms > 1 else REAL_DTYPES)
    dtypes = [x for x in REAL_DTYPES if (x is torch.float64) == (dtype is torch.float64)]
    if not adapters or any(x is None or x.dim() != 2 for each in adapters for x in each[:2]):
        checks.fail("it needs at least one adapter, and two matrices for each")
    k = adapters[0][0].shape[1]
    for a, b, start in adapters:
        checks.dtype("a", a.dtype, dtypes)
        checks.dtype("b", b.dtype, dtypes)
        checks.exact_shape("a", a, (b.shape[1], k), "the columns of its b, and of the first a")
        _check_place(checks, start, b.shape[0], b.shape[1], n)
    ranks = sum(a.shape[0] for a, _, _ in adapters) * terms
    return [Result((ranks, k), dtype), Result((n, ranks), dtype)]


def _stacked(dtype: torch.dtype, terms: int, n: int, **arguments: Any) -> tuple[Tensor, Tensor]:
    column, diagonal = [], []
    for a, b, start in _given(arguments):
        padded = functional.pad(b, (0, 0, start, n - start - b.shape[0]))
        column += _split(a, dtype, terms, abi.LOW_OF_A)
        diagonal += _split(padded, dtype, terms, abi.LOW_OF_B)
    return torch.cat(column), torch.cat(diagonal, 1)


def _stacking(dtype: Any, terms: int, n: int, **arguments: Any) -> Standalone:
    from ...planner.launcher.adapters import PlacedAdapter, Stacking

    adapters = tuple(PlacedAdapter(start, a, b) for a, b, start in _given(arguments))
    ranks, k = terms * sum(each.a.shape[0] for each in adapters), adapters[0].a.shape[1]
    column = Buffer.packed("result_column", dtype, (ranks, k)).view
    diagonal = Buffer.packed("result_diagonal", dtype, (n, ranks)).view
    return Stacking(column, diagonal, adapters, terms, is_backward=False)


def _gradient_shapes(column: Any, diagonal: Any, places: dict[str, Any]) -> list[tuple[int, int]]:
    shapes = []
    for features, rank in _grouped(places, "features", "rank"):
        shapes.append((rank, 0 if column is None else column.shape[1]))
        shapes.append((0 if diagonal is None else features, rank))
    return shapes


def _check_gradients(column: Any, diagonal: Any, terms: int, **places: int) -> list[Result]:
    checks = Checks("_unstack_gradients")
    given = {name: x for name, x in (("column", column), ("diagonal", diagonal)) if x is not None}
    if not given:
        checks.fail("it needs the column's gradient or the diagonal's")
    _check_terms(checks, terms)
    dtype = checks.operands(REAL_DTYPES, **given)
    ranks = sum(rank for (rank,) in _grouped(places, "rank")) * terms
    for name, x in given.items():
        if x.dim() != 2 or x.shape[name == "diagonal"] != ranks:
            checks.fail(f"{name} has shape {shape_of(x)}, but must be a matrix with {ranks} ranks")
    for start, features, rank in _grouped(places, "start", "features", "rank"):
        _check_place(checks, start, features, rank, None if diagonal is None else diagonal.shape[0])
    return [Result(shape, dtype) for shape in _gradient_shapes(column, diagonal, places)]


def _unstacked(column: Any, diagonal: Any, terms: int, **places: int) -> tuple[Tensor, ...]:
    """Each term of the other factor gave a part of a gradient."""
    column = diagonal[:0].mT if column is None else column
    diagonal = column[:, :0].mT if diagonal is None else diagonal
    first, grads = 0, []
    for start, features, rank in _grouped(places, "start", "features", "rank"):
        grads.append(_total(column, 0, first, rank, terms, abi.LOW_OF_B))
        grads.append(_total(diagonal[start:][:features], 1, first, rank, terms, abi.LOW_OF_A))
        first += rank * terms
    return tuple(grads)


def _unstacking(column: Any, diagonal: Any, terms: int, **places: int) -> Standalone:
    from ...planner.launcher.adapters import PlacedAdapter, Stacking

    dtype, shapes = (column or diagonal).dtype, _gradient_shapes(column, diagonal, places)
    grads = [Buffer.packed(f"result_{i}", dtype, shape).view for i, shape in enumerate(shapes)]
    starts = (start for (start,) in _grouped(places, "start"))
    adapters = tuple(map(PlacedAdapter, starts, grads[::2], grads[1::2]))
    column = column or Buffer.packed("column", dtype, (diagonal.shape[1], 0)).view
    diagonal = diagonal or Buffer.packed("diagonal", dtype, (0, column.shape[0])).view
    return Stacking(column, diagonal, adapters, terms, is_backward=True)


def _check_thin(sums: Tensor, is_back: bool, **ranks: int) -> list[Result]:
    checks, columns = Checks("_split_thin"), EXACT_TERMS * sum(ranks.values())
    checks.operands((torch.float32,), sums=sums)
    for rank in ranks.values():
        _check_place(checks, 0, 0, rank, None)
    if sums.dim() != 2 or sums.shape[1] != columns:
        checks.fail(f"sums has shape {shape_of(sums)}, but must be a matrix with {columns} ranks")
    return [Result(shape_of(sums), torch.bfloat16)]


def _split_again(sums: Tensor, is_back: bool, **ranks: int) -> Tensor:
    low, first, parts = abi.LOW_OF_B if is_back else abi.LOW_OF_A, 0, []
    for (rank,) in _grouped(ranks, "rank"):
        total = _total(sums, 1, first, rank, EXACT_TERMS, low)
        parts += _split(total, torch.bfloat16, EXACT_TERMS, low)
        first += rank * EXACT_TERMS
    return torch.cat(parts, 1)


def _splitting(**arguments: Any) -> LauncherProblem:
    from ...planner.launcher.adapters import Splitting

    return Splitting(**arguments)


implement(STACK_ADAPTERS, _check, _stacked, _stacking)
differentiate_as(STACK_ADAPTERS, _stacked, _check)
describe_by_sample(STACK_ADAPTERS)

implement(UNSTACK_GRADIENTS, _check_gradients, _unstacked, _unstacking)
differentiate_as(UNSTACK_GRADIENTS, _unstacked, _check_gradients)
describe_by_sample(UNSTACK_GRADIENTS)

implement(SPLIT_THIN, _check_thin, lambda **arguments: [_split_again(**arguments)], _splitting)
differentiate_as(SPLIT_THIN, _split_again, _check_thin)
describe_by_sample(SPLIT_THIN)
