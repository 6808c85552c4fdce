"""Projections of one input, side by side: their operands, and the gradients of their parameters.

With the adapters' `a` one below another, and their `b` along a diagonal, LoRA takes four thin
products for all of them. The large products take the rest as one more step of K:

    thin = scale * x @ a.T          y  = x @ weight.T + thin @ b.T
    back = scale * dy @ b           dx = dy @ weight + back @ a
    db = dy.T @ thin                da = back.T @ x

Parameters are cast here, out of autograd's sight, so FP32 ones get their gradients from the GEMMs
in FP32.

Without autocast, PEFT multiplies by FP32 adapters in FP32. Rounding them would be the same error
for every token, which no sum over tokens averages out. So each is split into a high and a low term
of bf16, and becomes an adapter of three times the rank:

    b @ a = [b_high, b_low, b_high] @ [a_high; a_high; a_low]
"""

from collections.abc import Sequence
from itertools import accumulate as running_sums
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, float32, is_grad_enabled
from torch.nn import functional

from ..dense.accumulation import accumulate, can_accumulate
from ..dense.derivatives import is_column_major, shared_operand
from ..dense.gemm import GEMM
from ..dense.wide_gradients import terms_of
from ..dispatch.autocast import lowered
from ..dispatch.autograd import Context
from ..dispatch.shortcut import is_unobserved, shortened

# Ranks are padded to a multiple of this, which aligns the thin matrices for TMA.
RANK_STEP = 8
# An autograd function takes these of each projection: its weight, its adapter's `a` and `b`, and
# that adapter's input if it has one of its own.
WEIGHT, A, B, OWN_INPUT, PARTS = range(5)
# Of a split adapter: its terms, and where the low ones lie among them.
TERMS, LOW_OF_B, LOW_OF_A = 3, 1, 2

gemm = shortened(GEMM)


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


class Sharing(NamedTuple):
    """What all the adapters of a stack have in common."""

    scale: float
    splits: bool


def stack(
    x: Tensor, projections: Sequence[Projection], casts: bool
) -> tuple[list[Any], Tensor | None, Sharing | None]:
    """Their parts, their biases as one, and what their adapters share if they have any.

    Autograd sees this. `x` has the operands' dtype, which is autocast's if it `casts`.
    """
    parts: list[Any] = []
    has_bias = has_adapter = False
    # Without gradients, autocast's cache may hold the weights' copies.
    casts_weights = casts and not is_grad_enabled()
    for weight, bias, adapter in projections:
        parts += lowered(weight, x.dtype) if casts_weights else weight, None, None, None
        has_bias |= bias is not None
        has_adapter |= adapter is not None
    sharing = _add_adapters(x, parts, projections, casts) if has_adapter else None
    if not has_bias:
        return parts, None, sharing
    biases = [
        x.new_zeros(weight.shape[0]) if bias is None else lowered(bias, x.dtype) if casts else bias
        for weight, bias, _ in projections
    ]
    return parts, torch.cat(biases) if len(biases) > 1 else biases[0], sharing


def _add_adapters(
    x: Tensor, parts: list[Any], projections: Sequence[Projection], casts: bool
) -> Sharing:
    adapters = {i * PARTS: each.adapter for i, each in enumerate(projections) if each.adapter}
    scales = {each.scale for each in adapters.values()}
    drops = any(each.dropout for each in adapters.values())
    for first, (a, b, scale, dropout) in adapters.items():
        if padding := -a.shape[0] % RANK_STEP:
            a, b = functional.pad(a, (0, 0, 0, padding)), functional.pad(b, (0, padding))
        own_input = functional.dropout(x, dropout) if drops else None
        parts[first + A : first + PARTS] = a, b * scale if len(scales) > 1 else b, own_input
    splits = not casts and any(each.a.dtype is not x.dtype for each in adapters.values())
    return Sharing(1.0 if len(scales) > 1 else scales.pop(), splits)


def as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


def joined(matrices: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """One below another, with one pass over each."""
    if len(matrices) == 1:
        return matrices[0].to(dtype=dtype)
    if all(x.dtype is dtype for x in matrices):
        return torch.cat(list(matrices))
    spans = _spans([x.shape[0] for x in matrices])
    whole = matrices[0].new_empty((spans[-1].stop, matrices[0].shape[1]), dtype=dtype)
    for span, x in zip(spans, matrices, strict=True):
        whole[span] = x
    return whole


def _spans(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(running_sums(sizes, initial=0))]


class Block(NamedTuple):
    """An adapter's place."""

    first_part: int
    features: slice
    ranks: slice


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

    def save(self, ctx: Context, x: Tensor, *others: Tensor | None) -> None:
        """`x` is saved only for a parameter that is trained."""
        parts, adapters = self._parts, self._adapters
        weights, saved = parts[WEIGHT::PARTS], []
        keeps_x = False
        for weight in weights:
            keeps_x |= weight.requires_grad
        if adapters:
            trains = any(each.requires_grad for each in (*adapters.a, *adapters.b))
            keeps_x |= trains and not adapters.have_own_inputs
            saved = [self.a, self.b, *([self.thin, *parts[OWN_INPUT::PARTS]] if trains else ())]
        ctx.save_for_backward(x if keeps_x else None, *others, *self.weights, *saved)
        forms = [(weight.shape[0], weight.stride()) for weight in weights]
        # The weights that were cast are not saved: as under autocast, they may change from now on.
        ctx.stack = len(others), forms, weights if self._is_cast else None, adapters
        ctx.x_form = x.shape, x.dtype


class _Adapters:
    """It holds parameters, and nothing that has the tokens' size."""

    def __init__(self, parts: Sequence[Any], sharing: Sharing) -> None:
        self.scale, self.splits = sharing
        features = _spans([weight.shape[0] for weight in parts[WEIGHT::PARTS]])
        present = [i for i in range(0, len(parts), PARTS) if parts[i + A] is not None]
        self.a, self.b = ([parts[i + part] for i in present] for part in (A, B))
        ranks = _spans([a.shape[0] * (TERMS if self.splits else 1) for a in self.a])
        self.blocks = [Block(i, features[i // PARTS], ranks[n]) for n, i in enumerate(present)]
        self._shape = features[-1].stop, ranks[-1].stop
        self._is_alone = len(parts) == PARTS
        self.have_own_inputs = parts[present[0] + OWN_INPUT] is not None

    def operands(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self._is_alone and not self.splits:
            return self.a[0].to(dtype=dtype), self.b[0].to(dtype=dtype)
        like = self.a[0]
        column = like.new_empty((self._shape[1], like.shape[1]), dtype=dtype)
        diagonal = (like.new_empty if self._is_alone else like.new_zeros)(self._shape, dtype=dtype)
        for (_, features, ranks), a, b in zip(self.blocks, self.a, self.b, strict=True):
            if self.splits:
                _write_terms(column[ranks], a, LOW_OF_A)
                _write_terms(diagonal[features, ranks].mT, b.mT, LOW_OF_B)
            else:
                column[ranks], diagonal[features, ranks] = a, b
        return column, diagonal

    def folded(self, gradient: Tensor, low: int) -> Tensor:
        """Of one adapter's `a`, or `b.T`. `low` is the place of the other one's low term."""
        if not self.splits:
            return gradient
        terms = gradient.chunk(TERMS)
        return terms[0] + terms[low]

    def thin(self, rows: Any, own_inputs: Sequence[Any], a: Tensor) -> Tensor:
        if not self.have_own_inputs:
            shared: Tensor = gemm(rows, a.mT, alpha=self.scale)
            return shared
        each = [
            gemm(as_rows(own_inputs[index // PARTS]), a[ranks].mT, alpha=self.scale)
            for index, _, ranks in self.blocks
        ]
        return torch.cat(each, 1) if len(each) > 1 else each[0]


class Backward:
    """What `Operands.save` saved. Where second derivatives may follow, autograd sees all of it."""

    def __init__(self, ctx: Context) -> None:
        count, self._forms, self._masters, self._adapters = ctx.stack
        self.x_shape, self._dtype = ctx.x_form
        x, *saved = ctx.saved_tensors
        end = count + (1 if self._masters else len(self._forms))
        self.rows = None if x is None else as_rows(x)
        self.others, self.weights, self._of_adapters = saved[:count], saved[count:end], saved[end:]
        if is_grad_enabled():
            self._link()

    def _link(self) -> None:
        if self._masters:
            self.weights = [_linked(self.weights[0], joined(self._masters, self._dtype))]
        if adapters := self._adapters:
            saved = self._of_adapters
            saved[:2] = map(_linked, saved[:2], adapters.operands(self._dtype))
            if len(saved) > 2:
                saved[2] = adapters.thin(self.rows, saved[3:], saved[0])

    def operand(self, grad: Tensor) -> Tensor:
        """The result's gradient, as rows that the GEMMs read in place."""
        rows = as_rows(grad)
        return shared_operand(rows if rows.dtype is self._dtype else rows.to(self._dtype), 2)

    def gradients(self, grad: Tensor, needs: Sequence[bool]) -> tuple[list[Any], Any, Any]:
        """Those of the parts, and the two matrices that extend the product for the input's."""
        grads: list[Any] = [None] * len(needs)
        if any(trained := needs[WEIGHT::PARTS]):
            grads[WEIGHT::PARTS] = self._of_weights(grad, trained)
        if not (adapters := self._adapters):
            return grads, None, None
        a, b, *saved = self._of_adapters
        back = gemm(grad, b, alpha=adapters.scale)
        dtype = self._gradient_dtype(adapters.a[0])
        if any(needs[B::PARTS]):
            # Off the diagonal it is not wanted, but reading `grad` is what takes the time.
            whole = gemm(grad.mT, saved[0], out_dtype=dtype)
            for index, features, ranks in adapters.blocks:
                grads[index + B] = adapters.folded(whole[features, ranks].mT, LOW_OF_A).mT
        if adapters.have_own_inputs:
            self._through_own_inputs(grads, needs, back)
            return grads, None, None
        if self.rows is not None and any(needs[A::PARTS]):
            whole = gemm(self.rows.mT, back, out_dtype=dtype).mT
            for index, _, ranks in adapters.blocks:
                grads[index + A] = adapters.folded(whole[ranks], LOW_OF_B)
        return grads, back, a

    def _through_own_inputs(self, grads: list[Any], needs: Sequence[bool], back: Tensor) -> None:
        adapters, (a, *_) = self._adapters, self._of_adapters
        dtype = self._gradient_dtype(adapters.a[0])
        for index, _, ranks in adapters.blocks:
            if needs[index + A]:
                rows = as_rows(self._of_adapters[3 + index // PARTS])
                whole = gemm(rows.mT, back[:, ranks], out_dtype=dtype).mT
                grads[index + A] = adapters.folded(whole, LOW_OF_B)
            if needs[index + OWN_INPUT]:
                grads[index + OWN_INPUT] = gemm(back[:, ranks], a[ranks]).view(self.x_shape)

    def _gradient_dtype(self, parameter: Tensor) -> torch.dtype | None:
        return float32 if parameter.dtype is float32 and self._dtype.itemsize == 2 else None

    def _of_weights(self, grad: Tensor, trained: Sequence[bool]) -> Sequence[Tensor | None]:
        rows, forms, masters = self.rows, self._forms, self._masters
        assert rows is not None
        dtype = self._gradient_dtype(masters[0]) if masters else None
        accumulates = [can_accumulate(weight) for weight in masters or ()]
        if all(trained) and not (any(accumulates) or is_column_major(forms[0][1])):
            whole = gemm(grad.mT, rows, out_dtype=dtype) if dtype else gemm(grad.mT, rows)
            return whole.split([size for size, _ in forms]) if len(forms) > 1 else (whole,)
        grads: list[Tensor | None] = [None] * len(forms)
        for index, span in enumerate(_spans([size for size, _ in forms])):
            if not trained[index]:
                continue
            own = grad[:, span] if len(forms) > 1 else grad
            if masters and accumulates[index]:
                accumulate(masters[index], own, rows)
            elif is_column_major(forms[index][1]):  # Autograd keeps that layout without a copy.
                grads[index] = gemm(rows.mT, own, out_dtype=dtype).mT
            else:
                grads[index] = gemm(own.mT, rows, out_dtype=dtype)
        return grads


def _linked(saved: Tensor, fresh: Tensor) -> Tensor:
    """The values of one, with the derivatives of the other."""
    return saved.detach() + (fresh - fresh.detach())


def _write_terms(out: Tensor, x: Tensor, low: int) -> None:
    """Three times the rows of `x` in bf16, but at `low` what that rounding lost."""
    if is_unobserved(x):
        terms = out.view(TERMS, *x.shape).copy_(x)
        torch.sub(x, terms[0], out=terms[low])
    else:
        high, rest = terms_of(x, 2)
        out.copy_(torch.cat([rest if index == low else high for index in range(TERMS)]))
