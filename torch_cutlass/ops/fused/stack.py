"""Projections of one input, side by side: their operands, and the gradients of their parameters.

With the adapters' `a` one below another, and their `b` along a diagonal, LoRA takes four thin
products for all of them. The large products take the rest as one more step of K:

    thin = scale * x @ a.T          y  = x @ weight.T + thin @ b.T
    back = scale * dy @ b           dx = dy @ weight + back @ a
    db = dy.T @ thin                da = back.T @ x

Parameters are cast here, out of autograd's sight, so FP32 ones get their gradients from the GEMMs
in FP32.
"""

from collections.abc import Sequence
from itertools import accumulate as running_sums
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, float32, is_grad_enabled
from torch.autograd.graph import increment_version
from torch.nn import functional

from ...compat import any_requires_grad, caller
from ...runtime.options import is_batch_invariant
from ..dense.accumulation import accumulate, can_accumulate
from ..dense.derivatives import is_column_major, shared_operand
from ..dense.gemm import GEMM
from ..dense.linear import linear
from ..dispatch.autocast import lowered
from ..dispatch.autograd import Context
from ..float8.nodes import Precision
from .adapters import (
    EXACT_TERMS,
    RANK_STEP,
    SPLIT_TERMS,
    SPLIT_THIN,
    STACK_ADAPTERS,
    UNSTACK_GRADIENTS,
)

# An autograd function takes these of each projection: its weight, its adapter's `a` and `b`, and
# that adapter's input if it has one of its own.
WEIGHT, A, B, OWN_INPUT, PARTS = range(5)

gemm, _stack_adapters, _unstack_gradients = map(caller, (GEMM, STACK_ADAPTERS, UNSTACK_GRADIENTS))
_split_thin = caller(SPLIT_THIN)


class Adapter(NamedTuple):
    """LoRA's term: `scale * dropout(x) @ a.T @ b.T`."""

    a: Tensor  # (rank, K)
    b: Tensor  # (N, rank)
    scale: float = 1.0
    dropout: float = 0.0  # The chance that an input is dropped. It is 0 outside training.


class Projection(NamedTuple):
    weight: Tensor  # (N, K), with any strides.
    bias: Tensor | None = None
    adapter: Adapter | None = None
    # If it trains in FP8.
    precision: Precision | None = None


# What all the adapters of a stack have in common: their scale, and the terms of each.
Sharing = tuple[float, int]


def term_of(x: Tensor, adapter: Adapter) -> Tensor:
    """By itself, with PEFT's own dtypes."""
    a, b, scale, dropout = adapter
    return linear(linear(functional.dropout(x.to(a.dtype), dropout), a), b) * scale


def stack(
    x: Tensor, projections: Sequence[Projection], casts: bool, may_round: bool
) -> tuple[list[Any], Tensor | None, Sharing | None]:
    """Their parts, their biases as one, and what their adapters share if they have any.

    Autograd sees this. `x` has the operands' dtype, which is autocast's if it `casts`.
    It `may_round` the thin products in an MLP, whose hidden values are rounded, and beside FP8.
    """
    parts: list[Any] = []
    has_bias = has_adapter = False
    # Without gradients, autocast's cache may hold the weights' copies.
    casts_weights = casts and not is_grad_enabled()
    for weight, bias, adapter, _ in projections:
        parts += lowered(weight, x.dtype) if casts_weights else weight, None, None, None
        has_bias |= bias is not None
        has_adapter |= adapter is not None
    sharing = _add_adapters(x, parts, projections, casts, may_round) if has_adapter else None
    if not has_bias:
        return parts, None, sharing
    biases = [
        x.new_zeros(weight.shape[0]) if bias is None else lowered(bias, x.dtype) if casts else bias
        for weight, bias, _, _ in projections
    ]
    return parts, torch.cat(biases) if len(biases) > 1 else biases[0], sharing


def _add_adapters(
    x: Tensor, parts: list[Any], projections: Sequence[Projection], casts: bool, may_round: bool
) -> Sharing:
    forms, drops, terms = set(), False, 1
    for _, _, adapter, _ in projections:
        if adapter is not None:
            forms.add(adapter[2:])
            drops |= adapter.dropout != 0
            if not casts and adapter.a.dtype is not x.dtype:
                terms = SPLIT_TERMS
    # Only gradients need the last term, but under batch_invariant decoding has training's bits.
    if terms > 1 and not may_round and (is_grad_enabled() or is_batch_invariant()):
        terms = EXACT_TERMS
    for index, (_, _, adapter, _) in enumerate(projections):
        if adapter is not None:
            a, b, scale, dropout = adapter
            if padding := -a.shape[0] % RANK_STEP:
                a, b = functional.pad(a, (0, 0, 0, padding)), functional.pad(b, (0, padding))
            own_input: Tensor | None
            if terms == EXACT_TERMS and 0 < dropout < 1:  # Scaling the input would round it.
                own_input = x * torch.native_dropout(x.detach(), dropout, True)[1]
                scale /= 1 - dropout
            else:
                own_input = functional.dropout(x, dropout) if drops else None
            first = index * PARTS
            parts[first + A : first + PARTS] = a, b * scale if len(forms) > 1 else b, own_input
    return 1.0 if len(forms) > 1 else scale, terms


def as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


def joined(matrices: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """One below another, with one pass over each."""
    if len(matrices) == 1:
        return matrices[0].to(dtype=dtype)
    for x in matrices:
        if x.dtype is not dtype:
            break
    else:
        return torch.cat(list(matrices))
    spans = _spans([x.shape[0] for x in matrices])
    whole = matrices[0].new_empty((spans[-1].stop, matrices[0].shape[1]), dtype=dtype)
    for span, x in zip(spans, matrices, strict=True):
        whole[span] = x
    return whole


def _spans(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(running_sums(sizes, initial=0))]


class Operands:
    """What the products of a forward pass take."""

    def __init__(self, rows: Tensor, parts: Sequence[Any], sharing: Sharing | None) -> None:
        self._parts, dtype = parts, rows.dtype
        self.weights: Sequence[Tensor] = parts[WEIGHT::PARTS]
        self._is_cast = False
        for weight in self.weights:
            self._is_cast |= weight.dtype is not dtype
        if self._is_cast:
            self.weights = (joined(self.weights, dtype),)
        self._adapters: _Adapters | None = None
        self.a = self.b = self.thin = None
        if sharing is not None:
            self._adapters = adapters = _Adapters(parts, sharing)
            self.a, self.b = adapters.operands(dtype)
            self.thin = adapters.thin(rows, parts[OWN_INPUT::PARTS], self.a)

    def save(self, ctx: Context, x: Tensor, *others: Tensor | None, omits_x: bool = False) -> None:
        """`x` is saved only for the parameters' gradients, and the weights only for the input's."""
        parts, adapters = self._parts, self._adapters
        weights, saved = parts[WEIGHT::PARTS], []
        keeps_x = not omits_x and any_requires_grad(*weights)
        if adapters:
            saved = [self.a, self.b]
            if any_requires_grad(*adapters.factors):
                keeps_x |= not adapters.have_own_inputs
                saved += self.thin, *parts[OWN_INPUT::PARTS]
        kept = self.weights if any_requires_grad(x, *others) else [None] * len(self.weights)
        ctx.save_for_backward(x if keeps_x else None, *others, *kept, *saved)
        sizes, strides = [], []
        for weight in weights:
            sizes.append(weight.shape[0])
            strides.append(weight.stride())
        # The weights that were cast are not saved: as under autocast, they may change from now on.
        masters = weights if self._is_cast else None
        ctx.stack = len(others), sizes, strides, masters, adapters, x.shape, x.dtype


class _Adapters:
    """It holds parameters, and nothing that has the tokens' size."""

    def __init__(self, parts: Sequence[Any], sharing: Sharing) -> None:
        self._scale, self._terms = sharing
        # Of each adapter: where its parts start, and what the two ops take.
        self.first_parts: list[int] = []
        self.factors: list[Any] = []
        self._places: list[int] = []
        self._features = 0
        for first in range(0, len(parts), PARTS):
            features = parts[first + WEIGHT].shape[0]
            if (a := parts[first + A]) is not None:
                self.first_parts.append(first)
                self.factors += a, parts[first + B], self._features
                self._places += self._features, features, a.shape[0]
            self._features += features
        self._are_as_given = len(parts) == PARTS and self._terms == 1
        self.have_own_inputs = parts[self.first_parts[0] + OWN_INPUT] is not None

    def operands(self, dtype: torch.dtype) -> Sequence[Tensor]:
        if self._are_as_given and self.factors[0].dtype is dtype:
            return self.factors[:2]
        both: Sequence[Tensor] = _stack_adapters(dtype, self._terms, self._features, *self.factors)
        return both

    def gradients(self, column: Any, diagonal: Any) -> Sequence[Tensor]:
        """Of each `a` and `b` in turn, from those of the operands. Either may be None."""
        if self._are_as_given:
            return column, diagonal
        each: Sequence[Tensor] = _unstack_gradients(column, diagonal, self._terms, *self._places)
        return each

    def ranks(self) -> list[tuple[int, slice]]:
        """Where each adapter's parts start, and its rows of the column."""
        sizes = [rank * self._terms for rank in self._places[2::3]]
        return list(zip(self.first_parts, _spans(sizes), strict=True))

    def thin(self, rows: Any, own_inputs: Sequence[Any], a: Tensor) -> Tensor:
        if not self.have_own_inputs:
            return self._as_operand(self._sums(rows, a.mT), False)
        each = [
            self._sums(as_rows(own_inputs[first // PARTS]), a[ranks].mT)
            for first, ranks in self.ranks()
        ]
        return self._as_operand(torch.cat(each, 1) if len(each) > 1 else each[0], False)

    def back(self, grad: Tensor, b: Tensor) -> Tensor:
        return self._as_operand(self._sums(grad, b), True)

    def _sums(self, rows: Tensor, factor: Tensor) -> Any:
        if self._terms == EXACT_TERMS:
            return gemm(rows, factor, alpha=self._scale, out_dtype=float32)
        return gemm(rows, factor, alpha=self._scale)

    def _as_operand(self, sums: Tensor, is_back: bool) -> Tensor:
        is_exact = self._terms == EXACT_TERMS
        return _split_thin(sums, is_back, *self._places[2::3]) if is_exact else sums


class Backward:
    """What `Operands.save` saved. Where second derivatives may follow, autograd sees all of it."""

    def __init__(self, ctx: Context) -> None:
        count, self._sizes, self._strides, masters, self._adapters, self.x_shape, self._dtype = (
            ctx.stack
        )
        self._x, *saved = self.tensors = ctx.saved_tensors
        end = count + (1 if masters else len(self._sizes))
        self.others, self.weights, self._of_adapters = saved[:count], saved[count:end], saved[end:]
        self._masters = masters
        # Asked here, since inside `shortcut` autograd would not answer.
        self._accumulates = masters and [x.requires_grad and can_accumulate(x) for x in masters]
        if is_grad_enabled():
            self._link()

    def replace_input(self, x: Tensor) -> None:
        self._x = x

    def _link(self) -> None:
        if self._masters and self.weights[0] is not None:
            self.weights = [_linked(self.weights[0], joined(self._masters, self._dtype))]
        if adapters := self._adapters:
            saved = self._of_adapters
            saved[:2] = map(_linked, saved[:2], adapters.operands(self._dtype))
            if len(saved) > 2:
                rows = None if self._x is None else as_rows(self._x)
                saved[2] = adapters.thin(rows, saved[3:], saved[0])

    def operand(self, grad: Tensor) -> Tensor:
        """The result's gradient, as rows that the GEMMs read in place."""
        rows = as_rows(grad)
        return shared_operand(rows if rows.dtype is self._dtype else rows.to(self._dtype), 2)

    def gradients(self, grad: Tensor, needs: Sequence[bool]) -> tuple[list[Any], Any, Any]:
        """Those of the parts, and the two matrices that extend the product for the input's."""
        grads: list[Any] = [None] * len(needs)
        rows = None if self._x is None else as_rows(self._x)
        if True in (trained := needs[WEIGHT::PARTS]):
            grads[WEIGHT::PARTS] = self._of_weights(grad, rows, trained)
        if not (adapters := self._adapters):
            return grads, None, None
        a, b = self._of_adapters[:2]
        back = adapters.back(grad, b)
        self._of_factors(grads, needs, grad, rows, back)
        if not adapters.have_own_inputs:
            return grads, back, a
        for first, ranks in adapters.ranks():
            if needs[first + OWN_INPUT]:
                grads[first + OWN_INPUT] = gemm(back[:, ranks], a[ranks]).view(self.x_shape)
        return grads, None, None

    def _of_factors(
        self, grads: list[Any], needs: Sequence[bool], grad: Tensor, rows: Any, back: Tensor
    ) -> None:
        adapters, saved = self._adapters, self._of_adapters[2:]
        dtype = self._gradient_dtype(adapters.factors[0])
        column = diagonal = None
        if True in needs[B::PARTS]:
            # Off the diagonal it is not wanted, but reading `grad` is what takes the time.
            diagonal = gemm(grad.mT, saved[0], out_dtype=dtype)
        if True in needs[A::PARTS] and adapters.have_own_inputs:
            each = [
                gemm(back[:, ranks].mT, as_rows(saved[1 + first // PARTS]), out_dtype=dtype)
                for first, ranks in adapters.ranks()
            ]
            column = joined(each, each[0].dtype)
        elif True in needs[A::PARTS]:
            column = gemm(back.mT, rows, out_dtype=dtype)
        if column is not None or diagonal is not None:
            of_factors = adapters.gradients(column, diagonal)
            for index, first in enumerate(adapters.first_parts):
                grads[first + A] = of_factors[2 * index] if needs[first + A] else None
                grads[first + B] = of_factors[2 * index + 1] if needs[first + B] else None

    def _gradient_dtype(self, parameter: Tensor) -> torch.dtype | None:
        return float32 if parameter.dtype is float32 and self._dtype.itemsize == 2 else None

    def _of_weights(
        self, grad: Tensor, rows: Any, trained: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        sizes, masters, accumulates = self._sizes, self._masters, self._accumulates or ()
        dtype = self._gradient_dtype(masters[0]) if masters else None
        if not (False in trained or True in accumulates or is_column_major(self._strides[0])):
            whole = gemm(grad.mT, rows, out_dtype=dtype) if dtype else gemm(grad.mT, rows)
            return whole.split_with_sizes(sizes) if len(sizes) > 1 else (whole,)
        grads: list[Tensor | None] = [None] * len(sizes)
        for index, span in enumerate(_spans(sizes)):
            if not trained[index]:
                continue
            own = grad[:, span] if len(sizes) > 1 else grad
            if masters and accumulates[index]:
                accumulate(masters[index], own, rows)
                increment_version(masters[index].grad)  # Inside `shortcut`, the op does not.
            elif is_column_major(self._strides[index]):  # Autograd keeps that layout with no copy.
                grads[index] = gemm(rows.mT, own, out_dtype=dtype).mT
            else:
                grads[index] = gemm(own.mT, rows, out_dtype=dtype)
        return grads


def _linked(saved: Tensor, fresh: Tensor) -> Tensor:
    """The values of one, with the derivatives of the other."""
    return saved.detach() + (fresh - fresh.detach())
