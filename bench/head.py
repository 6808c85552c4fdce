"""A head and its loss, forward and backward, against the same code compiled."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_cutlass
from torch_cutlass.testing.operands import random_matrix
from torch_cutlass.testing.timing import Contender

from .cases import BF16, Case, compiled


def _in_pytorch(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def _with_gradients(loss: Contender, x: Tensor, weight: Tensor, target: Tensor) -> list[Tensor]:
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    result = loss(*leaves, target)
    return [result.detach(), *torch.autograd.grad(result, leaves)]


def training(tokens: int, classes: int, features: int, device: torch.device) -> Iterator[Case]:
    x = random_matrix(tokens, features, "r", BF16, device)
    weight = random_matrix(classes, features, "r", BF16, device) / features**0.5
    yield Case(
        "mean",
        (x, weight, torch.randint(classes, (tokens,), device=device)),
        partial(_with_gradients, torch_cutlass.linear_cross_entropy),
        partial(_with_gradients, compiled(_in_pytorch)),
        3 * 2 * tokens * classes * features,
        compares_memory=True,
    )
