"""Users' own epilogues, forward. `python -m bench.epilogues` builds their kernels, with no GPU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_cutlass
from torch_cutlass.testing.operands import random_matrix

from .cases import BF16, Case, compiled, copy_moving

# The same function compiled after cuBLAS, our GEMM alone, and a copy of as many bytes.
RIVALS = ("compile", "gemm", "bytes")


def _gate(z: Tensor, other: Tensor) -> Tensor:
    return (F.silu(z) * other).bfloat16()


def _residual(z: Tensor, residual: Tensor) -> Tensor:
    return (F.gelu(z) + residual).bfloat16()


def _two_outputs(z: Tensor) -> tuple[Tensor, Tensor]:
    return z.bfloat16(), F.silu(z).bfloat16()


def _row_sums(z: Tensor) -> tuple[Tensor, Tensor]:
    return z.bfloat16(), z.square().sum(-1)


# Each with the count of its matrix inputs.
FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {
    "SiLU x matrix": (_gate, 1),
    "GELU + residual": (_residual, 1),
    "two outputs": (_two_outputs, 0),
    "row sums": (_row_sums, 0),
}


def _after_cublas(fn: Callable[..., Any], a: Tensor, b: Tensor, *tensors: Tensor) -> Any:
    return fn((a @ b).float(), *tensors)


def _gemm_alone(a: Tensor, b: Tensor, *_: Tensor) -> Tensor:
    return torch_cutlass.gemm(a, b)


def cases(rival: str, m: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    a, b = random_matrix(m, k, "r", BF16, device), random_matrix(k, n, "c", BF16, device) / k**0.5
    for label, (fn, inputs) in FUNCTIONS.items():
        operands = (a, b, *(random_matrix(m, n, "r", BF16, device) for _ in range(inputs)))
        fused, plain = torch_cutlass.epilogue(fn), partial(_after_cublas, fn)
        if device.type == "cuda" and not fused.explain(*operands).is_built:
            raise RuntimeError(f"{label} is not built; run `python -m bench.epilogues`")
        case = partial(Case, label, operands, fused, flops=2 * m * n * k, reference=plain)
        if rival == "bytes":
            results = fused(*operands)
            tensors = (*operands, *([results] if isinstance(results, Tensor) else results))
            yield case(
                torch.neg, their_operands=[copy_moving(sum(x.nbytes for x in tensors), device)]
            )
        else:
            yield case(compiled(plain) if rival == "compile" else _gemm_alone)


def build() -> None:
    square = torch.empty(256, 256, dtype=BF16, device="meta")
    for label, (fn, inputs) in FUNCTIONS.items():
        print(label, torch_cutlass.epilogue(fn).build(square, square.T, *[square] * inputs))


if __name__ == "__main__":
    build()
