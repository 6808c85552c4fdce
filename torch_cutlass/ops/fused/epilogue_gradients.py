"""The backward pass of any epilogue: one `finish` for all its gradients, and then our GEMMs.

The saved products are outputs of the recorded call, so a second derivative passes through them.
A caller that wants the terms of a maximum may reduce them itself, and so choose which ties get the
gradient.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...catalog.epilogues.backward import GRAD, PRODUCT_NAMES, REDUCED, backward
from ...catalog.epilogues.graph import COLUMN, ROW, Epilogue, Output
from ...catalog.epilogues.nodes import FLOAT, TRANSCENDENTAL, Node, ordered
from ...compat import DispatchKeySet, is_transformed
from ..dense.derivatives import form_of, left_gradient, right_gradient, shared_operand
from ..dense.wide_gradients import as_operand, without_autocast
from ..dispatch.autograd import (
    Context,
    Gradients,
    below_autograd,
    may_be_differentiated,
    plus,
    recorder,
)
from .epilogue_call import EpilogueCall, call_of


class Training(NamedTuple):
    """For one choice of the tensors that need gradients."""

    # The forward call that also writes what the backward pass reads.
    forward: EpilogueCall
    # The products and inputs that need gradients, and the results through which these pass.
    leaves: tuple[str, ...]
    results: tuple[Output, ...]
    # The tensors that the backward pass reads, by name.
    saved: tuple[str, ...]


@cache
def _training(call: EpilogueCall, needs: tuple[bool, ...]) -> Training:
    epilogue = call.epilogue
    needed = {name for name, need in zip(call.names, needs, strict=True) if need}
    weights = call.names[1 : call.operand_count]
    leaves = {
        name: Node("product", (), index)
        for index, (name, weight) in enumerate(zip(PRODUCT_NAMES, weights, strict=False))
        if needed & {"a", weight}
    }
    leaves |= {port.name: port.node for port in epilogue.inputs if port.name in needed}
    floats = (x for x in epilogue.outputs if not x.is_optional and x.dtype != "s8")
    results = tuple(x for x in floats if gradient_path(x.node) & set(leaves.values()))
    gradients = (x.node for x in backward(epilogue).outputs if x.name.removeprefix(GRAD) in leaves)
    read = {node.value for node in ordered(gradients) if node.op in ("input", "index")}
    read |= {REDUCED + x.name for x in results if x.reduction == "max"}
    extra = [x.name for x in epilogue.outputs if x.is_optional and x.name in {*read, *call.wanted}]
    read |= {*weights} if "a" in needed else set()
    read |= {"a"} if needed & {*weights} else set()
    saved = tuple(name for name in (*call.names, *extra) if name in read)
    forward = call_of(epilogue.text, " ".join(extra), call.activation)
    return Training(forward, tuple(leaves), results, saved)


def gradient_path(*roots: Node) -> set[Node]:
    """The nodes that their gradients reach."""
    ends = [x for x in ordered(roots) if x.op == "detach" or x.type != FLOAT]
    return set(ordered(roots, stop_at=ends))


def _is_steep(node: Node) -> bool:
    """Whether its slope may be infinite or NaN, which turns a zero gradient into NaN."""
    if node.op in ("mul", "div"):
        return not any(arg.op == "constant" for arg in node.args[node.op == "div" :])
    return node.op in ("pow", "sqrt", "rsqrt", "activate", *TRANSCENDENTAL)


@cache
def _backward_call(
    call: EpilogueCall, leaves: tuple[str, ...], absent: tuple[str, ...]
) -> EpilogueCall:
    """`absent` results have no gradient. Zeros stand for it, or else the graph loses them.

    A tensor that no other result's gradient reaches gets none, so that an optimizer leaves it.
    """
    epilogue = call.epilogue
    present = (x.node for x in epilogue.outputs if not x.is_optional and x.name not in absent)
    reached = gradient_path(*present)
    unreached = [port.name for port in epilogue.inputs if port.node not in reached]
    if any(map(_is_steep, gradient_path(*(x.node for x in epilogue.outputs if x.name in absent)))):
        outputs = tuple(x for x in epilogue.outputs if x.name not in absent)
        epilogue = Epilogue(epilogue.inputs, outputs)
    graph = backward(epilogue)
    wanted = [GRAD + x for x in leaves if x not in unreached and GRAD + x in graph.ports]
    return call_of(graph.text, " ".join(wanted), call.activation)


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, site: tuple[DispatchKeySet, EpilogueCall], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        keyset, call = site
        training = _training(call, ctx.needs_input_grad[1:])
        forward, op = training.forward, torch.ops.cutlass._epilogue.default
        a, b, *others = tensors
        settings = forward.epilogue.text, " ".join(forward.wanted), forward.activation
        results = below_autograd(op, keyset, a, b, others, *settings)
        outputs = dict(zip((x.name for x in forward.outputs), results, strict=True))
        named = dict(zip(call.names, tensors, strict=True)) | outputs
        ctx.save_for_backward(*(named[name] for name in training.saved))
        passing = {*training.leaves, *(x.name for x in training.results)}
        passing |= {REDUCED + x.name for x in training.results}
        ctx.mark_non_differentiable(*(x for name, x in outputs.items() if name not in passing))
        ctx.set_materialize_grads(False)
        ctx.training, ctx.forms, ctx.dtype = training, [form_of(x) for x in tensors], a.dtype
        return tuple(results)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        call, needs = ctx.training.forward, ctx.needs_input_grad[1:]
        saved = dict(zip(ctx.training.saved, ctx.saved_tensors, strict=True))
        given = {x.name: g for x, g in zip(call.outputs, grads, strict=True) if g is not None}
        found = _through_epilogue(ctx, saved, given)

        gradients: list[Tensor | None] = [None] * len(needs)
        for index, product in enumerate(PRODUCT_NAMES[: call.epilogue.products], 1):
            if (grad := plus(found.get(product), given.get(product))) is None:
                continue
            grad = shared_operand(as_operand(grad, ctx.dtype), readers=needs[0] + needs[index])
            if needs[0]:
                weight = saved[call.names[index]]
                gradients[0] = left_gradient(grad, weight, ctx.forms[0], onto=gradients[0])
            if needs[index]:
                gradients[index] = right_gradient(grad, saved["a"], ctx.forms[index])
        for index, port in enumerate(call.epilogue.inputs, call.operand_count):
            # Autograd itself sums over the axes that the input was broadcast along.
            if (grad := found.get(port.name)) is not None:
                if port.kind == ROW:
                    grad = grad.reshape(*[1] * (len(ctx.forms[index][0]) - 1), grad.shape[0])
                gradients[index] = grad.unsqueeze(-1) if port.kind == COLUMN else grad
        return None, *gradients


def _through_epilogue(
    ctx: Context, saved: dict[str, Tensor], grads: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The gradients of the products and the inputs, by name."""
    training: Training = ctx.training
    seeds = {}
    for x in training.results:
        own = _seed(x, grads[x.name], saved) if x.name in grads else None
        if (seed := plus(own, grads.get(REDUCED + x.name))) is not None:
            seeds[GRAD + x.name] = seed
    if not seeds:
        return {}
    absent = tuple(x.name for x in training.results if GRAD + x.name not in seeds)
    call = _backward_call(training.forward, training.leaves, absent)
    known, device = saved | seeds, next(iter(seeds.values())).device

    # Operands whose K is 0 give the call its shape and its types.
    (a_shape, _), (b_shape, _) = ctx.forms[:2]
    a = torch.empty((*a_shape[:-1], 0), dtype=ctx.dtype, device=device)
    b = a.new_empty((*b_shape[:-2], 0, b_shape[-1]))
    # Zeros also stand for what only the gradients that are not wanted read.
    inputs = [
        known[x.name] if x.name in known else a.new_zeros((), dtype=call.dtype_of(x, a.dtype))
        for x in call.epilogue.inputs
    ]
    with without_autocast(a):
        if may_be_differentiated(*inputs):
            results = call.composed(a, b, *inputs)
        else:
            settings = call.epilogue.text, " ".join(call.wanted), call.activation
            results = torch.ops.cutlass._epilogue.default(a, b, inputs, *settings)
    return {x.name.removeprefix(GRAD): grad for x, grad in zip(call.outputs, results, strict=True)}


def _seed(output: Output, grad: Tensor, saved: dict[str, Tensor]) -> Tensor:
    """An output's gradient as the backward graph reads it. Ties share that of a maximum."""
    if grad.itemsize == 1:
        grad = grad.float()
    grad = grad.unsqueeze(-1) if output.kind == COLUMN else grad
    if output.reduction != "max":
        return grad
    terms = saved[REDUCED + output.name][None]
    axes = (-1,) if output.kind == COLUMN else tuple(range(terms.dim() - 1))
    is_largest = terms == terms.amax(axes, keepdim=True)
    return (grad.to(terms.dtype) / is_largest.sum(axes, keepdim=True) * is_largest)[0]


_record = recorder(Fused)


def recorded(keyset: DispatchKeySet, call: EpilogueCall, *tensors: Tensor) -> list[Tensor]:
    """The call's results, for a kernel on the Autograd key."""
    if is_transformed():
        return call.composed(*tensors)
    results = _record((keyset, call), *tensors)
    written = _training(call, tuple(x.requires_grad for x in tensors)).forward.outputs
    return [x for port, x in zip(written, results, strict=True) if port in call.outputs]
