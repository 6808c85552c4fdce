"""A converted model among hooks, patches and modes: their code runs, and the report says so."""

import pickle
from contextlib import contextmanager
from copy import deepcopy

import accelerate
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D

import torch_cutlass
from tests.conversion.test_float8 import kept, mlp
from tests.support.cases import Calls
from tests.support.hf_models import TOKENS, assert_near, build, logits_of
from torch_cutlass import conversion_report, convert

PRECISIONS = [None, "fp8", "fp8_inference"]


def ops_of(function, *args):
    with Calls() as calls:
        function(*args)
    return calls.names


def ours(model):
    report = conversion_report(model)
    return [*report.names("replaced"), *report.names("fused"), *report.names("fp8")]


def dispatched(model):
    return accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("history", ["hooked", "converted and hooked", "unhooked"])
def test_accelerates_hooks_call_the_converted_layers(precision, history):
    model = build("llama", 128, 1)
    reference = convert(deepcopy(model), precision, replace_all=True)
    model = dispatched(convert(model) if history == "converted and hooked" else model)
    if history == "unhooked":
        accelerate.hooks.remove_hook_from_module(model, recurse=True)
    convert(model, precision, replace_all=True)
    assert_near(logits_of(model), logits_of(reference), 1e-5)
    ops, report = ops_of(logits_of, model), conversion_report(model)
    assert "mm" not in ops
    is_fused = "model.layers.0.mlp.forward" in report.names("fused")
    assert len(report.names("fp8")) == (7 if precision else 0)
    assert ops.count("scaled_gemm") == ((4 if is_fused else 7) if precision else 0)
    assert ("gated_gemm" in ops) == (is_fused and not precision)


def test_offloaded_weights_are_not_dropped():
    model = build("llama", 128, 1)
    expected = logits_of(model)
    convert(accelerate.cpu_offload(model, "cpu"), "fp8_inference", replace_all=True)
    assert sum("offloaded" in reason for reason in kept(model).values()) == 7
    assert len(conversion_report(model).names("replaced")) == 8
    assert_near(model(TOKENS).logits, expected, 1e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("patched", ["instance", "class", "converted class"])
@pytest.mark.parametrize("target", ["block", "layer"])
def test_the_report_after_a_patch(precision, patched, target, monkeypatch):
    model = build("llama", 128, 1)
    block = model.model.layers[0].mlp
    module, name = (block, "mlp.forward") if target == "block" else (block.down_proj, "down_proj")
    original = type(module)
    convert(model, precision, replace_all=True)
    if patched == "instance":
        module.forward = torch.zeros_like
    else:
        owner = original if patched == "class" else type(module)
        monkeypatch.setattr(owner, "forward", lambda self, x: torch.zeros_like(x))
    assert not block(torch.randn(4, 128)).any()
    assert not [x for x in ours(model) if x.endswith((name, "mlp.forward"))]


def test_a_prepared_model_is_still_reported_as_fused():
    model = convert(mlp(), replace_all=True)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    try:
        assert conversion_report(accelerator.prepare(model)).names("fused") == ["forward"]
    finally:
        accelerator.state._reset_state(True)


def test_a_patched_layer_takes_no_precision():
    model = convert(mlp(), replace_all=True)
    forward = model[0].forward
    model[0].forward = lambda x: 2 * forward(x)
    assert conversion_report(convert(model, "fp8_inference")).names("fp8") == ["2"]


class SignWeights(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear:
            args = (args[0], args[1].sign(), *args[2:])
        return func(*args, **(kwargs or {}))


@contextmanager
def patching(owner, name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, value)
        yield


LINEAR = F.linear
INTERCEPTIONS = {
    "mode": SignWeights,
    "Linear": lambda: patching(nn.Linear, "forward", lambda m, x: LINEAR(x, m.weight.sign())),
    "F.linear": lambda: patching(F, "linear", lambda x, w, b: LINEAR(x, w.sign(), b)),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("interception", INTERCEPTIONS.values(), ids=INTERCEPTIONS)
def test_code_that_intercepts_linear_layers_runs(precision, interception):
    plain, x = mlp(), torch.randn(4, 64)
    model = convert(deepcopy(plain), precision, replace_all=True)
    before = ours(model)
    with interception():
        assert_near(model(x), plain(x), 1e-5)
        assert ours(model) == []
        assert_near(convert(deepcopy(plain), replace_all=True)(x), plain(x), 1e-5)
    assert ours(model) == before != []


def test_a_compiled_model_sees_a_mode_too():
    plain, x = mlp(), torch.randn(4, 64)
    torch.compiler.reset()
    model = torch.compile(convert(deepcopy(plain), replace_all=True), backend="eager")
    assert_near(model(x), plain(x), 1e-5)
    with SignWeights():
        assert_near(model(x), plain(x), 1e-5)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (nn.GELU, "forward", lambda self, x: x.tanh()),
        (F, "gelu", lambda x, approximate: x.tanh()),
        (nn.Dropout, "forward", lambda self, x: x / 2),
        (nn.Sequential, "forward", lambda self, x: self[0](x)),
    ],
)
def test_a_patch_of_a_fused_step_runs_in_copies_too(owner, name, value):
    plain, x = mlp().insert(2, nn.Dropout()).eval(), torch.randn(4, 64)
    model = convert(deepcopy(plain), replace_all=True)
    stored = pickle.dumps(model)
    with patching(owner, name, value):
        for each in (model, deepcopy(model), pickle.loads(stored)):
            assert_near(each(x), plain(x), 1e-5)


class SignLinear(nn.Linear):
    @property
    def weight(self):
        return self.__getattr__("weight").sign()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_weight_property_is_what_a_layer_multiplies_by(precision):
    plain, x = mlp(), torch.randn(4, 64)
    plain[0].__class__ = SignLinear
    model = convert(
        deepcopy(plain), precision, replace_all=True, exclude=["2"] if precision else []
    )
    assert_near(model(x), plain(x), 1e-5)
    assert not conversion_report(model).names("fused")


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", [nn.Linear, lambda k, n: Conv1D(n, k)], ids=["Linear", "Conv1D"])
@pytest.mark.parametrize("shape", [(1, 128), (4, 128), (1,), ()], ids=str)
def test_a_bias_that_broadcasts(precision, kind, shape):
    plain, x = nn.Sequential(kind(64, 128), *mlp()[1:]), torch.randn(4, 64)
    plain[0].bias = nn.Parameter(torch.randn(shape))
    model = convert(deepcopy(plain), precision, replace_all=True)
    results = [
        (y := m(x), *torch.autograd.grad(y.square().sum(), m[0].bias)) for m in (model, plain)
    ]
    for pair in zip(*results, strict=True):
        assert_near(*pair, 0.15 if precision else 1e-4)


class Gated(nn.Module):
    def __init__(self, activation, up_features=64):
        super().__init__()
        self.gate, self.up = nn.Linear(64, 64, bias=False), nn.Linear(64, up_features, bias=False)
        self.act = activation

    def forward(self, x):
        return self.act(self.gate(x)) * self.up(x)


def test_a_gate_that_broadcasts():
    plain, x = Gated(nn.SiLU(), 1), torch.randn(4, 64)
    assert_near(convert(deepcopy(plain), replace_all=True)(x), plain(x), 1e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_a_head_that_is_resized_later(name, precision):
    model = convert(build(name, 64, 1), precision, replace_all=True)
    expected = logits_of(model)
    model.resize_token_embeddings(320, mean_resizing=False)
    for _ in range(2):
        assert_near(logits_of(model)[..., : expected.shape[-1]], expected, 1e-5)
        left = [x for x in conversion_report(model).names("left") if not x.endswith("forward")]
        assert sum(op in ("mm", "addmm") for op in ops_of(logits_of, model)) == len(left)
        convert(model, precision, replace_all=True)
    assert left == []


@pytest.mark.parametrize("activation", ["gelu", "gelu_new", "gelu_fast", "silu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_fused_block_returns_its_own_dtype_under_autocast(activation, dtype, device):
    first, x = nn.Linear(64, 64), torch.randn(4, 64, device=device)
    blocks = nn.Sequential(first, ACT2FN[activation]), Gated(ACT2FN[activation])
    for plain in (*blocks, nn.Sequential(first, ACT2FN[activation], nn.Linear(64, 64))):
        model = convert(deepcopy(plain.to(device)), replace_all=True)
        with torch.autocast(device, dtype):
            assert conversion_report(model).names("fused") == ["forward"]
            actual, expected = model(x), plain(x)
        assert actual.dtype == expected.dtype
        assert_near(actual, expected, 0.02)


@pytest.mark.parametrize("mode", ["device", "autocast", "flops"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_modes_that_change_no_meaning_keep_our_kernels(mode, precision, device):
    model = convert(build("llama", 128, 1).to(device, torch.bfloat16), precision, replace_all=True)
    model.set_attn_implementation("eager")  # torch 2.11 cannot count grouped queries in SDPA.
    modes = {
        "device": torch.device(device),
        "autocast": torch.autocast(device, torch.bfloat16),
        "flops": FlopCounterMode(display=False),
    }
    with modes[mode]:
        ops, report = ops_of(logits_of, model), conversion_report(model)
    assert "mm" not in ops
    assert ("scaled_gemm" if precision else "gated_gemm") in ops
    assert report.names("fp8" if precision else "fused")


def test_the_report_knows_the_encoders_fast_path():
    layer = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).eval()
    convert(layer, replace_all=True)
    assert {"linear1", "linear2", "forward", "norm1.forward"} <= set(ours(layer))
    with torch.no_grad():
        assert ours(layer) == []


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_batch_invariance_takes_the_products_that_were_left_for_speed(compiled, device):
    model, x = convert(mlp().to(device)), torch.randn(500, 64, device=device)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    run = torch.compile(model, backend=backend, fullgraph=True) if compiled else model
    assert "addmm" in ops_of(model, x)
    run(x)
    with torch_cutlass.options(batch_invariant=True):
        assert conversion_report(model).names("fused") == ["forward"]
        assert "addmm" not in ops_of(model, x)
        out = run(x)
        assert ["cutlass" in code for code in graphs] == ([False, True] if compiled else [])
        assert torch.equal(run(x[:1]), out[:1])


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: convert(nn.Sequential(Doubling(64, 64))),
        lambda: convert(nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))),
        lambda: convert(mlp(), exclude=["2"]),
        lambda: convert(mlp()).append(mlp()),
        lambda: convert(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)),
        lambda: convert(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).eval()),
    ],
)
@torch.no_grad()
def test_batch_invariance_is_refused_where_pytorch_must_run(make):
    model, x = make(), torch.randn(2, 3, 64)
    model(x)
    with (
        torch_cutlass.options(batch_invariant=True),
        pytest.raises(RuntimeError, match="batch_inv"),
    ):
        deepcopy(model)(x)
