"""The ops and modules under `torch.compile` and `torch.export`."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.cases import (
    assert_exact,
    integers,
    normal,
    results_and_gradients,
    run_python,
    wide,
)
from torch_cutlass import gated_gemm, gemm, gemm_, linear, nn, options

ops = torch.ops.cutlass
A, B, PRODUCT = (2, 5, 16), (16, 21), (2, 5, 21)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.mark.parametrize(
    ("name", "shapes", "keywords"),
    [
        ("gemm", [A, B, (21,), (5, 1)], {"alpha": 2.0, "activation": "relu"}),
        ("gemm", [A, B], {"out_dtype": torch.float32}),
        ("gemm_", [PRODUCT, A, B], {"beta": 2.0}),
        ("linear", [A, (21, 16), (21,)], {}),
        ("gated_gemm", [A, B, B], {"activation": "relu"}),
        ("_gemm_saving", [A, B], {"activation": "relu"}),
        ("_gated_gemm_saving", [A, B, B], {"activation": "relu"}),
        ("_activation_grad", [A, B, PRODUCT], {"activation": "relu"}),
        ("_activation_bias_grad", [A, B, PRODUCT], {"activation": "relu"}),
        ("_gate_grad", [A, B, PRODUCT, PRODUCT], {"activation": "relu"}),
        ("_realign", [PRODUCT], {}),
    ],
)
def test_opcheck(name, shapes, keywords, device):
    # The gradient ops reach their own kernels only when nothing needs a gradient.
    trains = name != "gemm_" and not name.endswith("_grad")
    inputs = [integers(*shape, device=device).requires_grad_(trains) for shape in shapes]
    outcome = torch.library.opcheck(getattr(ops, name).default, inputs, keywords)
    assert set(outcome.values()) == {"SUCCESS"}


def _layers(x, weight, bias):
    hidden = linear(x, weight, bias, activation="relu")
    return gated_gemm(gemm(hidden, weight, c=x, beta=2), weight.T, weight.T)


def test_one_graph_serves_every_m(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(_layers, backend=counter, fullgraph=True, dynamic=True)
    for m in (8, 17, 512):
        inputs = [normal(*shape, device=device) for shape in ((m, 24), (21, 24), (21,))]
        # Only eager mode realigns a gradient of symbolic width, which may change the K split.
        with options(batch_invariant=True):
            actual, expected = (results_and_gradients(f, inputs) for f in (compiled, _layers))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert counter.frame_count == 1


@pytest.mark.parametrize("module_type", [nn.MLP, nn.GatedMLP])
def test_a_compiled_block_keeps_its_fusions_for_every_m(module_type, device):
    module = module_type(24, 40, 21, device=device)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(module, backend=counter, fullgraph=True, dynamic=True)

    def step(block, x):
        with torch.autocast(device, torch.bfloat16):
            out = block(x)
        return out, torch.autograd.grad(out, [x, *module.parameters()], out.detach())

    for m in (8, 17, 512):
        x = torch.randn(3, m, 24, device=device, requires_grad=True)
        torch.testing.assert_close(step(compiled, x), step(module, x), rtol=0, atol=0)
    assert counter.frame_count == 1
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(compiled, x)
    fused = "_activation_bias_grad" if module_type is nn.MLP else "_gate_grad"
    assert {f"cutlass::{fused}", "cutlass::_realign"} <= {event.name for event in profile.events()}


def test_inductor_trains_through_an_unaligned_layer(device):
    def layer(x, weight):
        return linear(x, weight)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    weight = torch.nn.Parameter(integers(21, 24, device=device))
    for m in (8, 17):
        x, grad = integers(3, m, 24, device=device), integers(3, m, 21, device=device)
        out = compiled(x.requires_grad_(), weight)
        grad_x, grad_weight = torch.autograd.grad(out, (x, weight), grad)
        assert_exact(out, wide(x) @ wide(weight).T)
        assert_exact(grad_x, wide(grad) @ wide(weight))
        assert_exact(grad_weight, wide(grad).flatten(0, 1).T @ wide(x).flatten(0, 1))


def test_a_compiled_write_in_place_reaches_its_tensor(device):
    out, a, b = (integers(24, 24, device=device) for _ in range(3))
    expected = wide(out) + wide(a) @ wide(b).T
    torch.compile(lambda: gemm_(out, a, b.T), backend="aot_eager", fullgraph=True)()
    assert_exact(out, expected)


def test_dynamo_stays_out_of_the_kernels():
    def skipped(x):
        return ops.gemm(x, x, activation="relu")

    eager_frame = torch.compiler.disable(skipped, recursive=False)
    counter = CompileCounterWithBackend("eager")
    x = integers(8, 8).requires_grad_()
    out = torch.compile(lambda: eager_frame(x), backend=counter)()
    assert_exact(out, (wide(x) @ wide(x)).relu())
    assert counter.frame_count == 0


def test_export_keeps_m_dynamic():
    module = torch.nn.Sequential(nn.Linear(16, 24, activation="gelu"), nn.GatedMLP(24, 40))
    dynamic = ({0: torch.export.Dim("m")},)
    program = torch.export.export(module, (torch.randn(8, 16),), dynamic_shapes=dynamic)
    x = torch.randn(17, 16)
    torch.testing.assert_close(program.module()(x), module(x), rtol=0, atol=0)


def test_eager_use_imports_no_compiler():
    script = (
        "import sys, torch, torch_cutlass;"
        "torch_cutlass.nn.MLP(8, 8)(torch.ones(2, 8)).sum().backward();"
        "print(*{'sympy', 'torch._dynamo', 'cutlass'} & set(sys.modules))"
    )
    assert not run_python("-c", script).strip()
