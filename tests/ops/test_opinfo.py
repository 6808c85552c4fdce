"""PyTorch's OpInfo samples, with gradients, contiguous or not."""

from tests.support.cases import run_python

NAMES = {"mm", "bmm", "matmul", "addmm", "baddbmm", "nn.functional.linear"}
DTYPES = ["bfloat16", "float16", "float32", "float64"]


def test_opinfo_samples(device):
    assert set(run_python("opinfo_samples.py", device, *DTYPES).split()) == NAMES
