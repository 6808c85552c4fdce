"""Users' epilogues on the GPU, with the kernels that tests/support/epilogue_cases.py builds."""

import pytest
import torch

from tests.support.epilogue_cases import BUILT, Case, check, operands
from torch_cutlass import options
from torch_cutlass.runtime.dispatch import record_plans

COMMAND = "python -m tests.support.epilogue_cases"
each_case = pytest.mark.parametrize("name", BUILT)


def built(name, *sizes):
    tensors = operands(name, *sizes, "cuda")
    if not BUILT[name].fused.explain(*tensors).is_built:
        pytest.skip(f"needs `{COMMAND}`, with the same TORCH_CUTLASS_CACHE")
    return tensors


@each_case
@pytest.mark.parametrize("sizes", [(1, 256, 64), (24, 136, 72), (333, 1, 64), (333, 77, 50)])
def test_small_and_awkward_sizes(name, sizes):
    check(name, *built(name, *sizes))


@each_case
def test_each_kernel_forward_and_one_finish_backward(name):
    tensors = built(name, 1100, 1032, 128)
    plan = BUILT[name].fused.explain(*tensors)
    with record_plans() as records:
        check(name, *tensors)
    forward, backward = (record.plan for record in records[:2])
    assert forward.spec.op == plan.spec.op == "epilogue"
    assert {step.entry for step in backward.steps} == {"finish"}
    graph = f"_e{plan.spec.epilogue.id:x}"
    for kernel in (x for x in (plan.kernel, *plan.rejected) if x.endswith(graph)):
        with options(kernel=kernel):
            forced = BUILT[name].fused(*tensors)
        torch.testing.assert_close(forced, BUILT[name].fused(*tensors))


@each_case
def test_unbuilt(name, monkeypatch):
    fn, *rest = BUILT[name]
    monkeypatch.setitem(BUILT, name, Case(lambda z, *tensors: fn(z * 0.5, *tensors), *rest))
    tensors = operands(name, 200, 136, 64, "cuda")
    assert BUILT[name].fused.explain(*tensors).ends_in_pytorch
    check(name, *tensors)


@each_case
@pytest.mark.parametrize("is_built", [True, False])
def test_a_cuda_graph_replays_it(name, is_built):
    fn, *rest = BUILT[name]
    fused = Case(fn if is_built else lambda z, *x: fn(z * torch.tensor(0.5), *x), *rest).fused
    a, *others = built(name, 200, 136, 64)
    fused(a, *others)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = fused(a, *others)
    a.neg_()
    graph.replay()
    torch.testing.assert_close(results, fused(a, *others), rtol=0, atol=0)


@each_case
def test_compiled_code_runs_the_same_kernels(name):
    fused, tensors = BUILT[name].fused, built(name, 200, 136, 64)
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True)
    with record_plans() as records:
        results = compiled(*tensors)
    assert [record.plan.kernel for record in records] == [fused.explain(*tensors).kernel]
    torch.testing.assert_close(results, fused(*tensors))


def test_autocast_finds_the_build():
    fused, (a, b, residual) = BUILT["residual"].fused, built("residual", 200, 136, 64)
    with torch.autocast("cuda", torch.bfloat16):
        assert fused.explain(a.float(), b.float(), residual).is_built
        lowered = fused(a.float(), b.float(), residual)
    assert torch.equal(lowered, fused(a, b, residual))
