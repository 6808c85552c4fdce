"""A linear layer of each FP8 recipe, in PyTorch's own ops."""

import torch

# The rows and columns that share a scale: in tokens and gradients, and in the weight.
BLOCKS = {"row": ((1, 1 << 30), (1, 1 << 30)), "block": ((1, 128), (128, 128))}


def _rounded(x, block):
    def of_block(y):
        scale = (y.abs().amax((0, 1) if block[0] > 1 else 1, keepdim=True) / 448).clamp(2.0**-126)
        return (y / scale).to(torch.float8_e4m3fn).double() * scale

    bands = x.float().split(block[0]) if block[0] > 1 else [x.float()]
    return torch.cat([torch.cat([*map(of_block, y.split(block[1], 1))], 1) for y in bands])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, recipe):
        ctx.save_for_backward(x, weight)
        ctx.blocks = tokens, weights = BLOCKS[recipe]
        return _rounded(x, tokens) @ _rounded(weight, weights).T

    @staticmethod
    def backward(ctx, grad):
        (x, weight), (tokens, weights) = ctx.saved_tensors, ctx.blocks
        of_x = _rounded(grad, tokens) @ _rounded(weight.T, weights).T
        return of_x, _rounded(grad.T, tokens) @ _rounded(x.T, tokens).T, None


def recipe_linear(x, weight, bias, recipe):
    out = _Product.apply(x.flatten(0, -2), weight, recipe).unflatten(0, x.shape[:-1])
    return (out if bias is None else out + bias).to(x.dtype)
