"""Problems past the limits of a grid and of 32-bit offsets."""

import pytest
import torch

from tests.support.op_fixtures import each_op, op_fixture  # noqa: F401
from tests.support.op_table import TAIL, Op, assert_rounded_once
from torch_cutlass.testing.cases import Size

NEEDED_BYTES = 60 << 30


@each_op(lambda op: op.has_batches)
def test_more_batches_than_a_grid_holds(op):
    op.check(op.tensors(Size(8, 8, 8, (70_000,))))


def last_corner(x, shape):
    return x[tuple(slice(whole - part, None) for whole, part in zip(x.shape, shape, strict=True))]


def check_after_zeros(op, padding):
    """Zeros before each axis leave the results as they were, in the last corner."""
    sizes = Size(*map(sum, zip(TAIL[:3], padding[:3], strict=True)))
    # Gradients would double the memory of the widest types.
    make = Op.tensors if op.dtype.itemsize < 8 else Op.operands
    small, shapes = make(op, TAIL), make(op.on("meta"), sizes)
    large = {name: torch.zeros_like(x, device=op.device) for name, x in shapes.items()}
    for name, x in small.items():
        last_corner(large[name], x.shape).copy_(x)
    expected = op.expected(small)
    results = zip(op.run(large), expected, strict=True)
    assert_rounded_once([last_corner(x, exact.shape) for x, exact in results], expected)


@pytest.mark.exclusive
@each_op(lambda op: op.large)
def test_each_tensor_past_32_bits(op):
    if torch.cuda.mem_get_info()[0] < NEEDED_BYTES:
        pytest.skip(f"needs {NEEDED_BYTES >> 30} GiB of free memory")
    for padding in op.large:
        check_after_zeros(op, padding)
