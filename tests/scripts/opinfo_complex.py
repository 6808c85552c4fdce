"""Runs PyTorch's complex samples through our ops: `python opinfo_complex.py DEVICE`.

It takes a process of its own, since importing the samples freezes PyTorch's backend flags.
"""

import sys

import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.scripts.opinfo_samples import OURS
from tests.support.cases import wide
from tests.support.complex_cases import COMPLEX_DTYPES, gaussian_integers


def to_small_integers(x):
    if not isinstance(x, torch.Tensor):
        return x
    return torch.complex((x.real / 4).round(), (x.imag / 4).round())


def result_and_gradients(function, inputs, keywords):
    leaves = [x.detach().requires_grad_() for x in inputs]
    result = function(*leaves, **keywords)
    torch.manual_seed(0)
    # Its sums cannot cancel, which would magnify the rounding of `beta * grad`.
    grad = gaussian_integers(*result.shape, dtype=result.dtype, device=result.device) + (3 + 3j)
    return [result, *torch.autograd.grad(result, leaves, grad)]


def check(info, inputs, keywords):
    actual = result_and_gradients(OURS[info.name], inputs, keywords)
    expected = result_and_gradients(info.op, map(wide, inputs), keywords)
    for ours, exact in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            ours.cpu(),
            exact.to(inputs[0].dtype),
            msg=lambda text: f"{info.name} {[x.shape for x in inputs]} {keywords}\n{text}",
        )


def main(device):
    torch.set_num_threads(1)
    for info in (info for info in op_db if info.name in OURS):
        for dtype in COMPLEX_DTYPES:
            for drawn in info.sample_inputs(device, dtype):
                sample = drawn.transform(to_small_integers)
                for each in (sample, sample.noncontiguous()):
                    check(info, [each.input, *each.args], each.kwargs)
                check(info, [x.conj() for x in (sample.input, *sample.args)], sample.kwargs)
                print(info.name)


if __name__ == "__main__":
    main(*sys.argv[1:])
