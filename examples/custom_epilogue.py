"""Fits a layer whose bias, squared ReLU, residual and row norms are fused into its product."""

import argparse
from collections.abc import Sequence

import torch
from torch import Tensor

import torch_cutlass


@torch_cutlass.epilogue
def block(z: Tensor, bias: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    y = torch.relu(z + bias) ** 2 + residual
    return y.to(residual.dtype), y.square().mean(-1).sqrt()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", action="store_true", help="compile the kernels first")
    arguments = parser.parse_args(argv)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    x = torch.randn(512, 128, device=device, dtype=torch.bfloat16)
    weight = (torch.randn(128, 128, device=device) / 16).requires_grad_()
    bias = torch.zeros(128, device=device, requires_grad=True)

    if arguments.build:
        block.build(x, weight.bfloat16().T, bias, x)
    print(block.explain(x, weight.bfloat16().T, bias, x, gpu="H100" if device == "cpu" else None))

    optimizer = torch.optim.SGD([weight, bias], lr=1.0)
    for step in range(21):
        _, norms = block(x, weight.bfloat16().T, bias, x)
        loss = (norms - 2).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
