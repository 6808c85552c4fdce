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
    defaults = by_name(op, (), {})
    names = [x.name for x in schema_of(op).arguments if "Tensor" in str(x.type)]
    tangent_rule = tangent or partial(product_rule, op)

    @cache
    def choice(needs_input_grad: tuple[bool, ...]) -> tuple[frozenset[str], list[str]]:
        """The arguments that need a gradient, and the tensors to save for them."""
        needs = frozenset(compress(names, needs_input_grad[1:]))
        return needs, [name for name in names if any(name in reads.get(x, ()) for x in needs)]

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Context, call: tuple[Any, ...], *tensors: Any) -> Any:
            keyset, later, keywords = call
            out = below_autograd(op, keyset, *tensors, *later, **keywords)
            ctx.needs, ctx.names = choice(ctx.needs_input_grad)
            ctx.arguments = arguments = defaults | keywords
            saved = []
            for name, x in zip(defaults, tensors + later, strict=False):
                if name in ctx.names:
                    saved.append(x)
                elif isinstance(x, Tensor):
                    arguments[name] = Unsaved(x.shape, x.dtype, x.stride())
                else:
                    arguments[name] = x
            ctx.save_for_backward(*saved)
            ctx.save_for_forward(*tensors, out)
            ctx.set_materialize_grads(False)
            return out

        @staticmethod
        def backward(ctx: Context, grad: Tensor | None) -> Gradients:
            if grad is None:
                return (None,) * len(ctx.needs_input_grad)
            arguments = ctx.arguments.copy()
            arguments.update(zip(ctx.names, ctx.saved_tensors, strict=False))
            found = gradients(grad, ctx.needs, **arguments)
            return None, *map(found.get, names[: len(ctx.needs_input_grad) - 1])

        @staticmethod
        def jvp(ctx: Context, _: None, *tangents: Tensor | None) -> Tensor | None:
            given = {name: x for name, x in zip(names, tangents, strict=False) if x is not None}
            with primals(ctx) as (*tensors, out):
                arguments = ctx.arguments | dict(zip(names, tensors, strict=False))
                return tangent_rule(out, given, **arguments)

    Node.__name__ = name_of(op).title().replace("_", "")  # A `grad_fn` shows it.
    record, count = recorder(Node), len(names)
    return lambda keyset, *args, **keywords: record((keyset, args[count:], keywords), *args[:count])


def product_rule(
    op: OpOverload, _out: Tensor, tangents: Mapping[str, Tensor], /, **arguments: Any
) -> Tensor | None:
    """The tangent of an op that is linear in each argument that has one."""
    return reduce(plus, (op(**arguments | {name: x}) for name, x in tangents.items()), None)
