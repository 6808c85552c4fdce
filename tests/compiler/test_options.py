"""The backend under `torch_cutlass.options`, and with scalars of 0."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.fx_passes import post_grad

from tests.support.cases import integers, normal
from tests.support.compiling import REPLACE_ALL, calls, compiled, interpreted
from torch_cutlass import compile_report, options
from torch_cutlass.compiler import backend


def our_calls(function, *args):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args)
    return sum(event.name == "cutlass::gemm" for event in profile.events())


def test_batch_invariant_takes_hold_after_compiling_and_through_the_caches(device):
    x, weight = normal(24, 512, device=device).float(), normal(40, 512, device=device).float()
    for is_cached in (False, True):
        counters.clear()
        layer = compiled(F.linear, None)
        assert not our_calls(layer, x, weight)
        with options(batch_invariant=True):
            layer(x, weight)
            assert our_calls(layer, x, weight)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert not our_calls(layer, x, weight)
        assert counters["inductor"]["fxgraph_cache_hit"] == 2 * is_cached
    with options(batch_invariant=True):
        assert torch.equal(layer(x[:1], weight), layer(x, weight)[:1])


def every_product(a, b, c):
    """Inductor alone would make a sum of most of them, or an attention kernel."""
    row, column = a[0, :1], b[0, :, :1]
    queries = a[None]
    return (
        row @ column,
        torch.addmm(c, row, b[0]),
        a[:, :1] @ b[:, :, :1],
        a[0, :, :1] @ b[0, :1],
        a[0] @ column[:, 0],
        row[0] @ column[:, 0],
        torch.vdot(row[0], column[:, 0]),
        torch.addmv(c[:4], a[0], column[:, 0], beta=2, alpha=3),
        torch.addbmm(c, a, b, beta=2),
        (queries @ queries.mT).div(2.0).softmax(-1) @ queries,
    )


def test_under_batch_invariant_every_product_is_ours(device):
    shapes = (2, 4, 8), (2, 8, 6), (6,)
    arguments = [normal(*shape, device=device).float() for shape in shapes]
    with interpreted(), options(batch_invariant=True):
        actual = compiled(every_product, {"coordinate_descent_tuning": True})(*arguments)
    expected = every_product(*(x.double() for x in arguments))
    torch.testing.assert_close(actual, [x.float() for x in expected])
    assert (len(compile_report().replaced), compile_report().left) == (len(expected) + 1, [])


def test_under_batch_invariant_a_row_rounds_alike_alone_and_in_a_batch(device):
    x, weight, residual = (normal(*shape, device=device) for shape in ((9, 64), (32, 64), (9, 32)))
    with interpreted(), options(batch_invariant=True):
        block = compiled(lambda x, residual: (residual + F.linear(x, weight)).tanh(), None)
        assert torch.equal(block(x[:1], residual[:1]), block(x, residual)[:1])


def test_under_batch_invariant_the_backward_products_are_ours():
    x, weight = integers(4, 8).requires_grad_(), integers(6, 8).requires_grad_()
    with interpreted() as graphs, options(batch_invariant=True):
        compiled(F.linear, None)(x, weight).sum().backward()
    assert [calls(graph)["gemm"] for graph in graphs] == [1, 2]
    assert torch.equal(x.grad.double(), weight.double().sum(0).expand(4, 8))


def test_batch_invariant_refuses_a_product_that_cannot_be_ours_unless_it_is_exact():
    a = integers(4, 4)
    with interpreted(), options(batch_invariant=True):
        with pytest.raises(RuntimeError, match=r"under batch_invariant the forward mm complex64"):
            compiled(lambda a: a @ a, None)(a.to(torch.complex64))
        assert torch.equal(compiled(lambda a: a @ a, None)(a.long()), a.long() @ a.long())


def test_with_no_guard_a_graph_refuses_to_run_under_batch_invariant(monkeypatch):
    monkeypatch.setattr(backend, "recompile_on_change", lambda _: False)
    a = integers(4, 4)
    with interpreted():
        square = compiled(lambda a: a @ a, None)
        assert torch.equal(square(a).double(), a.double() @ a.double())
        with options(batch_invariant=True), pytest.raises(RuntimeError, match="batch_invariant"):
            square(a)


@pytest.mark.parametrize(("cuda_graphs", "compilations"), [(False, 1), (True, 2)])
def test_cuda_graphs_are_recorded_again_under_other_options(cuda_graphs, compilations):
    a = integers(4, 4)
    with interpreted() as graphs:
        square = compiled(lambda a: a @ a, REPLACE_ALL | {"triton.cudagraphs": cuda_graphs})
        for margin in (0, 8, 0):
            with options(sm_margin=margin):
                square(a)
    assert len(graphs) == compilations


def with_unread_terms(a, b, c, nan):
    """One row and few columns make Inductor's own formula, and a pointwise reader its unfusing."""
    results = []
    for product, left, right in ((torch.addmm, a[0], b[0]), (torch.baddbmm, a, b)):
        for rows in (left, left[..., :1, :]):
            results += [
                product(nan, rows, right, beta=0, alpha=2).neg(),
                product(c, rows * nan, right, beta=2, alpha=0).neg(),
                product(nan, rows * nan, right, beta=0, alpha=0).neg(),
            ]
    return results


@pytest.mark.parametrize("replaces", [False, True])
def test_a_term_whose_scalar_is_zero_is_not_read(replaces, device, monkeypatch):
    monkeypatch.setattr(post_grad, "is_gpu", lambda _: True)
    a, b, c = (integers(*shape, device=device).float() for shape in ((2, 4, 8), (2, 8, 6), (6,)))
    nan = torch.full((1,), torch.nan, device=device)
    with interpreted(), config.patch(shape_padding=False):
        actual = compiled(with_unread_terms, {"cutlass.replace_all": replaces})(a, b, c, nan)
    expected = with_unread_terms(a.double(), b.double(), c.double(), nan.double().nan_to_num())
    torch.testing.assert_close(actual, [x.float() for x in expected], rtol=0, atol=0)
