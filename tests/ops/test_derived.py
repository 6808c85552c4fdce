"""The op of a graph with what `epilogue(fn)` never makes: two products, pairs, an activation."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.emulator.epilogue_op import EmulatedEpilogues
from torch_cutlass.catalog.epilogues.backward import saving
from torch_cutlass.catalog.epilogues.graph import PAIRS, ROW, Epilogue, Input, Output
from torch_cutlass.catalog.epilogues.nodes import PRODUCT, UP_PRODUCT, activate, partner
from torch_cutlass.catalog.manifest import Manifest

BIAS = Input("bias", ROW)
GATE = activate(PRODUCT + BIAS.node) * UP_PRODUCT
GRAPH = saving(Epilogue((BIAS,), (Output("gated", GATE * partner(GATE), PAIRS),))).text


def fused(a, b, b_up, bias):
    return torch.ops.cutlass._epilogue(a, b, [b_up, bias], GRAPH, "", "relu")[0]


def plain(a, b, b_up, bias):
    gate = F.relu(a @ b + bias) * (a @ b_up)
    return gate[..., ::2] * gate[..., 1::2]


def arguments(n=6):
    return [torch.randint(-1, 2, x).double() for x in ((2, 5, 3), (3, n), (3, n), (n,))]


def trained(function, tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(*leaves)
    return [x.double() for x in (out, *torch.autograd.grad(out.sum(), leaves))]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_values_and_gradients_on_the_cpu_and_through_the_plans(dtype, monkeypatch):
    tensors = arguments()
    narrow, exact = [x.to(dtype) for x in tensors], trained(plain, tensors)
    torch.testing.assert_close(trained(fused, narrow), exact, rtol=0, atol=0)
    with EmulatedEpilogues(monkeypatch, Manifest(ops=["gemm"])):
        torch.testing.assert_close(trained(fused, narrow), exact, rtol=0, atol=0)


def test_the_op_is_what_it_declares():
    a, b, *rest = (x.requires_grad_() for x in arguments())
    outcomes = torch.library.opcheck(torch.ops.cutlass._epilogue, (a, b, rest, GRAPH, "", "relu"))
    assert set(outcomes.values()) == {"SUCCESS"}


def test_bad_calls():
    with pytest.raises(RuntimeError, match="N must be even, not 5"):
        fused(*arguments(5))
    a, b, b_up, bias = arguments()
    with pytest.raises(RuntimeError, match=r"bias is torch\.float32"):
        fused(a, b, b_up, bias.float())
    with pytest.raises(RuntimeError, match="but got 2"):
        torch.ops.cutlass._epilogue(a, b, [], GRAPH)
    with pytest.raises(ValueError, match="not an epilogue"):
        torch.ops.cutlass._epilogue(a, b, [], GRAPH[:-9])
