"""Runs a test for each op of the table. A module that uses `each_op` imports `op_fixture` too."""

import pytest

from tests.support.capabilities import built_kernels, needs_kernel
from tests.support.op_table import OPS
from torch_cutlass import options


def each_op(is_wanted=lambda op: True, devices=("cuda",)):
    """On the GPU, an op that both families have is run with each of them forced."""
    params = [
        pytest.param(
            (op.on(device), family),
            id=f"{op}-{family or device}",
            marks=[pytest.mark.gpu] * (device == "cuda"),
        )
        for device in devices
        for op in filter(is_wanted, OPS)
        for family in (("dsl", "cutlass") if op.has_families and device == "cuda" else (None,))
    ]
    return pytest.mark.parametrize("op", params, indirect=True)


@pytest.fixture(name="op")
def op_fixture(request):
    op, family = request.param
    if family == "dsl":
        needs_kernel("our own kernels", family=family)
    if op.device == "cuda" and not op.is_built(built_kernels()):
        pytest.skip(f"needs the {op.pack} pack")
    with options(family=family):
        yield op
