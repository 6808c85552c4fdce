"""The forward and backward passes of FP8 experts, as one node.

It saves the tokens as they came, each choice's two products in 8 bits, and the transposed weights
in FP8. What the gate reads is bf16 whatever the tokens are, since it is quantized at once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, bfloat16

from ..dense.derivatives import is_column_major
from ..dispatch.autograd import Context, Gradients, single_level_apply
from ..dispatch.shortcut import shortened
from ..dispatch.storage import check_storage
from ..float8.nodes import refuse_second_derivatives
from ..float8.operands import STRAIGHT, TRANSPOSED, Forms, of_tokens
from ..float8.weights import quantized_weights, saved_weights
from .float8_operands import QUANTIZE_CHOICES, QUANTIZE_EXPERTS, QUANTIZE_GATE, QUANTIZE_GATE_GRAD
from .grouped_gemm import GROUPED_GEMM
from .rows import COMBINE_ROWS, TAKE_ROWS
from .scaled_sums import GROUPED_SCALED_SUMS
from .sort_by_expert import Routing

_gemm, _sums, _take, _combine = map(
    shortened, (GROUPED_GEMM, GROUPED_SCALED_SUMS, TAKE_ROWS, COMBINE_ROWS)
)
_of_experts, _of_choices, _of_gate, _of_gate_grad = map(
    shortened, (QUANTIZE_EXPERTS, QUANTIZE_CHOICES, QUANTIZE_GATE, QUANTIZE_GATE_GRAD)
)
_ABSENT = None, None


class Float8Gate(NamedTuple):
    """`act(gate) * up` on two halves, between products in FP8."""

    activation: str
    recipe: str


def quantized_experts(weights: Tensor, recipe: str, wanted: int) -> Forms:
    """Of a stack of (N, K) weights. Called below autograd."""
    return quantized_weights([weights], recipe, wanted, of_stack)


def of_stack(stacks: Sequence[Tensor], recipe: str, wanted: int) -> Forms:
    (weights,) = stacks
    wants = [bool(wanted & STRAIGHT), bool(wanted & TRANSPOSED)]
    # The kernel reads along rows, and treats both forms alike.
    order = -1 if is_column_major(weights.stride()) else 1
    straight, transposed = wants[::order]
    parts = _of_experts(
        weights if order > 0 else weights.mT,
        has_blocks=recipe == "block",
        straight=straight,
        transposed=transposed,
    )
    first, second = [parts[:2], parts[2:]][::order]
    return Forms(first if wants[0] else None, second if wants[1] else None)


def _multiply(
    rows: Any,
    weights: Any,
    offs: Tensor,
    dtype: torch.dtype = bfloat16,
    index: Tensor | None = None,
) -> Any:
    """Each group's rows by the transpose of its weight. Both are `Operand`s."""
    tensors = rows[0], weights[0].mT, offs, None, index, rows[1], weights[1].mT
    return _gemm(*tensors) if dtype is bfloat16 else _gemm(*tensors, out_dtype=dtype)


def _back(
    grads: Any, saved: Any, recipe: str, k: int, offs: Tensor, *others: Any, **named: Any
) -> Any:
    """The gradient of a product's input, which has `k` features, from its saved weights."""
    weights = saved_weights(saved, recipe, k, grads[0], offs.shape)
    return _multiply(grads, weights, offs, *others, **named)


def _gradient(form: tuple[torch.dtype, bool], grads_t: Any, rows_t: Any, ends: Tensor) -> Any:
    """A weight's, in its dtype. `form` also says if it is column-major, which autograd keeps."""
    dtype, is_turned = form
    a, b = (rows_t, grads_t) if is_turned else (grads_t, rows_t)
    sums = _sums(a[0], b[0], ends, a[1], b[1], out_dtype=dtype)
    return sums.mT if is_turned else sums


def forward_pass(
    routing: Routing,
    gate: Float8Gate,
    tokens: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    needs: tuple[bool, ...] = (False,) * 4,
) -> tuple[Tensor, list[Tensor | None]]:
    """The result, and what the backward pass takes for the gradients that it `needs`."""
    (activation, recipe), (needs_tokens, needs_weights, needs_gate_up, _) = gate, needs
    first = quantized_experts(gate_up, recipe, STRAIGHT + TRANSPOSED * needs_tokens)
    rows = of_tokens(tokens, recipe, STRAIGHT).straight
    pre = _multiply(rows, first.straight, routing.offs, index=routing.sources)
    saved: list[Tensor | None] = [*(first.transposed or _ABSENT)]
    del first, rows
    *hidden, products, scales = _of_gate(
        pre, activation=activation, has_blocks=recipe == "block", saves=any(needs)
    )
    del pre
    passes_down = needs_tokens or needs_weights or needs_gate_up
    second = quantized_experts(down, recipe, STRAIGHT + TRANSPOSED * passes_down)
    out = _multiply(hidden, second.straight, routing.offs, tokens.dtype)
    saved += [*(second.transposed or _ABSENT), products, scales]
    del hidden, second
    return _combine(out, routing.positions, weights), saved


class Float8Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, routing: Routing, gate: Float8Gate, *tensors: Tensor) -> Tensor:
        tokens, weights, gate_up, down = tensors
        needs = ctx.needs_input_grad[2:]
        out, saved = forward_pass(routing, gate, tokens, weights, gate_up, down, needs)
        ctx.save_for_backward(tokens if needs[2] else None, weights, *routing, *saved)
        ctx.forms = [(x.dtype, is_column_major(x.stride())) for x in (gate_up, down)]
        ctx.gate, ctx.dtype = gate, tokens.dtype
        return out

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        """Ordered so that the least is alive beside the largest result, `gate_up`'s gradient."""
        if torch.is_grad_enabled():
            refuse_second_derivatives()
        tokens, weights, choices, sources, positions, offs, *saved = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # Unless the graph is retained, `del` now frees them.
        gate_up_t, down_t, products = saved[:2], saved[2:4], saved[4:]
        del saved
        needs_tokens, needs_weights, needs_gate_up, needs_down = ctx.needs_input_grad[2:]
        (activation, recipe), passes_down = ctx.gate, down_t[0] is not None
        has_blocks, inner = recipe == "block", products[0].shape[1] // 2

        # With block scales one read of the gathered rows gives both forms.
        is_gathered = has_blocks and needs_down and passes_down
        parts = needs_down and _of_choices(
            grad, sources, offs, has_blocks=has_blocks, straight=is_gathered
        )
        rows, grads_t = None, parts and parts[3:]
        if passes_down:
            rows = parts[1:3] if is_gathered else of_tokens(grad, recipe, STRAIGHT).straight
            flow = _back(rows, down_t, recipe, inner, offs, index=None if is_gathered else sources)
        else:
            flow = grad.new_zeros((sources.shape[0], inner), dtype=bfloat16)
        del parts, rows, down_t

        check_storage("nn.Experts", weights=weights)
        ends, *parts, dots = _of_gate_grad(
            *(flow, *products, weights.flatten(), choices, offs),
            activation=activation,
            has_blocks=has_blocks,
            straight=needs_tokens,
            transposed=needs_gate_up,
            hidden=needs_down,
        )
        grad_pre, grad_pre_t, hidden_t = parts[:2], parts[2:4], parts[4:]
        del flow, products, parts

        grad_tokens = grad_weights = grad_gate_up = grad_down = None
        if needs_weights:
            terms = _take(dots, positions.flatten()).unflatten(0, positions.shape)
            grad_weights = terms.sum(2).to(weights.dtype)
        if needs_down:
            grad_down = _gradient(ctx.forms[1], grads_t, hidden_t, ends)
        del grads_t, hidden_t
        if needs_tokens:
            grad_tokens = _combine(
                _back(grad_pre, gate_up_t, recipe, grad.shape[1], offs, ctx.dtype), positions
            )
        del grad_pre, gate_up_t
        if needs_gate_up:
            tokens_t = _of_choices(tokens, sources, offs, has_blocks=has_blocks, straight=False)[3:]
            grad_gate_up = _gradient(ctx.forms[0], grad_pre_t, tokens_t, ends)
        return None, None, grad_tokens, grad_weights, grad_gate_up, grad_down


record_float8_experts = single_level_apply(Float8Experts)
