"""The cases for mixtures of experts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_cutlass
from torch_cutlass.runtime.policy import why_no_float8_experts
from torch_cutlass.testing.operands import random_tensor

from .cases import BF16, Case, call_module, compiled, copy_moving, forward_and_backward

# The standard deviation of the logarithm of an expert's popularity. The busiest of 128 then gets
# about three times its even share.
SKEW = 0.5


def _seeded() -> torch.Generator:
    """A shape has one routing, whatever ran before it."""
    return torch.Generator().manual_seed(0)


def _popularity(groups: int, generator: torch.Generator) -> Tensor:
    return torch.randn(groups, generator=generator).mul(SKEW).exp()


def uneven_sizes(groups: int, rows: int) -> Tensor:
    """One group is empty. No size is rounded: in a layer's layouts PyTorch takes any."""
    generator = _seeded()
    popularity = _popularity(groups, generator)
    if groups > 1:
        popularity[groups // 2] = 0
    return torch.multinomial(popularity, rows, True, generator=generator).bincount(minlength=groups)


def ends_of(sizes: Tensor, device: torch.device) -> Tensor:
    return sizes.cumsum(0).to(device, torch.int32)


def _product(label: str, a: Tensor, b: Tensor, offs: Tensor, flops: int) -> Case:
    reference = _weight_gradient if b.dim() == 2 else None
    ours, theirs = torch_cutlass.grouped_gemm, torch._grouped_mm
    return Case(label, (a, b, offs), ours, theirs, flops, reference=reference)


def _weight_gradient(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """PyTorch does not promise to write an empty group's."""
    is_empty = offs.diff(prepend=offs.new_zeros(1)) == 0
    return torch._grouped_mm(a, b, offs).masked_fill_(is_empty[:, None, None], 0)


def training(groups: int, rows: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    shapes = (rows, k), (groups, n, k), (rows, n)
    x, weight, grad = (random_tensor(shape, BF16, device) for shape in shapes)
    offs, flops = ends_of(uneven_sizes(groups, rows), device), 2 * rows * n * k
    yield _product("forward", x, weight.mT, offs, flops)
    yield _product("input grad", grad, weight, offs, flops)
    yield _product("weight grad", grad.T, x, offs, flops)


def decode(groups: int, rows: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    x, weight = (random_tensor(shape, BF16, device) for shape in ((rows, k), (groups, n, k)))
    sizes = torch.randint(groups, (rows,), generator=_seeded()).bincount(minlength=groups)
    yield _product("forward", x, weight.mT, ends_of(sizes, device), 2 * rows * n * k)


class Permutation(torch.autograd.Function):
    """Its gradient is a gather too, where that of indexing is a sum by atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x[order]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (inverse,) = ctx.saved_tensors
        return grad[inverse], None, None


def _sorted(expert_ids: Tensor) -> tuple[Tensor, Tensor]:
    """The order of the slots by expert, and its inverse. Short keys take fewer passes to sort."""
    order = expert_ids.flatten().to(torch.int16).argsort(stable=True)
    slots = torch.arange(len(order), device=order.device)
    return order, torch.empty_like(order).scatter_(0, order, slots)


def _layer(
    gathers_back: bool, ids: Tensor, tokens: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    count, top = ids.shape
    order, inverse = _sorted(ids)
    experts = torch.arange(len(down), device=ids.device)
    offs = (ids.flatten() <= experts[:, None]).sum(1).int()
    if gathers_back:
        x = Permutation.apply(tokens[:, None].expand(-1, top, -1).flatten(0, 1), order, inverse)
    else:
        x = tokens[order // top]
    gate, up = torch._grouped_mm(x, gate_up.mT, offs).chunk(2, 1)
    y = torch._grouped_mm(F.silu(gate) * up, down.mT, offs)
    y = Permutation.apply(y, inverse, order) if gathers_back else y[inverse]
    return (y.view(count, top, -1).float() * weights[..., None]).sum(1).to(tokens.dtype)


def _routing(tokens: int, groups: int, top: int, device: torch.device) -> tuple[Tensor, Tensor]:
    generator = _seeded()
    popularity = _popularity(groups, generator).expand(tokens, groups)
    ids = torch.multinomial(popularity, top, generator=generator).to(device)
    return ids, random_tensor((tokens, top), BF16, device).softmax(1)


def _call_experts(module: torch.nn.Module, ids: Tensor, tokens: Tensor, *others: Tensor) -> Tensor:
    return call_module(module, tokens, ids, *others)


def layer(
    gathers_back: bool,
    count: int,
    groups: int,
    top: int,
    hidden: int,
    intermediate: int,
    device: torch.device,
) -> Iterator[Case]:
    """PyTorch's side moves rows by plain indexing, or with a backward pass that `gathers_back`."""
    module = torch_cutlass.nn.Experts(groups, hidden, intermediate, device=device, dtype=BF16)
    ids, weights = _routing(count, groups, top, device)
    grad, tokens = (random_tensor((count, hidden), BF16, device) for _ in range(2))
    yield Case(
        "layer",
        (grad, tokens, weights, module.gate_up_proj.detach(), module.down_proj.detach()),
        partial(forward_and_backward, partial(_call_experts, module, ids)),
        partial(forward_and_backward, partial(compiled(_layer), gathers_back, ids)),
        18 * count * top * hidden * intermediate,
        compares_memory=True,
    )


def float8_layer(
    against_ours: bool,
    count: int,
    groups: int,
    top: int,
    hidden: int,
    intermediate: int,
    device: torch.device,
) -> Iterator[Case]:
    """Beside `layer`'s compiled side, or else ours. Each step quantizes both weights."""
    (wide,) = layer(True, count, groups, top, hidden, intermediate, device)
    ids, _ = _routing(count, groups, top, device)
    for precision in ("fp8", "fp8_block"):
        module = torch_cutlass.nn.Experts(groups, hidden, intermediate, device="meta", dtype=BF16)
        torch_cutlass.convert(module, precision)
        kept = [x.detail for x in torch_cutlass.conversion_report(module).entries if x[1] == "kept"]
        yield replace(
            wide,
            label=precision,
            ours=partial(forward_and_backward, partial(_call_experts, module, ids)),
            theirs=wide.ours if against_ours else wide.theirs,
            dtype="rounded to fp8",
            refusal=next(iter(kept), None) or why_no_float8_experts(device),
        )


def rows(
    count: int, groups: int, top: int, hidden: int, _intermediate: int, device: torch.device
) -> Iterator[Case]:
    """The layer's passes over rows, each beside a kernel that streams as many bytes."""
    ids, weights = _routing(count, groups, top, device)
    order, inverse = _sorted(ids)
    index, positions, flat = order // top, inverse.view(count, top), weights.flatten()[order]
    x, y = (random_tensor((size, hidden), BF16, device) for size in (count, count * top))
    ops = torch.ops.cutlass

    def combined(y: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
        return (y[positions].float() * weights[..., None]).sum(1).to(BF16)

    def gradients(x: Tensor, y: Tensor, index: Tensor, flat: Tensor) -> tuple[Tensor, Tensor]:
        return x[index] * flat[:, None], (x[index].float() * y).sum(1)

    for label, op, operands, reference, passes in (
        ("take", ops._take_rows, (x, index), Tensor.__getitem__, 1),
        ("combine", ops._combine_rows, (y, positions, weights), combined, 1),
        ("combine grad", ops._combine_rows_grad, (x, y, index, flat), gradients, 2),
    ):
        copied = copy_moving(x.nbytes + passes * y.nbytes, device)
        yield Case(label, operands, op, torch.neg, None, "bf16", (copied,), reference)
