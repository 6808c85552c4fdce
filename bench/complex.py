"""The cases for complex products and for matrix-vector products."""

from collections.abc import Iterator

import torch

import torch_cutlass
from torch_cutlass.cli.operands import random_matrix, random_tensor

from .cases import Case

# With the type of its parts, which sets how closely two results agree.
COMPLEX = {"complex64": (torch.complex64, "f32"), "complex128": (torch.complex128, "f64")}


def products(m: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    """A complex multiply-add is eight real operations."""
    for name, (dtype, parts) in COMPLEX.items():
        a = random_matrix(m, k, "r", dtype, device)
        b, weight = (random_matrix(k, n, order, dtype, device) for order in "rc")
        flops = 8 * m * n * k
        yield Case(f"{name} a @ b", (a, b), torch_cutlass.gemm, torch.mm, flops, parts)
        yield Case(f"{name} a @ w.mH", (a, weight), _ours_conjugated, _conjugated, flops, parts)


def _ours_conjugated(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch_cutlass.gemm(a, b.conj())


def _conjugated(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b.conj()


def gemv(batch: int, rows: int, columns: int, device: torch.device) -> Iterator[Case]:
    """FP32 matrices times a vector each, from the right and from the left."""
    matrices = random_tensor((batch, rows, columns), torch.float32, device)
    right = random_tensor((batch, columns, 1), torch.float32, device)
    left = random_tensor((batch, 1, rows), torch.float32, device)
    for label, operands in (("A @ x", (matrices, right)), ("x @ A", (left, matrices))):
        yield Case(label, operands, torch_cutlass.gemm, torch.bmm, 2 * matrices.numel(), "f32")
