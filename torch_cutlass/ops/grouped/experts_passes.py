"""The experts' forward and backward passes, as one node.

It saves only each choice's two products. The gate's gradient computes the hidden values again, and
takes the routing weight's gradient from them, so an expert's output is not needed either.
"""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..dense.derivatives import form_of
from ..dispatch.arithmetic import wide_dtype
from ..dispatch.autograd import Context, Gradients, single_level_apply
from ..dispatch.shortcut import shortened
from ..dispatch.storage import check_storage
from .clamped_gate import CLAMPED_GATE, CLAMPED_GATE_GRAD, ClampedGate
from .derivatives import group_sums, product_in_form
from .grouped_gate_grad import GROUPED_GATE_GRAD
from .grouped_gemm import GROUPED_GATED_GEMM_SAVING, GROUPED_GEMM
from .rows import COMBINE_ROWS, TAKE_ROWS
from .sort_by_expert import Routing

# An activation's name stands for `act(gate) * up` on two halves, which the GEMMs' epilogues have.
Gate: TypeAlias = str | ClampedGate

_gemm, _gated_saving, _gate_grad, _clamped, _clamped_grad, _take, _combine = map(
    shortened,
    (
        *(GROUPED_GEMM, GROUPED_GATED_GEMM_SAVING, GROUPED_GATE_GRAD),
        *(CLAMPED_GATE, CLAMPED_GATE_GRAD, TAKE_ROWS, COMBINE_ROWS),
    ),
)


class Parameters(NamedTuple):
    # (G, 2I, H) and (G, H, I), with any strides.
    gate_up: Tensor
    down: Tensor
    # Only beside a ClampedGate.
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def cast(self, dtype: torch.dtype) -> "Parameters":
        return Parameters._make(x if x is None or x.dtype == dtype else x.to(dtype) for x in self)


def _hidden(
    tokens: Tensor, parameters: Parameters, routing: Routing, gate: Gate, saves: bool
) -> tuple[Tensor, ...]:
    """A row for each choice, and then the products if it `saves` them."""
    weight, bias, offs = parameters.gate_up.mT, parameters.gate_up_bias, routing.offs
    if isinstance(gate, ClampedGate):
        pre = _gemm(tokens, weight, offs, bias, routing.sources)
        hidden = _clamped(pre, **gate._asdict())
        return (hidden, pre) if saves else (hidden,)
    b_gate, b_up = weight.split(2 * [weight.shape[2] // 2], 2)
    tensors = tokens, b_gate, offs, None, routing.sources, None, None, b_up
    if saves:
        return tuple(_gated_saving(*tensors, activation=gate))
    return (_gemm(*tensors, activation=gate),)


def forward_pass(
    tokens: Tensor,
    weights: Tensor,
    parameters: Parameters,
    routing: Routing,
    gate: Gate,
    saves: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """The result, and what the backward pass needs if it `saves`."""
    hidden, *products = _hidden(tokens, parameters, routing, gate, saves)
    rows = _gemm(hidden, parameters.down.mT, routing.offs, parameters.down_bias)
    del hidden
    return _combine(rows, routing.positions, weights), products


class Experts(torch.autograd.Function):
    """The parameters may be wider than the tokens. Their gradients then leave the GEMMs as wide."""

    @staticmethod
    def forward(
        ctx: Context, routing: Routing, gate: Gate, tokens: Tensor, weights: Tensor, *given: Tensor
    ) -> Tensor:
        parameters = Parameters(*given).cast(tokens.dtype)
        out, products = forward_pass(tokens, weights, parameters, routing, gate, saves=True)
        # Unless they were cast, the parameters as given are the same tensors.
        ctx.save_for_backward(tokens, weights, *routing, *parameters, *given, *products)
        ctx.gate = gate
        return out

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        """Ordered so that the least is alive beside the largest result, `gate_up`'s gradient."""
        tokens, weights, *saved = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # Unless the graph is retained, `del` now frees them.
        routing, parameters = Routing(*saved[:4]), Parameters(*saved[4:8])
        given, products = Parameters(*saved[8:12]), saved[12:]
        del saved
        needs_tokens, needs_weights, *needs = ctx.needs_input_grad[2:]
        needs_gate_up, needs_down, needs_gate_up_bias, needs_down_bias = needs
        (choices, sources, positions, offs), gate = routing, ctx.gate
        if torch.is_grad_enabled():  # A second derivative must see where these came from.
            parameters = given.cast(tokens.dtype)
            _, *products = _hidden(tokens, parameters, routing, gate, saves=True)

        check_storage("nn.Experts", weights=weights)
        wide = wide_dtype(tokens.dtype)
        row_weights = weights.flatten().index_select(0, choices).to(wide)
        rows = _take(grad, sources)
        if isinstance(gate, ClampedGate):
            grad_pre, dots, hidden = _clamped_grad(
                _gemm(rows, parameters.down, offs), *products, row_weights, **gate._asdict()
            )
        else:
            operands = rows, parameters.down, offs, *products, row_weights
            grad_pre, dots, hidden = _gate_grad(*operands, activation=gate)
            del operands
        del products

        grad_tokens = grad_weights = grad_gate_up = grad_down = None
        grad_gate_up_bias = grad_down_bias = None
        if needs_weights:
            dots = dots.unsqueeze(1)
            if (bias := parameters.down_bias) is not None:
                dots = dots + _gemm(rows, bias.unsqueeze(2), offs, out_dtype=wide)
            grad_weights = _take(dots, positions.flatten()).view(positions.shape).to(weights.dtype)
        if needs_down:
            grad_down = _gradient(given.down, rows, hidden, offs)
        if needs_down_bias and given.down_bias is not None:
            factors, dtype = row_weights.to(rows.dtype).unsqueeze(0), given.down_bias.dtype
            grad_down_bias = _gemm(factors, rows, offs, out_dtype=as_sums(dtype, rows)).squeeze(1)
        del rows, hidden

        if needs_tokens:
            grad_tokens = _combine(_gemm(grad_pre, parameters.gate_up, offs), positions)
        del parameters
        if needs_gate_up_bias and given.gate_up_bias is not None:
            dtype = as_sums(given.gate_up_bias.dtype, grad_pre)
            grad_gate_up_bias = group_sums([grad_pre], offs, dtype)
        if needs_gate_up:
            grad_gate_up = _gradient(given.gate_up, grad_pre, _take(tokens, sources), offs)
        grads = grad_gate_up, grad_down, grad_gate_up_bias, grad_down_bias
        return None, None, grad_tokens, grad_weights, *grads


def as_sums(dtype: torch.dtype, operand: Tensor) -> torch.dtype:
    """The type in which a GEMM gives the gradient of a parameter of `dtype`."""
    return dtype if dtype == torch.float32 else operand.dtype


def _gradient(weight: Tensor, grad: Tensor, x: Tensor, offs: Tensor) -> Tensor:
    return product_in_form(grad.t(), x, offs, form_of(weight), as_sums(weight.dtype, x))


record_experts = single_level_apply(Experts)
