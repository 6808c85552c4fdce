"""Programs that the launcher binds by itself, on real kernels."""

import random
from unittest.mock import patch

import pytest
import torch

from tests.support.cases import assert_exact, integers
from tests.support.op_fixtures import each_op, op_fixture  # noqa: F401
from torch_cutlass import gemm, linear
from torch_cutlass.runtime import choice_tables, dispatch
from torch_cutlass.runtime.settings import forget_plans
from torch_cutlass.testing.cases import Size


@each_op()
def test_each_op_as_its_tokens_change(op):
    for m in (40, 33, 1, 7, 130, 129, 300):
        op.check(op.tensors(Size(m, 136, 256)))


@pytest.fixture
def misses(monkeypatch):
    monkeypatch.setattr(choice_tables, "SWEEP_SECONDS", 1e9)
    forget_plans()
    with patch.object(dispatch.TEACHER, "bind", wraps=dispatch.TEACHER.bind) as bind:
        yield bind


@pytest.mark.parametrize(("n", "k"), [(1536, 2304), (4096, 512), (320, 4096)])
def test_a_layer_and_its_gradients_at_any_length(misses, n, k):
    rng = random.Random(n)
    weight, rows, grads = (integers(*x, device="cuda") for x in ((n, k), (6000, k), (6000, n)))
    for m in (300, *(round(6000 ** rng.random()) for _ in range(60))):
        x, grad = rows[:m], grads[:m]
        products = ((x, weight.T), (grad, weight), (grad.T, x))
        for a, b in products:
            assert torch.equal(gemm(a, b), (a.double() @ b.double()).bfloat16()), (m, a.shape)
    assert misses.call_count == len(products)


def test_a_graph_captures_a_new_length(misses):
    weight, x = integers(512, 256, device="cuda"), integers(3, 333, 256, device="cuda")
    linear(x[0, :2], weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = linear(x, weight)
    graph.replay()
    assert_exact(out, x.cpu().double() @ weight.cpu().double().T)
    assert misses.call_count == 1
