"""Checks a residual block in each precision against FP64.

Its error may be twice that of a peer: the plain block in bf16, with its layers' operands rounded
here as the precision says.
"""

from copy import deepcopy
from functools import partial
from math import gcd

import torch
import torch.nn.functional as F

import torch_cutlass

TRAINING = ("bf16", "fp8", "fp8_block")
PRECISIONS = (*TRAINING, "fp8_inference", "fp8_block_inference", "int8", "int4")
LARGEST = 448


def through_fp8(x, rows=1, columns=None):
    """Rounded to e4m3, with a scale for each block of this shape. By default, that is a row."""
    flat = x.flatten(0, -2).float()
    m, k = flat.shape
    columns = columns or k
    padded = F.pad(flat, (0, -k % columns, 0, -m % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-30) / LARGEST
    rounded = (blocks / scales).to(torch.float8_e4m3fn).float() * scales
    return rounded.reshape(padded.shape)[:m, :k].reshape(x.shape).to(x.dtype)


def through_integers(weight, bits, group_size):
    groups = weight.float().unflatten(1, (-1, group_size))
    low, high = groups.aminmax(dim=2, keepdim=True)
    step = (high - low) / (2**bits - 1)
    return ((groups / step).round() * step).flatten(1).to(weight.dtype)


class RoundedProduct(torch.autograd.Function):
    """`x @ weight.T` and its gradients, each from operands that are scaled along its sum."""

    @staticmethod
    def forward(ctx, x, weight, block):
        ctx.save_for_backward(x, weight)
        ctx.block = block
        return through_fp8(x, 1, block) @ through_fp8(weight, block or 1, block).T

    @staticmethod
    def backward(ctx, grad):
        (x, weight), block = ctx.saved_tensors, ctx.block
        grad_x = through_fp8(grad, 1, block) @ through_fp8(weight.T, block or 1, block).T
        left, right = (through_fp8(each.flatten(0, -2).T, 1, block) for each in (grad, x))
        return grad_x, left @ right.T, None


def linears(module):
    return {name: x for name, x in module.named_modules() if isinstance(x, torch.nn.Linear)}


def ours_and_peer(module, precision):
    ours, peer = deepcopy(module), deepcopy(module)
    if precision.startswith("int"):
        for name, layer in linears(peer).items():
            form = {"bits": int(precision[3:]), "group_size": gcd(layer.in_features, 128)}
            ours.set_submodule(name, torch_cutlass.nn.Int4Linear.from_linear(layer, **form))
            layer.weight.data = through_integers(layer.weight.data, **form)
        return ours, peer
    if precision == "bf16":
        torch_cutlass.convert(ours, replace_all=True)
    else:
        torch_cutlass.convert(ours, precision)
        block = 128 if "block" in precision else None
        for layer in linears(peer).values():
            layer.forward = partial(lambda w, x: RoundedProduct.apply(x, w, block), layer.weight)
    taken = torch_cutlass.conversion_report(ours).names(
        "replaced" if precision == "bf16" else "fp8"
    )
    assert set(taken) == set(linears(module)), taken
    return ours, peer


def results(module, x, grad, backward):
    """Lists of matrices. The residual is taken off, as it would hide the layers' errors."""
    x = x.detach().requires_grad_(backward)
    with torch.set_grad_enabled(backward):
        out = module(x)
    found = {"result": [out.double() - x.double()]}
    if backward:
        weights = [layer.weight for layer in linears(module).values()]
        grad_x, *grads = torch.autograd.grad(out, [x, *weights], grad)
        found |= {"input's gradient": [grad_x.double() - grad], "weights' gradients": grads}
    return {key: [y.detach().cpu().double() for y in each] for key, each in found.items()}


def error(actual, exact):
    """The mean of the rows' relative errors, so that one huge token does not hide the others."""
    errors = [
        (a - b).norm(dim=-1) / b.norm(dim=-1).clamp(min=1e-30)
        for a, b in zip(actual, exact, strict=True)
    ]
    return torch.cat([x.flatten() for x in errors]).mean().item()


def check(block, device):
    """Prints every error before it fails for any."""
    exact = results(
        deepcopy(block.module).double(), block.input.double(), block.grad.double(), True
    )
    module, tensors = deepcopy(block.module).to(device), [x.to(device) for x in block[2:]]
    failed = []
    for precision in PRECISIONS:
        pair = ours_and_peer(module, precision)
        ours, peer = (results(each, *tensors, precision in TRAINING) for each in pair)
        for part in ours:
            found, allowed = error(ours[part], exact[part]), error(peer[part], exact[part])
            line = f"{block.name:<10}{precision:<21}{part:<20}{found:.4f}, peer {allowed:.4f}"
            print(line)
            if not found <= 2 * allowed < 1:
                failed.append(line)
    assert not failed, failed
