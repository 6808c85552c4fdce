"""The cases for 2:4 sparsity. PyTorch multiplies by the same weight, with its zeros."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_cutlass.ops.sparse import compress_2to4, sparse_gemm
from torch_cutlass.testing.operands import pruned, random_tensor

from .cases import BF16, Case


def _sparse_linear(x: Tensor, values: Tensor, meta: Tensor) -> Tensor:
    return sparse_gemm(values, meta, x.T).T


def linear(m: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    """Of `m` tokens. Both sides count the operations of the dense product."""
    x, weight = random_tensor((m, k), BF16, device), pruned(random_tensor((n, k), BF16, device), 4)
    operands = (x, *compress_2to4(weight))
    yield Case("2:4", operands, _sparse_linear, F.linear, 2 * m * n * k, their_operands=(x, weight))
