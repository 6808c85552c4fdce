"""The modules against the same layers in PyTorch."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call
from torch.nn.utils import parametrize

from tests.support.cases import Calls, assert_as_accurate, normal
from tests.support.reference import ACTIVATIONS
from torch_cutlass import nn

BLOCKS = [nn.MLP, nn.GatedMLP]


def as_function(module):
    """Takes the input, then the parameters."""
    names = [name for name, _ in module.named_parameters()]
    return lambda x, *values: functional_call(module, dict(zip(names, values, strict=True)), x)


def in_pytorch(module):
    act = ACTIVATIONS[module.activation]
    if isinstance(module, nn.GatedMLP):
        return lambda x, gate, up, down: F.linear(act(F.linear(x, gate)) * F.linear(x, up), down)
    if module.up_proj.bias is None:
        return lambda x, up, down: F.linear(act(F.linear(x, up)), down)
    return lambda x, up, up_bias, *down: F.linear(act(F.linear(x, up, up_bias)), *down)


def test_linear_is_a_torch_linear_with_an_activation():
    ours, theirs = nn.Linear(16, 24, activation="silu"), torch.nn.Linear(16, 24)
    assert isinstance(ours, torch.nn.Linear)
    assert "activation='silu'" in repr(ours)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(5, 16)
    torch.testing.assert_close(ours(x), F.silu(theirs(x)))


@pytest.mark.parametrize("module_type", [nn.Linear, *BLOCKS])
def test_an_unknown_activation_is_refused_at_once(module_type):
    with pytest.raises(RuntimeError, match=f"{module_type.__name__}: activation is 'tanh'"):
        module_type(8, 8, activation="tanh")


@pytest.mark.parametrize("module_type", BLOCKS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("sizes", [(72, 264, 136), (67, 203, 131)], ids=["aligned", "ragged"])
def test_a_block_is_as_accurate_as_pytorch(module_type, activation, sizes, family_device):
    module = module_type(*sizes, activation, device=family_device, dtype=torch.bfloat16)
    inputs = [normal(3, 50, sizes[0], device=family_device), *module.parameters()]
    assert_as_accurate(as_function(module), in_pytorch(module), inputs)


@pytest.mark.parametrize(
    "make", [nn.MLP, nn.GatedMLP, lambda *sizes, **rest: nn.MLP(*sizes, bias=False, **rest)]
)
@pytest.mark.parametrize("x_shape", [(3,), (2, 2, 3)], ids=str)
def test_derivatives_match_finite_differences(make, x_shape, device):
    module = make(3, 5, 2, device=device, dtype=torch.float64)
    x = normal(*x_shape, dtype=torch.float64, device=device).requires_grad_()
    inputs = [x, *module.parameters()]
    assert gradcheck(as_function(module), inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(as_function(module), inputs, fast_mode=True)


@pytest.mark.parametrize("module_type", BLOCKS)
def test_any_tensors_may_be_frozen(module_type):
    module = module_type(3, 5, dtype=torch.float64)
    tensors = [normal(4, 3, dtype=torch.float64), *module.parameters()]
    for trained in list(product([False, True], repeat=len(tensors)))[1:]:
        inputs = [x.detach().requires_grad_(flag) for x, flag in zip(tensors, trained, strict=True)]
        leaves = [x for x in inputs if x.requires_grad]

        def two_orders(function, inputs=inputs, leaves=leaves):
            loss = function(*inputs).square().sum()
            fused = torch.autograd.grad(loss, leaves, retain_graph=True)
            first = torch.autograd.grad(loss, leaves, create_graph=True)
            return fused, torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

        torch.testing.assert_close(two_orders(as_function(module)), two_orders(in_pytorch(module)))


@pytest.mark.parametrize(
    ("module_type", "training", "inference"),
    [
        (nn.MLP, "_gemm_saving linear _activation_bias_grad gemm sum gemm gemm", "linear linear"),
        (
            nn.GatedMLP,
            "_gated_gemm_saving linear _gate_grad gemm gemm gemm gemm gemm",
            "gated_gemm linear",
        ),
    ],
)
def test_no_elementwise_work_is_left(module_type, training, inference):
    module = module_type(16, 24, dtype=torch.bfloat16)
    x, grad = normal(2, 8, 16).requires_grad_(), normal(2, 8, 16)
    with Calls() as calls:
        module(x).backward(grad)
    assert calls.names == training.split()
    with torch.no_grad(), Calls() as calls:
        module(x)
    assert calls.names == inference.split()


@pytest.mark.parametrize("module_type", BLOCKS)
def test_a_block_trains_under_autocast(module_type, device):
    module = module_type(72, 264, device=device)

    def autocast(function):
        def run(*inputs):
            with torch.autocast(inputs[0].device.type, torch.bfloat16):
                return function(*inputs)

        return run

    inputs = [torch.randn(150, 72, device=device), *module.parameters()]
    assert_as_accurate(autocast(as_function(module)), autocast(in_pytorch(module)), inputs)


class Doubled(torch.nn.Module):
    def forward(self, x):
        return 2 * x


def _patch_forward(block):
    forward = block.down_proj.forward
    block.down_proj.forward = lambda x: 2 * forward(x)


@pytest.mark.parametrize("module_type", BLOCKS)
@pytest.mark.parametrize(
    "double",
    [
        lambda block: block.down_proj.register_forward_hook(lambda _, inputs, out: 2 * out),
        lambda block: block.down_proj.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]),
        lambda block: parametrize.register_parametrization(block.down_proj, "weight", Doubled()),
        lambda block: setattr(block, "down_proj", torch.nn.Sequential(block.down_proj, Doubled())),
        _patch_forward,
    ],
    ids=["hook", "pre_hook", "parametrization", "replaced", "patched"],
)
def test_a_changed_layer_is_not_bypassed(module_type, double):
    block, x = module_type(8, 16), torch.randn(4, 8)
    block.down_proj.bias = None
    expected = 2 * block(x)
    double(block)
    torch.testing.assert_close(block(x), expected)


@pytest.mark.parametrize("module_type", BLOCKS)
def test_backward_hooks_and_global_hooks_see_the_layers(module_type):
    block, x = module_type(8, 16), torch.randn(4, 8, requires_grad=True)
    seen = []
    with block.up_proj.register_full_backward_hook(lambda layer, *_: seen.append(layer)):
        block(x).sum().backward()
    with torch.nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):
        block(x)
    assert seen == [block.up_proj, *block.children(), block]
