"""Blocks of a pretrained model, whose activations have outliers, in each precision."""

import os

import pytest

from tests.installs import precisions, real_blocks


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    if not (path := os.environ.get("TORCH_CUTLASS_REAL_BLOCKS")):
        path = tmp_path_factory.mktemp("blocks") / "blocks.pt.gz"
        try:
            real_blocks.save(path)
        except OSError as error:
            pytest.skip(f"cannot fetch {real_blocks.MODEL}: {error}")
    return real_blocks.load(path)


def test_one_block_makes_the_outlier_that_the_other_takes(blocks):
    first, second = blocks
    made, taken = first.module(first.input).abs().max(), second.input.abs().max()
    assert made > 1000 * first.input.abs().median()
    assert made.item() == pytest.approx(taken.item(), rel=0.05)


@pytest.mark.parametrize("index", range(len(real_blocks.INDICES)))
def test_each_precision_errs_as_its_rounding_does(blocks, index, device):
    precisions.check(blocks[index], device)
