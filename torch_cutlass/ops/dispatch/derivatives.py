"""Autograd for an op with one result, from a rule for its gradients and one for its tangent."""

from collections.abc import Callable, Collection, Mapping
from functools import cache, partial, reduce
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat import OpOverload, name_of, schema_of
from .autograd import Context, Gradients, below_autograd, plus, primals, recorder
from .library import by_name

# Gradients or tangents, by the names of their arguments. One that is left out is zero.
Derivatives = dict[str, Tensor]


class Unsaved(NamedTuple):
    """Stands for a tensor whose values no needed gradient reads."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]

    def stride(self) -> tuple[int, ...]:
        return self.strides


def record_by(
    op: OpOverload,
    gradients: Callable[..., Derivatives],
    tangent: Callable[..., Tensor | None] | None = None,
    **reads: Collection[str],
) -> Callable[..., Any]:
    """A `record` for `differentiate`. The op's tensors come first, and the rules get all by name.

    Args:
        gradients: Takes the result's gradient and the names that need one, then the arguments.
        tangent: Takes the result and the tangents, then the arguments. None is the product rule.
        reads: For an argument, the tensors that its gradient reads. No others are saved.
    """
    names = [x.name for x in schema_of(op).arguments if "Tensor" in str(x.type)]
    tangent_rule = tangent or partial(product_rule, op)

    @cache
    def choice(needs_input_grad: tuple[bool, ...]) -> tuple[frozenset[str], list[bool]]:
        """The names that need a gradient, and whether each tensor is saved for them."""
        needs = frozenset(compress(names, needs_input_grad[1:]))
        return needs, [any(name in reads.get(x, ()) for x in needs) for name in names]

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Context, call: tuple[Any, ...], *tensors: Tensor | None) -> Any:
            keyset, others, keywords = call
            out = below_autograd(op, keyset, *tensors, *others, **keywords)
            needs, is_saved = choice(ctx.needs_input_grad)
            ctx.save_for_backward(*compress(tensors, is_saved))
            ctx.save_for_forward(*tensors, out)
            ctx.set_materialize_grads(False)
            unsaved = [
                None if saved or x is None else Unsaved(x.shape, x.dtype, x.stride())
                for x, saved in zip(tensors, is_saved, strict=False)
            ]
            ctx.call = others, keywords, needs, is_saved, unsaved
            return out

        @staticmethod
        def backward(ctx: Context, grad: Tensor | None) -> Gradients:
            others, keywords, needs, is_saved, unsaved = ctx.call
            found: Derivatives = {}
            if grad is not None:
                arguments = by_name(op, (*unsaved, *others), keywords)
                arguments.update(zip(compress(names, is_saved), ctx.saved_tensors, strict=False))
                found = gradients(grad, needs, **arguments)
            return None, *map(found.get, names[: len(unsaved)])

        @staticmethod
        def jvp(ctx: Context, _: None, *tangents: Tensor | None) -> Tensor | None:
            others, keywords, *_saving = ctx.call
            given = {name: x for name, x in zip(names, tangents, strict=False) if x is not None}
            with primals(ctx) as (*tensors, out):
                return tangent_rule(out, given, **by_name(op, (*tensors, *others), keywords))

    Node.__name__ = name_of(op).title().replace("_", "")  # A `grad_fn` shows it.
    record, count = recorder(Node), len(names)
    return lambda keyset, *args, **keywords: record((keyset, args[count:], keywords), *args[:count])


def product_rule(
    op: OpOverload, _out: Tensor, tangents: Mapping[str, Tensor], /, **arguments: Any
) -> Tensor | None:
    """The tangent of an op that is linear in each argument that has one."""
    return reduce(plus, (op(**arguments | {name: x}) for name, x in tangents.items()), None)
