"""Runs PyTorch's own samples through our ops: `python opinfo_samples.py DEVICE DTYPE...`.

It takes a process of its own, since importing the samples freezes PyTorch's backend flags.
"""

import sys
from functools import partial

import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.support.cases import integers, results_and_gradients, wide
from torch_cutlass import gemm, linear


def added_product(c, a, b, **scalars):
    return gemm(a, b, c=c, **scalars)


OURS = {
    "mm": gemm,
    "bmm": gemm,
    "matmul": gemm,
    "addmm": added_product,
    "baddbmm": added_product,
    "nn.functional.linear": linear,
}


def to_small_integers(x):
    return (x / 4).round() if isinstance(x, torch.Tensor) else x


def positive(*shape):
    """A gradient whose sums cannot cancel, which would magnify the rounding of `beta * grad`."""
    return integers(*shape) + 2


def check(op, info, sample, **tolerances):
    inputs = [x for x in (sample.input, *sample.args) if x is not None]
    actual = results_and_gradients(partial(op, **sample.kwargs), inputs, positive)
    expected = results_and_gradients(partial(info.op, **sample.kwargs), map(wide, inputs), positive)
    for ours, exact in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            ours.cpu(),
            exact.to(sample.input.dtype),
            msg=lambda text: f"{info.name} {sample}\n{text}",
            **tolerances,
        )


def run_samples(ops, device, *dtypes, **tolerances):
    torch.set_num_threads(1)
    for info in (info for info in op_db if info.name in ops):
        for dtype in dtypes:
            for sample in info.sample_inputs(device, getattr(torch, dtype)):
                sample = sample.transform(to_small_integers)
                check(ops[info.name], info, sample, **tolerances)
                check(ops[info.name], info, sample.noncontiguous(), **tolerances)
                print(info.name)


if __name__ == "__main__":
    run_samples(OURS, *sys.argv[1:])
