"""Tensors and models on a mesh."""

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from tests.support.cases import normal
from torch_cutlass import (
    nn,
)


def spread(mesh, x, *placements):
    """Every rank has made the same `x`, so nothing is sent."""
    return distribute_tensor(x, mesh, placements, src_data_rank=None)


def whole(tensors):
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors]


def doubles(mesh, *shape):
    return normal(*shape, dtype=torch.float64, device=mesh.device_type)


def blocks(mesh):
    layers = nn.Linear(8, 12, activation="gelu"), nn.Linear(12, 8), nn.MLP(8, 12), nn.GatedMLP(8, 6)
    return torch.nn.Sequential(*layers).to(mesh.device_type, torch.float64)


def step(model, x):
    """The result, then the gradients of `x` and of the parameters."""
    x = x.detach().requires_grad_()
    out = model(x)
    return whole([out, *torch.autograd.grad(out.sin().sum(), [x, *model.parameters()])])
