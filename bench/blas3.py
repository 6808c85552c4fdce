"""The cases for BLAS 3. Their FLOPs are those of the whole product, as the other side does it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_cutlass.ops import blas3
from torch_cutlass.testing.operands import random_matrix

from .cases import BF16, Case


def _gram(x: Tensor) -> Tensor:
    return x @ x.T


def syrk(m: int, k: int, device: torch.device) -> Iterator[Case]:
    yield Case("syrk", (random_matrix(m, k, "r", BF16, device),), blas3.syrk, _gram, 2 * m * m * k)
