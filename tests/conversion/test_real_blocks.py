"""Blocks of a pretrained model, whose activations have outliers, in each precision."""

import os
from copy import deepcopy

import pytest
import torch

from tests.installs import precisions, real_blocks
from tests.support.cases import Calls, wide
from tests.support.hf_models import converted_copy
from torch_cutlass import conversion_report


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


def loss_and_gradients(module, x, grad):
    """A loss for each token, whose gradient for the block's output is that of the text's loss."""
    leaves = {"input": x.detach().requires_grad_(), **dict(module.named_parameters())}
    losses = (module(leaves["input"]).double() * grad.to(x.device)).sum(-1)
    gradients = torch.autograd.grad(losses.sum(), [*leaves.values()])
    return dict(zip(["loss", *leaves], map(wide, [losses, *gradients]), strict=True))


@pytest.mark.parametrize("index", range(len(real_blocks.INDICES)))
def test_the_loss_and_every_gradient_of_a_fused_block(blocks, index, device):
    _, module, x, grad = blocks[index]
    exact = loss_and_gradients(deepcopy(module).double(), x.double(), grad)
    module, x = deepcopy(module).to(device), x.to(device)
    converted = converted_copy(module)
    assert not conversion_report(converted).names("left")
    with Calls() as calls:
        converted(x)
    assert [calls.names.count(name) for name in ("_normalize", "_prepare_heads")] == [2, 1]
    ours, eager = (loss_and_gradients(each, x, grad) for each in (converted, module))
    ratios = {
        name: ((ours[name] - truth).norm() / (eager[name] - truth).norm()).item()
        for name, truth in exact.items()
    }
    assert all(ratio <= 2 for ratio in ratios.values()), ratios
