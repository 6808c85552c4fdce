"""The cases for complex products and for matrix-vector products."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import torch_cutlass
from torch_cutlass.testing.operands import random_matrix, random_tensor

from .cases import Case

# With the type of its parts, which sets how closely two results agree.
COMPLEX = {"complex64": (torch.complex64, "f32"), "complex128": (torch.complex128, "f64")}


def products(m: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    """A complex multiply-add is eight real operations."""
    for name, (dtype, parts) in COMPLEX.items():
        a = random_matrix(m, k, "r", dtype, device)
        b, weight = (random_matrix(k, n, order, dtype, device) for order in "rc")
        for label, right, is_conjugate in (("a @ b", b, False), ("a @ w.mH", weight, True)):
            ours, theirs = (
                partial(_in_parts, each, is_conjugate) for each in (torch_cutlass.gemm, torch.mm)
            )
            yield Case(f"{name} {label}", (a, right), ours, theirs, 8 * m * n * k, parts)


def _in_parts(multiply: Callable[..., Tensor], is_conjugate: bool, a: Tensor, b: Tensor) -> Tensor:
    """Results are compared as real numbers."""
    return torch.view_as_real(multiply(a, b.conj() if is_conjugate else b))


def gemv(batch: int, rows: int, columns: int, device: torch.device) -> Iterator[Case]:
    """FP32 matrices times a vector each, from the right and from the left."""
    matrices = random_tensor((batch, rows, columns), torch.float32, device)
    right = random_tensor((batch, columns, 1), torch.float32, device)
    left = random_tensor((batch, 1, rows), torch.float32, device)
    for label, operands in (("A @ x", (matrices, right)), ("x @ A", (left, matrices))):
        yield Case(label, operands, torch_cutlass.gemm, torch.bmm, 2 * matrices.numel(), "f32")
