"""What the tests share."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
# Stand-ins for CUDA's headers, with which kernels compile for the CPU.
HOST_CUDA = TESTS / "support/host_cuda"
