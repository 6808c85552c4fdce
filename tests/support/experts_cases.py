"""The routings, references and models that the tests of experts share."""

import torch
import torch.nn.functional as F
from torch.func import functional_call

from tests.support.cases import normal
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
