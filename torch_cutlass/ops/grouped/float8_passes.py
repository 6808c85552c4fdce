"""The forward and backward passes of FP8 experts, as one node.

It saves the tokens as they came, each choice's two products, and the transposed weights in FP8.
The products are bf16 whatever the tokens are. In 8 bits, one large product would spoil the others
of its block, even where the gate then shuts it off.

A plain gate takes the routing weights' gradient from the hidden values and their gradient. Behind a
clamped gate that errs twice as much as the recipe, so there each choice's output is saved too.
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
from .clamped_gate import CLAMPED_GATE, CLAMPED_GATE_GRAD, ClampedGate
from .derivatives import group_sums
from .experts_passes import Gate, Parameters, as_sums
from .float8_operands import QUANTIZE_CHOICES, QUANTIZE_EXPERTS, QUANTIZE_GATE, QUANTIZE_GATE_GRAD
from .grouped_gemm import GROUPED_GEMM
from .rows import COMBINE_ROWS, COMBINE_ROWS_GRAD, TAKE_ROWS
from .scaled_sums import GROUPED_SCALED_SUMS
from .sort_by_expert import Routing

_gemm, _sums, _take, _combine = map(
    shortened, (GROUPED_GEMM, GROUPED_SCALED_SUMS, TAKE_ROWS, COMBINE_ROWS)
)
_of_experts, _of_choices, _of_gate, _of_gate_grad = map(
    shortened, (QUANTIZE_EXPERTS, QUANTIZE_CHOICES, QUANTIZE_GATE, QUANTIZE_GATE_GRAD)
)
_clamped, _clamped_grad, _combine_grad = map(
    shortened, (CLAMPED_GATE, CLAMPED_GATE_GRAD, COMBINE_ROWS_GRAD)
)
_ABSENT = None, None


class Float8Gate(NamedTuple):
    """A gate between products in FP8."""

    gate: Gate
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
    bias: Tensor | None = None,
) -> Any:
    """Each group's rows by the transpose of its weight. Both are `Operand`s."""
    tensors = rows[0], weights[0].mT, offs, bias, index, rows[1], weights[1].mT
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
    form: Float8Gate,
    tokens: Tensor,
    weights: Tensor,
    given: Parameters,
    needs: Sequence[bool] = (False,) * 6,
) -> tuple[Tensor, list[Tensor | None]]:
    """The result, and what the backward pass takes for the gradients that it `needs`."""
    (gate, recipe), offs = form, routing.offs
    needs_tokens, needs_weights, needs_gate_up, _, needs_gate_up_bias, _ = needs
    first = quantized_experts(given.gate_up, recipe, STRAIGHT + TRANSPOSED * needs_tokens)
    rows = of_tokens(tokens, recipe, STRAIGHT).straight
    pre = _multiply(rows, first.straight, offs, index=routing.sources, bias=given.gate_up_bias)
    saved: list[Tensor | None] = [pre if any(needs) else None, *(first.transposed or _ABSENT)]
    del first, rows
    if isinstance(gate, ClampedGate):
        hidden = of_tokens(_clamped(pre, **gate._asdict()), recipe, STRAIGHT).straight
    else:
        hidden = _of_gate(pre, activation=gate, has_blocks=recipe == "block")
    del pre
    passes_down = needs_tokens or needs_weights or needs_gate_up or needs_gate_up_bias
    second = quantized_experts(given.down, recipe, STRAIGHT + TRANSPOSED * passes_down)
    out = _multiply(hidden, second.straight, offs, tokens.dtype, bias=given.down_bias)
    keeps_out = needs_weights and isinstance(gate, ClampedGate)
    saved += [*(second.transposed or _ABSENT), out if keeps_out else None]
    del hidden, second
    return _combine(out, routing.positions, weights), saved


def _through_clamped_gate(
    flow: Tensor,
    pre: Tensor,
    factors: Tensor,
    offs: Tensor,
    form: Float8Gate,
    needs: Sequence[bool],
) -> tuple[Any, ...]:
    """The results of `_quantize_gate_grad`, with the gradient of `pre` in bf16 for its `dots`."""
    (gate, recipe), (straight, transposed, needs_hidden) = form, needs
    assert isinstance(gate, ClampedGate)
    grad_pre, _, hidden = _clamped_grad(flow, pre, factors, **gate._asdict())
    in_order = torch.arange(flow.shape[0], dtype=torch.int32, device=flow.device)
    forms: list[Any] = [None] * 4
    ends, hidden_t, has_blocks = None, _ABSENT, recipe == "block"
    if needs_hidden:
        ends, _, _, *hidden_t = _of_choices(
            hidden, in_order, offs, has_blocks=has_blocks, straight=False
        )
    if transposed:
        ends, *forms = _of_choices(
            grad_pre, in_order, offs, has_blocks=has_blocks, straight=straight
        )
    elif straight:
        forms[:2] = of_tokens(grad_pre, recipe, STRAIGHT).straight or ()
    return ends, *forms, *hidden_t, grad_pre


def _bias_gradient(rows: Any, offs: Tensor, dtype: torch.dtype | None) -> Tensor | None:
    return None if dtype is None else group_sums([rows], offs, as_sums(dtype, rows))


def _through_sum(
    grad: Tensor,
    out: Tensor | None,
    factors: Tensor,
    sources: Tensor,
    offs: Tensor,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradient of each choice's weight, as a column, if `out` was saved; and `down_bias`'s."""
    if out is None:
        rows = bias_dtype and _take(grad, sources, factors)
        return None, _bias_gradient(rows, offs, bias_dtype)
    rows, dots = _combine_grad(grad, out, sources, factors)
    return dots.unsqueeze(1), _bias_gradient(rows, offs, bias_dtype)


class Float8Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, routing: Routing, form: Float8Gate, *tensors: Tensor) -> Tensor:
        tokens, weights, given, needs = *tensors[:2], Parameters(*tensors[2:]), ctx.needs_input_grad
        out, saved = forward_pass(routing, form, tokens, weights, given, needs[2:])
        ctx.save_for_backward(tokens if needs[4] else None, weights, *routing, *saved)
        ctx.forms = [(x.dtype, is_column_major(x.stride())) for x in (given.gate_up, given.down)]
        ctx.form, ctx.dtype = form, tokens.dtype
        ctx.bias_dtypes = [
            x.dtype if x is not None and x.requires_grad else None for x in given[2:]
        ]
        return out

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        """Ordered so that the least is alive beside the largest result, `gate_up`'s gradient."""
        if torch.is_grad_enabled():
            refuse_second_derivatives()
        tokens, weights, choices, sources, positions, offs, *saved = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # Unless the graph is retained, `del` now frees them.
        pre, gate_up_t, down_t, out = saved[0], saved[1:3], saved[3:5], saved[5]
        del saved
        needs_tokens, needs_weights, needs_gate_up, needs_down = ctx.needs_input_grad[2:6]
        (gate, recipe), passes_down = ctx.form, down_t[0] is not None
        has_blocks, inner = recipe == "block", pre.shape[1] // 2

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
        grad_tokens = grad_weights = grad_gate_up = grad_down = None
        of_biases: list[Tensor | None] = [None, None]
        if isinstance(gate, ClampedGate):
            factors = weights.flatten().index_select(0, choices).float()
            wanted = needs_tokens, needs_gate_up, needs_down
            ends, *parts, wide = _through_clamped_gate(flow, pre, factors, offs, ctx.form, wanted)
            of_biases[0] = _bias_gradient(wide, offs, ctx.bias_dtypes[0])
            del wide
            dots, of_biases[1] = _through_sum(grad, out, factors, sources, offs, ctx.bias_dtypes[1])
        else:
            ends, *parts, dots = _of_gate_grad(
                *(flow, pre, weights.flatten(), choices, offs),
                activation=gate,
                has_blocks=has_blocks,
                straight=needs_tokens,
                transposed=needs_gate_up,
                hidden=needs_down,
            )
        grad_pre, grad_pre_t, hidden_t = parts[:2], parts[2:4], parts[4:]
        del flow, pre, parts, out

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
        return None, None, grad_tokens, grad_weights, grad_gate_up, grad_down, *of_biases


record_float8_experts = single_level_apply(Float8Experts)
