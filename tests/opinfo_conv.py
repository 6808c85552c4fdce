"""Runs PyTorch's samples through our convolutions: `python opinfo_conv.py DEVICE DTYPE...`.

It takes a process of its own, since importing the samples freezes PyTorch's backend flags.
"""

import sys
from functools import partial

import torch
from cases import results_and_gradients, wide
from opinfo_samples import positive, to_small_integers
from torch.testing._internal.common_methods_invocations import op_db

from torch_cutlass.ops import conv

OURS = {
    f"nn.functional.{name}": getattr(conv, name)
    for name in ("conv2d", "conv3d", "conv_transpose2d")
}


def check(info, sample):
    inputs = [x for x in (sample.input, *sample.args) if x is not None]
    actual = results_and_gradients(partial(OURS[info.name], **sample.kwargs), inputs, positive)
    expected = results_and_gradients(partial(info.op, **sample.kwargs), map(wide, inputs), positive)
    for ours, exact in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            ours.cpu(),
            exact.to(sample.input.dtype),
            rtol=0,
            atol=0,
            msg=lambda text: f"{info.name} {sample}\n{text}",
        )


def main(device, *dtypes):
    torch.set_num_threads(1)
    for info in (info for info in op_db if info.name in OURS):
        for dtype in dtypes:
            for sample in info.sample_inputs(device, getattr(torch, dtype)):
                sample = sample.transform(to_small_integers)
                check(info, sample)
                check(info, sample.noncontiguous())
                print(info.name)


if __name__ == "__main__":
    main(*sys.argv[1:])
