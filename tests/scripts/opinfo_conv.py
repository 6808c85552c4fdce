"""Runs PyTorch's samples through our convolutions: `python opinfo_conv.py DEVICE DTYPE...`.

It takes a process of its own, since importing the samples freezes PyTorch's backend flags.
"""

import sys

from tests.scripts.opinfo_samples import run_samples
from torch_cutlass.ops import conv

OURS = {
    f"nn.functional.{name}": getattr(conv, name)
    for name in ("conv2d", "conv3d", "conv_transpose2d")
}


if __name__ == "__main__":
    run_samples(OURS, *sys.argv[1:], rtol=0, atol=0)
