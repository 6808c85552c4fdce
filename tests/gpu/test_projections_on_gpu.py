"""Fused projections on real kernels."""

import pytest
import torch

from tests.support.projection_cases import (
    BLOCKS,
    LONE_LAYERS,
    Block,
    error,
    errors_of_adapters,
    results_and_gradients,
)


@pytest.mark.parametrize("block", [x for x in BLOCKS if not x.dropout], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_errors_are_within_twice_pytorchs(block, dtype):
    tensors = block.tensors(dtype, torch.float32, scale=40, leading=(3, 17), device="cuda")
    exact = results_and_gradients(block.theirs, {n: x.double() for n, x in tensors.items()})
    autocast = torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.float32)
    ours, again, eager = (
        results_and_gradients(autocast(f), tensors) for f in (block.ours, block.ours, block.theirs)
    )
    for name, truth in exact.items():
        assert error(ours[name], truth) <= 2 * error(eager[name], truth), name
        assert torch.equal(ours[name], again[name])


@pytest.mark.parametrize("block", [x for x in LONE_LAYERS if not x.dropout], ids=str)
@pytest.mark.parametrize("scale", [4, 128])
def test_fp32_adapters_of_a_lone_layer_err_only_by_the_tensor_cores_sums(block, scale):
    """Those truncate, and lose up to 5e-9 of a sum for each term."""
    tensors = block.tensors(torch.bfloat16, torch.float32, scale, device="cuda")
    # A gradient is a sum over the tokens of sums over the inputs or the outputs.
    terms = tensors["x"].shape[:-1].numel() + len(tensors["f"])
    for name, (ours, eager) in errors_of_adapters(block, block.ours, tensors).items():
        print(f"{name}: {ours:.2e}, and PEFT's {eager:.2e}")
        assert ours <= 2 * eager + 5e-9 * terms, name


def test_fp32_gradients_accumulate():
    block = Block("gated", has_residual=True)
    tensors = block.tensors(torch.float32, scale=40, device="cuda")
    leaves = {name: torch.nn.Parameter(x) for name, x in tensors.items()}
    totals = []
    for _ in range(2):
        with torch.autocast("cuda", torch.bfloat16):
            loss = block.ours(leaves).sin().sum()
        loss.backward()
        totals.append([x.grad.clone() for x in leaves.values()])
    for once, twice in zip(*totals, strict=True):
        assert error(twice, 2 * once.double()) < 1e-5
