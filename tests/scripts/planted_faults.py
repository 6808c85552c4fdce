"""The fuzzer's command, on ops that each have one fault."""

import os
import signal
import sys

import torch

import torch_cutlass
from tests.fuzz.command import main

RIGHT = {name: getattr(torch_cutlass, name) for name in ("linear", "syrk", "syr2k", "symm")}


def linear(x, weight, bias=None, *, activation):
    """Drops the last term of a K past 16."""
    if x.shape[-1] > 16:
        x, weight = x[..., :-1], weight[..., :-1]
    return RIGHT["linear"](x, weight, bias, activation=activation)


def syrk(a, **others):
    """Writes one element before an unaligned operand."""
    if a.data_ptr() % 16:
        a.detach().as_strided((), (), a.storage_offset() - 1).zero_()
    return RIGHT["syrk"](a, **others)


def syr2k(a, b, **others):
    """Has the right value, but twice the gradient of `b`."""
    return RIGHT["syr2k"](a, 2 * b - b.detach(), **others)


def symm(a, b, **others):
    if a.dtype == torch.float16:
        os.kill(os.getpid(), signal.SIGKILL)
    return RIGHT["symm"](a, b, **others)


if __name__ == "__main__":
    for name in RIGHT:
        setattr(torch_cutlass, name, globals()[name])
    sys.exit(main())
