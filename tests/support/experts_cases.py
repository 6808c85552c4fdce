"""The routings, references and models that the tests of experts share."""

import torch
import torch.nn.functional as F
from torch.func import functional_call

from tests.support.cases import normal
from tests.support.float8_by_layer import recipe_linear
from tests.support.reference import ACTIVATIONS
from torch_cutlass import nn


def layer(experts=5, width=24, inner=16, activation="silu", dtype=torch.float64, device="cpu"):
    return nn.Experts(experts, width, inner, activation, dtype=dtype).to(device)


def routed(module, *leading, k=2):
    """Tokens, their distinct experts, and weights as a router's softmax gives them."""
    weight = module.down_proj
    tokens = normal(*leading, module.hidden_size, dtype=weight.dtype, device=weight.device)
    weights, ids = torch.randn(*leading, module.num_experts).softmax(-1).topk(k)
    wide = torch.promote_types(weight.dtype, torch.float32)
    return tokens, ids.to(weight.device), weights.to(weight.device, wide)


def as_function(module, ids):
    """Takes the tokens, the routing weights and the two parameters."""

    def function(tokens, weights, gate_up_proj, down_proj):
        parameters = {"gate_up_proj": gate_up_proj, "down_proj": down_proj}
        return functional_call(module, parameters, (tokens, ids, weights))

    return function


def _mlp(x, gate_up, down, activation):
    gate, up = F.linear(x, gate_up).chunk(2, -1)
    return F.linear(ACTIVATIONS[activation](gate) * up, down)


def token_by_token(ids, activation="silu"):
    def function(tokens, weights, gate_up, down):
        experts = list(zip(gate_up.unbind(), down.unbind(), strict=True))
        rows = []
        for t, chosen in enumerate(ids.tolist()):
            terms = [
                weights[t, j] * _mlp(tokens[t], *experts[expert], activation)
                for j, expert in enumerate(chosen)
                if 0 <= expert < len(experts)
            ]
            rows.append(sum(terms, torch.zeros_like(tokens[t])))
        return torch.stack(rows)

    return function


def expert_by_expert(ids, activation="silu"):
    """As PyTorch would run it, with its sums in FP32."""

    def function(tokens, weights, gate_up, down):
        total = torch.zeros_like(tokens, dtype=torch.promote_types(tokens.dtype, torch.float32))
        for expert, matrices in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
            t, j = torch.where(ids.to(tokens.device) == expert)
            rows = _mlp(tokens[t], *matrices, activation)
            total = total.index_add(0, t, rows.to(total.dtype) * weights[t, j, None])
        return total.to(tokens.dtype)

    return function


def step(module, tokens, ids, weights, grad):
    """The result, and the gradients of the tokens, the routing weights and both parameters."""
    tokens, weights = (x.detach().requires_grad_() for x in (tokens, weights))
    out = module(tokens, ids, weights)
    return [out.detach(), *torch.autograd.grad(out, [tokens, weights, *module.parameters()], grad)]


def in_float8(ids, recipe, gate):
    """The recipe in PyTorch's ops: each expert is two FP8 layers, with `gate(pre)` between them."""

    def function(tokens, weights, gate_up, down, *biases):
        total = torch.zeros_like(tokens, dtype=torch.float32)
        for expert in range(len(down)):
            t, j = torch.where(ids.to(tokens.device) == expert)
            first, second = [bias[expert] for bias in biases] or [None, None]
            if len(t):
                hidden = gate(recipe_linear(tokens[t], gate_up[expert], first, recipe))
                rows = recipe_linear(hidden, down[expert], second, recipe)
                total = total.index_add(0, t, rows.float() * weights[t, j, None])
        return total.to(tokens.dtype)

    return function


def errors_in_float8(module, tokens, ids, weights, grad):
    """For the result and each gradient, ours and that of `in_float8`, against FP64."""
    inputs = tokens, weights, *module.parameters()

    def run(function, inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = function(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(out.dtype))]

    def gate(pre):
        first, up = pre.chunk(2, 1)
        return ACTIVATIONS[module.activation](first) * up

    exact = run(expert_by_expert(ids, module.activation), [x.double() for x in inputs])
    theirs = run(in_float8(ids, module.cutlass_recipe, gate), inputs)
    ours = step(module, tokens, ids, weights, grad)
    return [
        [((x.double() - value).norm() / value.norm()).item() for x in pair]
        for value, *pair in zip(exact, ours, theirs, strict=True)
    ]
