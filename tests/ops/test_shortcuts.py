"""Plain eager calls skip the Python kernel on the Autograd key, and nothing else may."""

from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.overrides import BaseTorchFunctionMode
from torch.profiler import ProfilerActivity, profile

from tests.support.cases import Calls, integers
from torch_cutlass import compat, gemm, linear
from torch_cutlass.ops.dispatch.shortcut import is_plain_call, is_unobserved
from torch_cutlass.ops.fused.mlp import GATED_MLP

LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: torch.cat((x, x), -2)[..., : x.shape[-2], :],
}


def leaf(x):
    return x.detach().requires_grad_()


@pytest.mark.parametrize("leading", [(5,), (1, 5), (3, 5), (2, 1, 3), (0,), (2, 0)], ids=str)
@pytest.mark.parametrize("x_layout", LAYOUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_are_exact_and_laid_out_as_under_a_mode(leading, x_layout, layout, device):
    x = leaf(LAYOUTS[x_layout](integers(*leading, 8, device=device)))
    weight = leaf(LAYOUTS[layout](integers(16, 8, device=device)))
    seed = LAYOUTS[layout](integers(*leading, 16, device=device))
    wanted = torch.autograd.grad(F.linear(x.double(), weight.double()), (x, weight), seed.double())
    for function in (linear, lambda x, weight: gemm(x, weight.t())):
        ours = torch.autograd.grad(function(x, weight), (x, weight), seed)
        with Calls():
            observed = torch.autograd.grad(function(x, weight), (x, weight), seed)
        torch.testing.assert_close(ours, wanted, rtol=0, atol=0)
        assert not x.numel() or [y.stride()[-2:] for y in ours] == [
            y.stride()[-2:] for y in observed
        ]


def backward_calls(out, inputs):
    """The ops that the nodes call themselves. A dispatch mode would change them."""
    seed = torch.ones_like(out)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        torch.autograd.grad(out, inputs, seed)
    events = (x for x in profiler.events() if x.cpu_parent and "::" in x.name)
    return Counter(x.name for x in events if x.cpu_parent.name.endswith("Backward"))


def test_a_layers_backward_pass_takes_three_views():
    x, weight = leaf(integers(2, 4, 16)), leaf(integers(16, 16))
    calls = backward_calls(linear(x, weight), (x, weight))
    assert calls == {"cutlass::gemm": 2, "aten::reshape": 2, "aten::mT": 1}


def test_a_gated_mlps_backward_pass_takes_few_views():
    inputs = leaf(integers(2, 4, 16)), *(leaf(integers(16, 16)) for _ in range(3))
    calls = backward_calls(GATED_MLP(*inputs, activation="silu"), inputs)
    assert calls == {
        "cutlass::_gate_grad": 1,
        "cutlass::gemm": 5,
        "aten::reshape": 6,
        "aten::mT": 7,
    }


@pytest.mark.parametrize(
    "context",
    [
        nullcontext,
        Calls,
        BaseTorchFunctionMode,
        forward_ad.dual_level,
        torch.inference_mode,
        compat.dispatch_below_autograd,
    ],
)
def test_whatever_is_active_gets_the_call(context):
    x = torch.ones(2)
    with context(), torch.no_grad():
        assert is_plain_call(x, None) == is_unobserved(x) == (context is nullcontext)
    assert not is_unobserved(x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_casts_as_it_does_under_a_mode(dtype, device):
    shapes = (2, 4, 8), (16, 8), (16,)
    inputs = [leaf(integers(*shape, dtype=torch.float32, device=device)) for shape in shapes]

    def results(function, mode):
        with torch.autocast(device, dtype), mode():
            out = function(*inputs)
            assert torch.is_autocast_enabled(device)
        return out, *torch.autograd.grad(out.sum(), inputs)

    for mode in (nullcontext, Calls):
        torch.testing.assert_close(results(linear, mode), results(F.linear, mode), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:`torch.jit.trace:DeprecationWarning")
def test_a_traced_layer_holds_the_op():
    x, weight = integers(4, 8), leaf(integers(16, 8))
    traced = torch.jit.trace(lambda *inputs: linear(*inputs[:2]), (x, weight))
    assert [node.kind() for node in traced.graph.nodes()][-1] == "cutlass::linear"
    assert torch.equal(traced(2 * x, weight), F.linear(2 * x, weight))


def test_a_tensor_that_outlived_its_transform_keeps_its_history():
    x, weight, escaped = leaf(integers(4, 8)), integers(16, 8), []
    torch.func.grad(lambda x: escaped.append(2 * x) or x.sum())(x)
    (gradient,) = torch.autograd.grad(linear(escaped[0], leaf(weight)).sum(), x)
    assert torch.equal(gradient.double(), 2 * weight.double().sum(0).expand(4, 8))


def test_batched_gradients_can_be_differentiated():
    x, weight, seeds = leaf(integers(4, 8)), leaf(integers(16, 8)), integers(3, 4, 16)

    def second(function, *args):
        out = function(*args)
        (first,) = torch.autograd.grad(
            out, x, seeds.to(out), is_grads_batched=True, create_graph=True
        )
        return first, *torch.autograd.grad(first.sum(), weight)

    wanted = second(F.linear, x.double(), weight.double())
    torch.testing.assert_close(second(linear, x, weight), wanted, rtol=0, atol=0)
