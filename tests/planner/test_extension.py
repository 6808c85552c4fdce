"""Plans of products whose K goes on in further operands."""

import pytest
import torch

from tests.support.emulator.gpu import EmulatedGpu
from tests.support.projection_cases import BLOCKS, error, results_and_gradients
from torch_cutlass import options
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.runtime.explain import _bind, plan_of
from torch_cutlass.runtime.operators import OPERATORS

SPECS = list(Manifest())
SILU = {"activation": "silu", "halves": "gate_first"}


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def calls(m, h=2048, i=8192):
    """Those of a layer of Llama 1B."""
    x, thin, weight = meta(m, h), meta(m, 16), meta(i, h).T
    yield "_extended_gemm", (x, meta(3072, h).T, meta(m, 48), meta(3072, 48).T), {}
    yield "_extended_gemm", (meta(m, i), meta(h, i).T, thin, meta(h, 16).T, None, x), {}
    yield "_extended_gemm", (meta(m, 2 * i)[:, :i], meta(i, h), meta(m, 32), meta(32, h)), {}
    yield "_hidden", (x, weight, weight, None, meta(m, 32), meta(2 * i, 32).T), SILU
    yield "_hidden_grad", (x, meta(h, i), meta(m, 2 * i), thin, meta(16, i)), SILU


def plans(m):
    for name, args, keywords in calls(m):
        yield plan_of(OPERATORS[name], _bind(OPERATORS[name], args, keywords), "H100")


@pytest.mark.parametrize("m", [1, 700, 16384])
def test_an_adapter_costs_no_copy(m):
    for plan in plans(m):
        assert plan.spec.is_extended
        assert [step.entry for step in plan.steps if step.entry != "clear"] == [plan.kernel]


def test_batch_invariance_keeps_to_one_order_of_sums():
    with options(batch_invariant=True):
        for of_call in zip(*map(plans, (1, 700, 16384)), strict=True):
            assert all(plan.spec.is_extended for plan in of_call)
            schedules = [plan.steps[-1].arguments.schedule for plan in of_call]
            assert len({(x.cluster_split, x.stream_k_workers) for x in schedules}) == 1


@pytest.mark.parametrize("family", [None, "cutlass"])
@pytest.mark.parametrize("block", [x for x in BLOCKS if not x.dropout], ids=str)
def test_blocks_on_the_emulator(block, family, monkeypatch):
    tensors = block.tensors(torch.bfloat16, adapters=torch.float32, scale=3)
    exact = results_and_gradients(block.theirs, {n: x.double() for n, x in tensors.items()})
    eager = results_and_gradients(block.theirs, tensors)
    with EmulatedGpu(monkeypatch, SPECS), options(family=family):
        ours = results_and_gradients(block.ours, tensors)
    for name, truth in exact.items():
        assert error(ours[name], truth) <= 2 * error(eager[name], truth), name
