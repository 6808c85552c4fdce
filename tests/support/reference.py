"""What each op computes, in PyTorch's own ops, with no code of its CPU kernel.

Each function has its op's name and arguments, and computes in the dtype that it is given. So the
tests can differentiate it, map it and count its FLOPs.
"""

from functools import partial
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F

from torch_cutlass import decompress_2to4, unpack_weight
from torch_cutlass.testing.reference import dequantized, scaled_product, spread, wide

ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu2": lambda x: F.relu(x).square(),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
# These keep their dtypes, which say what they hold.
_STORED = ("offs", "index", "meta")


def of(op):
    """It returns a tuple, and ignores how a result is rounded."""

    def function(*args, out_dtype=None, fast_accum=False, **kwargs):
        return as_tuple(globals()[op.lstrip("_")](*args, **kwargs))

    return function


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def widened(arguments):
    """The tensors on the CPU, and those that hold values in FP64 or complex128."""

    def widen(name, x):
        is_packed = name == "weight" and "scales" in arguments
        return x.cpu() if name in _STORED or is_packed or x.dtype == torch.bool else wide(x)

    return {n: widen(n, x) if isinstance(x, torch.Tensor) else x for n, x in arguments.items()}


def exact(op, arguments):
    return of(op)(**widened(arguments))


def activated(x, activation):
    return ACTIVATIONS[activation](x) if activation else x


def _finished(product, bias=None, c=None, alpha=1, beta=1, activation=None):
    total = alpha * product if c is None or beta == 0 else alpha * product + beta * c
    return activated(total if bias is None else total + bias, activation)


def gemm(a, b, bias=None, c=None, **scalars):
    return _finished(a @ b, bias, c, **scalars)


def gemm_saving(*tensors, activation=None, **others):
    pre = gemm(*tensors, **others)
    return activated(pre, activation), pre


def summed_gemm(a, b):
    return (a @ b).sum(0)


def linear(x, weight, bias=None, activation=None):
    return gemm(x, weight.t(), bias, activation=activation)


def _gated(gate, up, activation):
    return activated(gate, activation) * up, gate, up


def gated_gemm_saving(a, b_gate, b_up, bias_gate=None, bias_up=None, activation="silu"):
    pairs = (b_gate, bias_gate), (b_up, bias_up)
    return _gated(*(a @ b if bias is None else a @ b + bias for b, bias in pairs), activation)


def gated_gemm(*tensors, **others):
    return gated_gemm_saving(*tensors, **others)[0]


def slope(x, activation):
    if activation == "silu":  # PyTorch's own has no forward derivative.
        return x.sigmoid() + F.silu(x) * (-x).sigmoid()
    return torch.func.grad(lambda x: activated(x, activation).sum())(x)


def activation_grad(a, b, pre, activation):
    return a @ b * slope(pre, activation)


def activation_bias_grad(*tensors, **others):
    grad = activation_grad(*tensors, **others)
    return grad, grad[None].flatten(0, -2).sum(0)


def _through_gate(grad, gate, up, activation):
    return grad * up * slope(gate, activation), grad * activated(gate, activation)


def gate_grad(a, b, gate, up, activation):
    return _through_gate(a @ b, gate, up, activation)


def recomputing_gate_grad(a, b, gate, up, activation):
    return *gate_grad(a, b, gate, up, activation), activated(gate, activation) * up


def mlp(x, up_weight, up_bias, down_weight, down_bias, activation):
    return linear(linear(x, up_weight, up_bias, activation), down_weight, down_bias)


def gated_mlp(x, gate_weight, up_weight, down_weight, activation):
    return linear(gated_gemm(x, gate_weight.T, up_weight.T, activation=activation), down_weight)


realign = torch.clone


def scaled_gemm(a, b, scale_a, scale_b, bias=None, activation=None):
    return _finished(scaled_product(a, b, scale_a, scale_b), bias, activation=activation)


def _unpacked(weight, scales, zeros, k):
    zeros = 8 * (weight.dtype == torch.uint8) if zeros is None else zeros
    return dequantized(unpack_weight(weight, k).double(), scales, zeros)


def mixed_gemm(a, weight, scales, zeros=None, bias=None):
    return gemm(a, _unpacked(weight, scales, zeros, a.shape[-1]), bias)


def mixed_grad(grad, weight, scales, zeros, k):
    return grad @ _unpacked(weight, scales, zeros, k).T


def sparse_gemm(values, meta, b, bias):
    return decompress_2to4(values.bfloat16(), meta, len(b)).double() @ b + bias[:, None]


def group_bounds(offs, extent):
    """0, and each group's end, which is held between the one before it and the extent."""
    ends = offs if isinstance(offs, list) else offs.tolist()
    return list(accumulate(ends, lambda last, end: min(max(last, end), extent), initial=0))


def taken(a, index):
    """An index that is out of range takes a row of zeros."""
    return F.pad(a, (0, 0, 0, 1))[index.where((index >= 0) & (index < len(a)), len(a))]


def grouped_gemm(
    a, b, offs, bias=None, index=None, scale_a=None, scale_b=None, b_up=None, activation=None
):
    """`offs` may be a list. Scales have all their axes."""
    if b_up is not None:
        return grouped_gated_gemm_saving(a, b, offs, b_up, index, activation)[0]
    if scale_a is not None:
        a, b = a * spread(scale_a, a.shape), b * spread(scale_b, b.shape)
    if offs is not None and a.dim() == 3:  # A ragged N.
        return grouped_gemm(b.mT, a.mT, offs, activation=activation).mT
    a = a if index is None else taken(a, index)
    if offs is None:
        out = a @ b
    elif b.dim() == 2:  # A ragged K. The empty product at the end is for a call with no groups.
        spans = [*pairwise(group_bounds(offs, len(b))), (0, 0)]
        out = torch.stack([a[:, start:end] @ b[start:end] for start, end in spans])[:-1]
    else:
        bounds, rows = group_bounds(offs, len(a)), [None] * len(b) if bias is None else bias
        groups = zip(pairwise(bounds), b, rows, strict=True)
        parts = [gemm(a[start:end], *others) for (start, end), *others in groups]
        out, bias = torch.cat([*parts, a.new_zeros(len(a) - bounds[-1], b.shape[2])]), None
    return activated(out if bias is None else out + bias[:, None], activation)


def grouped_gemm_saving(activation=None, **tensors):
    pre = grouped_gemm(**tensors)
    return activated(pre, activation), pre


def grouped_gated_gemm_saving(a, b, offs, b_up, index=None, activation=None):
    gate, up = (grouped_gemm(a, weight, offs, index=index) for weight in (b, b_up))
    return _gated(gate, up, activation or "silu")


def grouped_gate_grad(grad, b, offs, gate, up, weights, activation):
    in_group = torch.arange(len(grad), device=grad.device) < group_bounds(offs, len(grad))[-1]
    flow, scale = grouped_gemm(grad, b, offs), (weights * in_group)[:, None]
    hidden = activated(gate, activation) * up
    joined = torch.cat(_through_gate(flow * scale, gate, up, activation), 1)
    return joined, (flow * hidden).sum(1), hidden * scale


def _gate_and_up(pre, is_interleaved):
    return (pre[..., ::2], pre[..., 1::2]) if is_interleaved else pre.tensor_split(2, -1)


def clamped_gate(pre, alpha, limit, offset, is_interleaved):
    gate, up = _gate_and_up(pre, is_interleaved)
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + offset) * (gate * torch.sigmoid(gate * alpha))


def clamped_gate_grad(grad, pre, weights, *form, **named):
    hidden, backward = torch.func.vjp(lambda x: clamped_gate(x, *form, **named), pre)
    return *backward(grad * weights[:, None]), (grad * hidden).sum(1), hidden * weights[:, None]


def syr2k(a, b, c=None, hermitian=False, **scalars):
    pairs = [(a, a)] if b is None else [(a, b), (b, a)]
    return _finished(sum(x @ (y.mH if hermitian else y.mT) for x, y in pairs), c=c, **scalars)


def syrk(a, c=None, **others):
    return syr2k(a, None, c, **others)


def square_of(op, a, upper=False, hermitian=False, unit_diagonal=False):
    """The matrix that symm or trmm takes one triangle of `a` for."""
    columns = torch.arange(a.shape[-1], device=a.device)
    rows = columns[:, None]
    other = 0 if op == "trmm" else a.mH if hermitian else a.mT
    diagonal = 1 if unit_diagonal else (a + a.conj()) / 2 if hermitian else a
    whole = torch.where(rows < columns if upper else rows > columns, a, other)
    return torch.where(rows == columns, diagonal, whole)


def _square_product(op, a, b, left=True, **flags):
    return square_of(op, a, **flags) @ b if left else b @ square_of(op, a, **flags)


symm, trmm = partial(_square_product, "symm"), partial(_square_product, "trmm")
