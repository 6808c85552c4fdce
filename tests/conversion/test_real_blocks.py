"""Blocks of a pretrained model, whose activations have outliers, in each precision."""

import os
from collections import Counter
from copy import deepcopy

import pytest
import torch

from tests.installs import precisions, real_blocks
from tests.support.cases import Calls, wide
from tests.support.experts_cases import errors_in_float8
from tests.support.float8_models import (
    MOST_DRAWS,
    assert_errs_as_the_peer,
    each_precision,
    each_route,
    in_fp8,
    peer_of,
)
from tests.support.hf_models import converted_copy
from torch_cutlass import conversion_report, convert, nn

DRAWS = 6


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


@pytest.mark.parametrize("precision", ["fp8", "fp8_block"])
@pytest.mark.parametrize("index", range(len(real_blocks.INDICES)))
def test_fp8_experts_err_as_their_recipe_does(blocks, index, precision, device):
    """Each expert is the block's MLP, on the tokens that reach that MLP."""
    _, module, given, grad = blocks[index]
    mlp, seen = next(x for x in module.modules() if hasattr(x, "gate_proj")), []
    with mlp.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)), torch.no_grad():
        module(given)
    experts = nn.Experts(3, *mlp.down_proj.weight.shape, device=device, dtype=torch.bfloat16)
    experts.gate_up_proj.data[:] = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
    experts.down_proj.data[:] = mlp.down_proj.weight
    convert(experts, precision)
    tokens, grad = (x.flatten(0, -2).to(device, torch.bfloat16) for x in (seen[0], grad))
    weights, ids = torch.randn(len(tokens), 3).softmax(1).to(device).topk(2)
    errors = errors_in_float8(experts, tokens, ids, weights, grad)
    assert [ours / theirs for ours, theirs in errors if not ours <= 1.3 * theirs] == []


def loss_and_gradients(module, x, grad):
    """A loss for each token, whose gradient for the block's output is that of the text's loss."""
    leaves = {"input": x.detach().requires_grad_(), **dict(module.named_parameters())}
    losses = (module(leaves["input"]).double() * grad.to(x.device)).sum(-1)
    gradients = torch.autograd.grad(losses.sum(), [*leaves.values()])
    return dict(zip(["loss", *leaves], map(wide, [losses, *gradients]), strict=True))


def disturbed(x, draw, by=2e-3):
    return (x * (1 + by * bool(draw) * torch.randn(x.shape))).bfloat16()


@pytest.mark.parametrize("index", range(len(real_blocks.INDICES)))
def test_the_loss_and_every_gradient_of_a_fused_block(blocks, index, device):
    """A few outliers make up most of a norm's gradient, so one input's error is largely luck."""
    _, module, given, grad = blocks[index]
    exact, module = deepcopy(module).double(), deepcopy(module).to(device)
    converted = converted_copy(module)
    assert not conversion_report(converted).names("left")
    with Calls() as calls:
        converted(given.to(device))
    assert calls.names.count("_normalize") == 2
    assert sum(map(calls.names.count, ("_heads_gemm", "_prepare_heads"))) == 1
    ours, eager = Counter(), Counter()
    for draw in range(DRAWS):
        x = disturbed(given, draw)
        truth = loss_and_gradients(exact, x.double(), grad)
        for squares, each in ((ours, converted), (eager, module)):
            for name, value in loss_and_gradients(each, x.to(device), grad).items():
                squares[name] += (value - truth[name]).square().sum().item()
    ratios = {name: (ours[name] / eager[name]) ** 0.5 for name in truth}
    assert {name: ratio for name, ratio in ratios.items() if not ratio <= 2} == {}


@each_precision
@each_route
@pytest.mark.parametrize("index", range(len(real_blocks.INDICES)))
def test_fp8_errs_as_the_recipe_in_pytorchs_ops_does(blocks, index, precision, route, device):
    """After the first draw, every operand moves by about a step of e4m3, and so rounds anew."""
    _, module, given, grad = blocks[index]
    state = module.state_dict()
    exact, module = deepcopy(module).double(), deepcopy(module).to(device)
    with in_fp8(module, precision, route, "layer") as ours:
        peer = peer_of(module, ours, precision)

        def results(draw):
            weights = {key: disturbed(value, draw, 0.03) for key, value in state.items()}
            x, flow = (disturbed(each, draw, 0.03) for each in (given, grad))
            for side, tokens in ((ours, x.to(device)), (peer, x.to(device)), (exact, x.double())):
                side.load_state_dict(weights)
                yield loss_and_gradients(side, tokens, flow)

        assert_errs_as_the_peer(map(results, range(MOST_DRAWS)))
