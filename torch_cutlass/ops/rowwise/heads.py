"""From the projections to attention's q, k and v: each head's norm and RoPE, in one kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ...compat import (
    AFTER_AUTOGRAD,
    DispatchKeySet,
    any_requires_grad,
    caller,
    dispatch_below_in_place,
    hidden_from_dynamo,
    is_transformed,
    redispatcher,
)
from ..dispatch.autograd import Context, Gradients, single_level_apply
from ..dispatch.checks import Checks, shape_of
from ..dispatch.library import by_name, kernel
from ..dispatch.shortcut import is_plain_call
from .formulas import Norm
from .heads_ops import (
    MAX_HEAD_DIM,
    PREPARE_HEADS,
    PREPARE_HEADS_GRAD,
    check_heads,
    composed_heads,
    tables_fit,
)

__all__ = ["MAX_HEAD_DIM", "Packed", "prepare_heads", "supports_tables"]


class Packed(NamedTuple):
    """Projections side by side, as (batch, tokens, sum(heads) * head_dim)."""

    tensor: Tensor
    # Those of q, k and v, or only of the first one or two.
    heads: tuple[int, ...]


Sources = Packed | Sequence[Tensor]
_NO_NORM: tuple[Any, ...] = (None, None, None, False, 0.0)
_CHECKS = Checks("_prepare_heads")


def prepare_heads(
    sources: Sources,
    head_dim: int,
    norms: Sequence[Norm | None],
    cos: Tensor | None,
    sin: Tensor | None,
    *,
    interleaved: bool = False,
    heads_first: bool = False,
    out_dtypes: Sequence[torch.dtype],
    half_tables: bool = False,
) -> tuple[Tensor, ...]:
    """Returns `rope(norm(q))`, `rope(norm(k))` and `v`, or as many as `sources` has.

    Each is (batch, heads, tokens, head_dim), and lies in memory with its tokens first unless
    `heads_first`. One that needs no work may be a slice of a packed source, if all are or a norm
    keeps that source for the backward pass. So nothing else should read a packed source.

    Args:
        sources: Packed projections, or q and perhaps k in the results' shape.
        norms: Those of q and k. A missing one is None.
        cos: Like `sin`, it broadcasts to (batch, 1, tokens, columns that turn). None for no RoPE.
        interleaved: Whether neighbouring columns turn together, in place of the two halves.
        out_dtypes: One for each result.
        half_tables: Whether `cos` and `sin` have only one column for each pair.
    """
    if not _sources_fit(sources, head_dim, len(out_dtypes)):
        _refuse(sources, head_dim, len(out_dtypes))
    q_norm, k_norm, *_ = *norms, None, None
    q_fields, k_fields = q_norm or _NO_NORM, k_norm or _NO_NORM
    others = (*q_fields[:2], *k_fields[:2], cos, sin)
    settings = (*q_fields[2:], *k_fields[2:], interleaved, half_tables)
    form = (heads_first, *out_dtypes, None, None)[:4]
    tensors, heads = (
        (sources[:1], sources.heads) if isinstance(sources, Packed) else (sources, None)
    )
    padded = (*tensors, None, None)[:3]
    if not is_dynamo_compiling() and is_plain_call(*tensors, *others):
        results = _eagerly(padded, others, settings, form, heads)
    elif heads is None:
        results = PREPARE_HEADS(*padded, *others, *settings, *form)
    else:
        results = _of_packed(PREPARE_HEADS, padded[0], heads, others, settings, form, False)
    return tuple(results[: len(out_dtypes)])


def supports_tables(
    cos: Tensor, sin: Tensor, half_tables: bool, batch: int, tokens: int, head_dim: int
) -> bool:
    """Whether `prepare_heads` takes tables of these shapes, which can have no gradient."""
    return (
        not ((cos.requires_grad or sin.requires_grad) and is_grad_enabled())
        and (shape := cos.shape) == sin.shape
        and tables_fit(shape, half_tables, batch, tokens, head_dim)
    )


def _sources_fit(sources: Sources, head_dim: int, count: int) -> bool:
    if not 0 < head_dim <= MAX_HEAD_DIM:
        return False
    if isinstance(sources, Packed):
        heads, shape = sources.heads, sources.tensor.shape
        return (
            0 < len(heads) == count <= 3
            and min(heads) > 0
            and len(shape) == 3
            and shape[2] == sum(heads) * head_dim
        )
    if not 0 < len(sources) == count <= 2:
        return False
    q, k = sources[0].shape, sources[-1].shape
    return (
        len(q) == 4
        and q[3] == head_dim
        and q[2:] == k[2:]
        and q[0] == k[0]
        and 0 not in (q[1], k[1])
    )


def _refuse(sources: Sources, head_dim: int, count: int) -> None:
    if isinstance(sources, Packed):
        given = f"the source has shape {shape_of(sources.tensor)} and heads {sources.heads}"
        wanted = "(batch, tokens, sum(heads) * head_dim), with one to three counts of heads"
    else:
        given = f"the sources have shapes {[shape_of(x) for x in sources]}"
        wanted = "one or two of (batch, heads, tokens, head_dim) that differ only in their heads"
    _CHECKS.fail(
        f"{given}, with a head_dim of {head_dim} and {count} out_dtypes, but must be {wanted}, "
        f"with a head_dim of at most {MAX_HEAD_DIM} and a dtype for each result"
    )


def _split(packed: Tensor, heads: Sequence[int]) -> tuple[Any, ...]:
    """q, k and v, with None for those that are missing."""
    batch, tokens, columns = packed.shape
    total = sum(heads)
    by_head = packed.view(batch, tokens, total, columns // total).transpose(1, 2)
    return (*by_head.split_with_sizes(heads, 1), None, None)[:3]


def _of_packed(
    op: Any,
    packed: Any,
    heads: Sequence[int],
    others: tuple[Any, ...],
    settings: tuple[Any, ...],
    form: tuple[Any, ...],
    is_recorded: bool,
) -> tuple[Any, ...]:
    q, k, v = _split(packed, heads)
    heads_first, *dtypes = form
    if not heads_first:
        has_norm = settings[0] is not None or settings[3] is not None
        if has_norm and is_recorded and dtypes[2] == packed.dtype:
            return *op(q, k, None, *others, *settings, *form)[:2], v
        if not has_norm and others[-2] is None and dtypes.count(packed.dtype) == len(heads):
            return q, k, v
    return tuple(op(q, k, v, *others, *settings, *form))


_call, _redispatch = caller(PREPARE_HEADS), redispatcher(PREPARE_HEADS)
_call_grad = caller(PREPARE_HEADS_GRAD)


def _launch(
    tensors: tuple[Any, ...],
    others: tuple[Any, ...],
    settings: tuple[Any, ...],
    form: tuple[Any, ...],
    heads: Sequence[int] | None,
    is_recorded: bool,
) -> Any:
    # Here a slice is no view to autograd, so it may be changed in place like any other result.
    with dispatch_below_in_place():
        if heads is None:
            return _call(*tensors, *others, *settings, *form)
        return _of_packed(_call, tensors[0], heads, others, settings, form, is_recorded)


class PrepareHeads(torch.autograd.Function):
    """With `heads`, its first tensor is packed. It has a keyset if it is inside the dispatcher."""

    @staticmethod
    def forward(ctx: Context, *arguments: Any) -> tuple[Tensor, ...]:
        tensors, others, (settings, form, heads, keyset) = (
            arguments[:3],
            arguments[3:9],
            arguments[9:],
        )
        first, second, _ = tensors
        q_weight, _, k_weight, _, cos, sin = others
        if cos is not None and any_requires_grad(cos, sin):
            _CHECKS.fail("cos and sin have no gradient, but one is required; detach them")
        has_q_norm, has_k_norm = settings[0] is not None, settings[3] is not None
        if keyset is not None:
            results = _redispatch(keyset, *tensors, *others, *settings, *form)
        else:
            results = _launch(tensors, others, settings, form, heads, True)
        keeps_first = has_q_norm or (has_k_norm and heads is not None)
        kept = first if keeps_first else None, second if has_k_norm else None
        ctx.save_for_backward(*kept, q_weight, k_weight, cos, sin)
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.heads, ctx.device = settings, heads, first.device
        # Each result's shape, or None where the source is missing.
        ctx.shapes = [x.shape if x is not None and x.dim() == 4 else None for x in results]
        # The gradients share a buffer. Autograd rounds those of narrower sources.
        is_uniform = all(x is None or x.dtype == first.dtype for x in tensors)
        ctx.dtypes = [first.dtype if is_uniform else _widest(tensors)] + [
            x.dtype if x is not None and x.requires_grad else None for x in others[:4]
        ]
        if not (heads and first.requires_grad):
            inputs = ((first, *others[:2]), (second, *others[2:4]), tensors[2:])
            pairs = zip(results, inputs, strict=True)
            ctx.mark_non_differentiable(
                *(x for x, own in pairs if x is not None and not any_requires_grad(*own))
            )
        return tuple(results)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        q, k, *others = ctx.saved_tensors
        heads, shapes, dtypes = ctx.heads, ctx.shapes, ctx.dtypes
        if heads is not None and q is not None:
            q, k, _ = _split(q, heads)
        given = [
            None if shape is None else _zeros(shape, dtypes[0], ctx.device) if x is None else x
            for x, shape in zip(grads, shapes, strict=True)
        ]
        tensors = (*given, q, k, *others)
        if is_grad_enabled() or not is_plain_call(*tensors):
            packed, *vectors = PREPARE_HEADS_GRAD(*tensors, *ctx.settings, *dtypes)
        else:
            with dispatch_below_in_place():
                packed, *vectors = _call_grad(*tensors, *ctx.settings, *dtypes)
        if heads is None:
            pieces = iter(_split(packed, [shape[1] for shape in shapes if shape]))
            of_sources = [next(pieces) if shape else None for shape in shapes]
        else:
            of_sources = [packed, None, None]
        pairs = zip((*of_sources, *vectors), ctx.needs_input_grad, strict=False)
        return *(x if is_needed else None for x, is_needed in pairs), *(None,) * 6


def _widest(tensors: Sequence[Tensor | None]) -> torch.dtype:
    has_double = any(x is not None and x.dtype == torch.float64 for x in tensors)
    return torch.float64 if has_double else torch.float32


def _zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape[-1], dtype=dtype, device=device).expand(shape)


_record = single_level_apply(PrepareHeads)


@hidden_from_dynamo
def _eagerly(
    tensors: tuple[Any, ...],
    others: tuple[Any, ...],
    settings: tuple[Any, ...],
    form: tuple[Any, ...],
    heads: Sequence[int] | None,
) -> Any:
    if is_grad_enabled() and any_requires_grad(*tensors, *others):
        return _record(*tensors, *others, settings, form, heads, None)
    return _launch(tensors, others, settings, form, heads, False)


@kernel(PREPARE_HEADS, "Autograd", with_keyset=True)
def _on_autograd(keyset: DispatchKeySet, *arguments: Any) -> Any:
    keyset &= AFTER_AUTOGRAD
    if is_transformed():
        named = by_name(PREPARE_HEADS, arguments, {})
        check_heads(**named)
        return composed_heads(**named)
    if is_grad_enabled() and any_requires_grad(*arguments[:9]):
        return _record(*arguments[:9], arguments[9:17], arguments[17:], None, keyset)
    return _redispatch(keyset, *arguments)
