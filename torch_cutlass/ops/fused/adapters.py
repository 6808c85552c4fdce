"""The ops that make two operands of up to three LoRA adapters, and take their gradients apart.

The column has the adapters' `a` one below another. The diagonal has their `b` side by side, each
from its row `start` on, among zeros.

Without autocast, PEFT multiplies by FP32 adapters in FP32. Rounding them would be the same error
for every token, which no sum over tokens averages out. So with `splits` each becomes a high and a
low term of bf16, and an adapter of three times the rank:

    b @ a = [b_high, b_low, b_high] @ [a_high; a_high; a_low]
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...catalog import abi
from ...planner.plan import Buffer
from ...planner.standalone import Standalone
from ...runtime.dtypes import REAL_DTYPES
from ..dispatch.autograd import differentiate_as
from ..dispatch.checks import Checks, shape_of
from ..dispatch.describe import describe_by_sample
from ..dispatch.library import Result, declare, implement

MAX_ADAPTERS: int = abi.MAX_ADAPTERS
RANK_STEP: int = abi.RANK_STEP
# Of a split adapter: its terms, and where the low ones lie among them.
TERMS, _LOW_OF_B, _LOW_OF_A = 3, 1, 2


def _for_each(text: str) -> str:
    return ", ".join(text.format(i) for i in range(MAX_ADAPTERS))


STACK_ADAPTERS = declare(
    "_stack_adapters(ScalarType dtype, bool splits, int n, "
    f"{_for_each('Tensor? a{0}=None, Tensor? b{0}=None, int start{0}=0')})"
    " -> (Tensor column, Tensor diagonal)"
)
# Results are empty for an adapter of rank 0, and for an operand that is left out.
UNSTACK_GRADIENTS = declare(
    "_unstack_gradients(Tensor? column, Tensor? diagonal, bool splits, "
    f"{_for_each('int start{0}=0, int features{0}=0, int rank{0}=0')})"
    f" -> ({_for_each('Tensor a{0}, Tensor b{0}')})"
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


def _check(dtype: torch.dtype, splits: bool, n: int, **arguments: Any) -> list[Result]:
    checks, adapters = Checks("_stack_adapters"), _given(arguments)
    checks.dtype("dtype", dtype, (torch.bfloat16,) if splits else REAL_DTYPES)
    dtypes = [x for x in REAL_DTYPES if (x is torch.float64) == (dtype is torch.float64)]
    if not adapters or any(x is None or x.dim() != 2 for each in adapters for x in each[:2]):
        checks.fail("it needs at least one adapter, and two matrices for each")
    k = adapters[0][0].shape[1]
    for a, b, start in adapters:
        checks.dtype("a", a.dtype, dtypes)
        checks.dtype("b", b.dtype, dtypes)
        checks.exact_shape("a", a, (b.shape[1], k), "the columns of its b, and of the first a")
        _check_place(checks, start, b.shape[0], b.shape[1], n)
    ranks = sum(a.shape[0] for a, _, _ in adapters) * (TERMS if splits else 1)
    return [Result((ranks, k), dtype), Result((n, ranks), dtype)]


def _stacked(dtype: torch.dtype, splits: bool, n: int, **arguments: Any) -> tuple[Tensor, Tensor]:
    def terms(x: Tensor, low: int) -> list[Tensor]:
        high = x.to(dtype)
        return [(x - high).to(dtype) if i == low else high for i in range(TERMS if splits else 1)]

    column, diagonal = [], []
    for a, b, start in _given(arguments):
        column += terms(a, _LOW_OF_A)
        diagonal += terms(functional.pad(b, (0, 0, start, n - start - b.shape[0])), _LOW_OF_B)
    return torch.cat(column), torch.cat(diagonal, 1)


def _stacking(dtype: Any, splits: bool, n: int, **arguments: Any) -> Standalone:
    from ...planner.launcher.adapters import PlacedAdapter, Stacking

    adapters = tuple(PlacedAdapter(start, a, b) for a, b, start in _given(arguments))
    terms = TERMS if splits else 1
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


def _check_gradients(column: Any, diagonal: Any, splits: bool, **places: int) -> list[Result]:
    checks = Checks("_unstack_gradients")
    given = {name: x for name, x in (("column", column), ("diagonal", diagonal)) if x is not None}
    if not given:
        checks.fail("it needs the column's gradient or the diagonal's")
    dtype = checks.operands(REAL_DTYPES, **given)
    ranks = sum(rank for (rank,) in _grouped(places, "rank")) * (TERMS if splits else 1)
    for name, x in given.items():
        if x.dim() != 2 or x.shape[name == "diagonal"] != ranks:
            checks.fail(f"{name} has shape {shape_of(x)}, but must be a matrix with {ranks} ranks")
    for start, features, rank in _grouped(places, "start", "features", "rank"):
        _check_place(checks, start, features, rank, None if diagonal is None else diagonal.shape[0])
    return [Result(shape, dtype) for shape in _gradient_shapes(column, diagonal, places)]


def _unstacked(column: Any, diagonal: Any, splits: bool, **places: int) -> tuple[Tensor, ...]:
    """A high term met both terms of the other factor, so its gradient is the sum of two."""
    column = diagonal[:0].mT if column is None else column
    diagonal = column[:, :0].mT if diagonal is None else diagonal
    first, grads = 0, []
    for start, features, rank in _grouped(places, "start", "features", "rank"):
        for axis, x, low in (0, column, _LOW_OF_B), (1, diagonal[start:][:features], _LOW_OF_A):
            high = x.narrow(axis, first, rank).clone(memory_format=torch.contiguous_format)
            grads.append(high + x.narrow(axis, first + low * rank, rank) if splits else high)
        first += rank * (TERMS if splits else 1)
    return tuple(grads)


def _unstacking(column: Any, diagonal: Any, splits: bool, **places: int) -> Standalone:
    from ...planner.launcher.adapters import PlacedAdapter, Stacking

    dtype, shapes = (column or diagonal).dtype, _gradient_shapes(column, diagonal, places)
    grads = [Buffer.packed(f"result_{i}", dtype, shape).view for i, shape in enumerate(shapes)]
    starts = (start for (start,) in _grouped(places, "start"))
    adapters = tuple(map(PlacedAdapter, starts, grads[::2], grads[1::2]))
    column = column or Buffer.packed("column", dtype, (diagonal.shape[1], 0)).view
    diagonal = diagonal or Buffer.packed("diagonal", dtype, (0, column.shape[0])).view
    return Stacking(column, diagonal, adapters, TERMS if splits else 1, is_backward=True)


implement(STACK_ADAPTERS, _check, _stacked, _stacking)
differentiate_as(STACK_ADAPTERS, _stacked, _check)
describe_by_sample(STACK_ADAPTERS)

implement(UNSTACK_GRADIENTS, _check_gradients, _unstacked, _unstacking)
differentiate_as(UNSTACK_GRADIENTS, _unstacked, _check_gradients)
describe_by_sample(UNSTACK_GRADIENTS)
