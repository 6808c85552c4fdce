"""One comparison, and the parts that several suites build theirs from."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_cutlass.testing.operands import random_tensor
from torch_cutlass.testing.timing import Contender

BF16 = torch.bfloat16


@dataclass(frozen=True)
class Case:
    label: str
    operands: Sequence[Tensor]
    ours: Contender
    theirs: Contender
    flops: int | None
    # Names how closely the results must agree.
    dtype: str = "bf16"
    # If they are not ours. Each side then has enough copies of its own to keep the L2 cold.
    their_operands: Sequence[Tensor] = ()
    # Gives the right result from our operands, where the other side does other work.
    reference: Contender | None = None
    # Why the other side cannot run this case.
    refusal: str | None = None
    compares_memory: bool = False

    def expected(self) -> object:
        if self.reference:
            return self.reference(*self.operands)
        return self.theirs(*(self.their_operands or self.operands))


def refusal_of(name: str, contender: Contender, *operands: Tensor) -> str | None:
    try:
        contender(*operands)
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        return f"{name} refuses it: {cause:.100}"
    return None


def compiled(function: Contender) -> Contender:
    # Past its limit of shapes for one function, Dynamo would stop compiling.
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def copy_moving(moved_bytes: int, device: torch.device) -> Tensor:
    """For `torch.neg`. In a graph `clone` is a memcpy node, which need not run as a kernel does."""
    return random_tensor((moved_bytes // (2 * torch.float32.itemsize),), torch.float32, device)


def call_module(module: torch.nn.Module, *tensors: Tensor) -> Tensor:
    """Takes the module's inputs, then its parameters."""
    names = [name for name, _ in module.named_parameters()]
    inputs, parameters = tensors[: -len(names)], tensors[-len(names) :]
    return torch.func.functional_call(module, dict(zip(names, parameters, strict=True)), inputs)


def forward_and_backward(layer: Contender, grad: Tensor, *inputs: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = layer(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]
