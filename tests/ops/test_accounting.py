"""FLOP counts, and what checkpointing and `torch.compile` compute twice."""

import weakref
from functools import partial

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from tests.support.cases import Calls, normal, run_python
from tests.support.every_op import SAMPLES, VARIANTS, results_and_loss_gradients
from torch_cutlass import MATMUL_OPS, gemm, gemm_, linear, nn

SAVING_MATMULS = {
    "use_reentrant": False,
    "context_fn": partial(create_selective_checkpoint_contexts, MATMUL_OPS),
}


def flops(function, *args):
    with FlopCounterMode(display=False) as counter:
        function(*args)
    return counter.get_total_flops()


@pytest.mark.parametrize("sample", [*SAMPLES, *VARIANTS], ids=str)
def test_flops_are_pytorchs(sample, device):
    inputs = sample.inputs(device)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert flops(sample.ours, *inputs) == flops(sample.theirs, *inputs)
    ours, theirs = (
        flops(results_and_loss_gradients, f, inputs) for f in (sample.ours, sample.theirs)
    )
    assert ours == theirs


def test_flops_of_vectors_empty_axes_and_writes_in_place():
    ones = partial(torch.ones, device="meta")
    assert flops(gemm, ones(7), ones(2, 7, 5)) == 2 * 2 * 7 * 5
    assert flops(linear, ones(3, 7), ones(7)) == 2 * 3 * 7
    assert flops(gemm, ones(1, 3, 7), ones(0, 7, 5)) == 0
    assert flops(gemm_, ones(3, 5), ones(3, 7), ones(7, 5)) == 2 * 3 * 7 * 5


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_checkpointing_keeps_the_gradients_and_a_policy_keeps_the_products(sample, device):
    def step(function):
        leaves = [x.detach().requires_grad_() for x in inputs]
        with FlopCounterMode(display=False) as counter:
            function(*leaves).backward()
        return [x.grad for x in leaves], counter.get_total_flops()

    def loss(*tensors, function=sample.ours):
        return sum(result.sin().sum() for result in function(*tensors))

    inputs = sample.inputs(device)
    expected, least = step(partial(loss, function=sample.theirs))
    twice_forward = least + flops(sample.theirs, *inputs)
    for options, work in [
        ({"use_reentrant": True}, twice_forward),
        ({"use_reentrant": False}, twice_forward),
        (SAVING_MATMULS, least),
    ]:
        gradients, counted = step(partial(checkpoint, loss, **options))
        assert_close(gradients, expected)
        assert counted == work


def _model(device="cpu"):
    layers = nn.Linear(8, 8, activation="relu"), nn.Linear(8, 8), nn.MLP(8, 16), nn.GatedMLP(8, 16)
    return torch.nn.Sequential(*layers).to(device, torch.float64)


def test_checkpointing_frees_the_activations():
    model, made = _model(), []
    for layer in model[:-1]:
        layer.register_forward_hook(lambda _, args, out: made.append(weakref.ref(out)))
    out = checkpoint(model, normal(4, 8, dtype=torch.float64), use_reentrant=False)
    assert out.requires_grad
    assert [reference() for reference in made] == [None] * 3


@pytest.mark.parametrize("setting", ["default", "aggressive_recomputation", "selective"])
def test_a_compiled_backward_pass_repeats_no_product(setting):
    # Results far larger than the operands tempt the partitioner to recompute them.
    model = torch.nn.Sequential(nn.Linear(2, 64), torch.nn.Tanh(), nn.MLP(64, 256, 2)).double()
    x = normal(128, 2, dtype=torch.float64).requires_grad_()
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graph, partition_fn=min_cut_rematerialization_partition
    )

    matmuls = {op._opname for op in MATMUL_OPS}

    def forward(x):
        return checkpoint(model, x, **SAVING_MATMULS) if setting == "selective" else model(x)

    def backward(out):
        with Calls() as calls:
            gradients = torch.autograd.grad(out.sum(), [x, *model.parameters()])
        return gradients, sorted(name for name in calls.names if name in matmuls)

    torch._dynamo.reset()
    aggressive = setting == "aggressive_recomputation"
    with torch._functorch.config.patch(aggressive_recomputation=aggressive):
        out = torch.compile(forward, backend=backend, fullgraph=True)(x)
    (actual, calls), (expected, eager_calls) = backward(out), backward(model(x))
    assert_close(actual, expected)
    assert calls == eager_calls


def test_pytorch_learns_of_the_ops_whichever_is_imported_first():
    assert (
        run_python("import_order.py", "ours") == run_python("import_order.py", "theirs") == "ok\n"
    )
