"""Muon's Newton-Schulz step, which turns a gradient into a nearly orthogonal update.

Two of its three products are symmetric, so `syrk` computes half of each.
"""

import argparse
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_cutlass import gemm, syrk

# Muon's polynomial p * s + q * s^3 + r * s^5, which drives each singular value s towards 1.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
STEPS = 5


def newton_schulz_step(x: Tensor) -> Tensor:
    p, q, r = COEFFICIENTS
    gram = syrk(x)
    # `gram` is symmetric, so its square is a syrk too.
    polynomial = syrk(gram, gram, alpha=r, beta=q)
    return gemm(polynomial, x, c=x, beta=p)


def orthogonalise(gradient: Tensor, steps: int = STEPS) -> Tensor:
    """Takes a batch of matrices too, and works in bf16."""
    if gradient.shape[-2] > gradient.shape[-1]:  # The smaller Gram matrix is cheaper.
        return orthogonalise(gradient.mT, steps).mT
    norm = torch.linalg.matrix_norm(gradient.float(), keepdim=True)
    x = (gradient / norm.clamp(min=1e-7)).bfloat16()
    for _ in range(steps):
        x = newton_schulz_step(x)
    return x


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--columns", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=STEPS)
    options = parser.parse_args(arguments)
    if min(options.rows, options.columns) < 1:
        parser.error("--rows and --columns must be positive")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    gradient = torch.randn(options.rows, options.columns, device=device)
    update = orthogonalise(gradient, options.steps)
    for name, matrix in (("gradient", gradient / gradient.norm()), ("update", update)):
        values = torch.linalg.svdvals(matrix.float().cpu())
        print(f"{name}: singular values from {values.min():.3f} to {values.max():.3f}")


if __name__ == "__main__":
    main()
