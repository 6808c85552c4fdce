"""`convert` on hand-written modules: what it fuses, what it must not, and what comes later."""

import gc
import weakref
from copy import deepcopy
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

import torch_cutlass
from tests.support.cases import Calls, assert_as_accurate, results_and_gradients
from torch_cutlass import conversion_report, convert
from torch_cutlass.catalog.epilogues.activations import FORMULAS
from torch_cutlass.catalog.epilogues.nodes import sigmoid
from torch_cutlass.nn.converted import choice
from torch_cutlass.ops.dispatch import activations

WIDTH = 8
FLAGS = {"double": False}


class Block(nn.Module):
    def __init__(self, act=None, bias=False):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH, bias) for _ in range(3))
        self.act, self.drop = act or nn.GELU(), nn.Dropout(0.5)
        self.scale, self.approximate = 1.0, "none"

    def forward(self, x):
        return self.c(self.act(self.a(x)))


def block_with(forward, **arguments):
    """Under a name that must not sway `convert`."""
    return type("LlamaMLP", (Block,), {"forward": forward})(**arguments)


def with_a_copy(model):
    """The converted model, and an unconverted one."""
    return convert(deepcopy(model.double()), replace_all=True), model


def assert_alike(ours, theirs):
    x = 20 * torch.randn(2, 3, WIDTH, dtype=torch.float64)
    results = []
    for model in (ours, theirs):
        torch.manual_seed(1)
        model.zero_grad()
        inputs = x.clone().requires_grad_()
        out = model(inputs)
        out.square().sum().backward()
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        results.append([out, inputs.grad, *gradients])
    torch.testing.assert_close(*results)


def details(model, outcome):
    return [entry.detail for entry in conversion_report(model).entries if entry.outcome == outcome]


def ops_of(model, dtype=torch.float64):
    x = torch.ones(3, WIDTH, dtype=dtype)
    with torch.no_grad(), Calls() as calls:
        model(x)
    return calls.names


@pytest.mark.parametrize(
    ("forward", "formula"),
    [
        (Block.forward, "c(gelu(a))"),
        (lambda self, x: self.c(F.gelu(self.a(x), approximate="tanh")), "c(gelu_tanh(a))"),
        (lambda self, x: self.drop(self.c(self.a(x).relu())), "c(relu(a))"),
        (lambda self, x: self.c(self.drop(torch.relu(self.a(x)))), "c(relu(a))"),
        (lambda self, x: F.silu(self.a(self.drop(x)), inplace=True), "silu(a)"),
        (lambda self, x: self.c(F.silu(self.a(x)) * self.b(x)), "c(silu(a) * b)"),
        (lambda self, x: self.c(self.drop(self.a(x) * self.act(self.b(x)))), "c(gelu(b) * a)"),
        (lambda self, x: self.act(self.a(x)) * self.b(x), "gelu(a) * b"),
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_a_proved_pattern_is_fused(forward, formula, training):
    ours, theirs = with_a_copy(block_with(forward).train(training))
    assert details(ours, "fused") == [formula]
    assert not {"relu", "gelu", "silu", "silu_", "mm"} & set(ops_of(ours))
    assert_alike(ours, theirs)


def _by_flag(self, x):
    return self.c(self.act(self.a(x))) if self.scale == 1 else x


def _by_data(self, x):
    hidden = self.act(self.a(x))
    return self.c(hidden) if x.sum() > 0 else hidden


def _by_type(self, x):
    return x if isinstance(x, torch.Tensor) else self.c(self.act(self.a(x)))


def _remembering(self, x):
    self.hidden = self.act(self.a(x))
    return self.c(self.hidden)


def _with_a_dead_call(self, x):
    _ = self.drop(x)
    return self.c(self.act(self.a(x)))


def _in_place(self, x):
    hidden = alias = self.a(x)
    hidden *= 2
    return self.c(self.act(alias))


def _flagged_gelu(x):
    return 2 * F.gelu(x) if FLAGS["double"] else F.gelu(x)


@pytest.mark.parametrize(
    ("forward", "formulas"),
    [
        (_by_flag, ["c(gelu(a))"]),
        (_by_data, ["gelu(a)"]),
        (_by_type, []),
        (_remembering, []),
        (_with_a_dead_call, ["c(gelu(a))"]),
        (_in_place, []),
        (lambda self, x: self.c(_flagged_gelu(self.a(x))), []),
        (lambda self, x: self.c(self.act(self.a(x)) * self.scale), ["c(gelu(a))"]),
        (lambda self, x: self.c(F.gelu(self.a(x), approximate=self.approximate)), ["c(gelu(a))"]),
        (lambda self, x: self.c(self.act(self.a(x)) + self.b(x)), ["gelu(a)", "b + residual"]),
        (lambda self, x: self.c(self.act(self.a(x)) * self.b(self.drop(x))), ["gelu(a)"]),
        (lambda self, x: self.c(self.act(self.a(x)) * x), ["gelu(a)"]),
        (lambda self, x: self.c(self.act(self.a(x)).detach()) + x, ["gelu(a)"]),
        (lambda self, x: self.c(torch.tanh(self.a(x))), []),
    ],
)
def test_other_code_is_fused_only_in_part(forward, formulas):
    ours, theirs = with_a_copy(block_with(forward))
    assert details(ours, "fused") == formulas
    if not formulas:
        assert type(ours) is type(theirs)
        [reason] = details(ours, "left")
        assert reason.startswith("not fused: it ")
    assert_alike(ours, theirs)
    for block in (ours, theirs):
        block.scale, block.approximate = 2.0, "tanh"
    assert_alike(ours, theirs)


def activation_with(forward):
    return type("GELU", (nn.Module,), {"forward": forward})()


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (nn.ReLU(inplace=True), "relu"),
        (nn.SiLU(), "silu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (F.gelu, "gelu"),
        (partial(F.gelu, approximate="tanh"), "gelu_tanh"),
        (lambda x: x * torch.sigmoid(x), "silu"),
        (activation_with(lambda self, x: x * (1 + torch.erf(x / 2**0.5)) / 2), "gelu"),
        (nn.ReLU6(), None),
        (nn.LeakyReLU(1e-12), None),
        (nn.PReLU(init=0), None),
        (_flagged_gelu, None),
        (lambda x: x * torch.sigmoid(1.702 * x), "quick_gelu"),
        (lambda x: x * torch.sigmoid(1.7 * x), None),
        (lambda x: x.relu() - (x - 1000).relu(), None),
        (activation_with(lambda self, x: x * torch.sigmoid(x.detach())), None),
        (activation_with(lambda self, x: F.gelu(x) * torch.is_grad_enabled()), None),
    ],
)
def test_an_activation_is_known_by_what_it_computes(activation, name):
    ours, theirs = with_a_copy(Block(activation, bias=True))
    assert details(ours, "fused") == ([f"c({name}(a))"] if name else [])
    assert_alike(ours, theirs)


def test_a_gate_with_biases_is_fused():
    gated = block_with(lambda self, x: self.c(self.act(self.a(x)) * self.b(x)), bias=True)
    ours, theirs = with_a_copy(gated)
    assert details(ours, "fused") == ["c(gelu(a) * b)"]
    assert_alike(ours, theirs)


def sequential():
    linear = partial(nn.Linear, WIDTH, WIDTH)
    relu = nn.ReLU()
    return nn.Sequential(nn.LayerNorm(WIDTH), linear(), relu, linear(), relu, linear(), nn.Tanh())


def test_a_sequential_is_fused_and_may_be_sliced():
    ours, theirs = with_a_copy(sequential())
    assert details(ours, "fused") == ["3(relu(1))"]
    assert_alike(ours, theirs)
    assert_alike(ours[1:4], theirs[1:4])


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.append(nn.Sigmoid()),
        lambda model: model.insert(2, nn.Tanh()),
        lambda model: model.pop(2),
        lambda model: model.insert(2, model.pop(6)),
    ],
)
def test_a_sequential_may_be_edited(edit):
    models = with_a_copy(sequential())
    for model in models:
        edit(model)
    assert_alike(*models)


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


class LoRA(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x


def _adapt(block):
    adapter = LoRA(WIDTH, WIDTH, bias=False, dtype=torch.float64)
    adapter.weight = block.a.weight
    block.a = adapter


def _patch(block):
    forward = block.a.forward
    block.a.forward = lambda x: 2 * forward(x)


CHANGES = {
    "layer hook": lambda block: block.a.register_forward_hook(lambda _, args, out: 2 * out),
    "pre-hook": lambda block: block.c.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "act hook": lambda block: block.act.register_forward_hook(lambda _, args, out: 2 * out),
    "drop hook": lambda block: block.drop.register_forward_hook(lambda _, args, out: 2 * out),
    "block hook": lambda block: block.register_forward_hook(lambda _, args, out: 2 * out),
    "backward hook": lambda block: block.c.register_full_backward_hook(lambda _, g, o: (2 * g[0],)),
    "act replaced": lambda block: setattr(block, "act", nn.SiLU()),
    "act changed": lambda block: setattr(block.act, "approximate", "tanh"),
    "dropout on": lambda block: block.train(),
    "bias added": lambda block: setattr(block.b, "bias", nn.Parameter(torch.ones(WIDTH).double())),
    "parametrized": lambda b: parametrize.register_parametrization(b.a, "weight", Doubled()),
    "pruned": lambda block: prune.l1_unstructured(block.a, "weight", 0.5),
    "adapter": _adapt,
    "patched": _patch,
}


def _gated_with_dropout(self, x):
    return self.c(self.drop(self.act(self.a(x)) * self.b(x)))


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_change_to_a_block_takes_effect(change, when):
    theirs = block_with(_gated_with_dropout).double().eval()
    ours = deepcopy(theirs)
    steps = [change, partial(convert, replace_all=True)]
    for step in steps if when == "before" else reversed(steps):
        step(ours)
    change(theirs)
    assert_alike(ours, theirs)


def test_a_patch_of_the_class_takes_effect():
    ours, theirs = with_a_copy(block_with(Block.forward))
    type(theirs).forward = lambda self, x: self.b(x)
    assert_alike(ours, theirs)


def test_a_block_is_fused_again_once_its_hook_is_gone():
    ours, _ = with_a_copy(Block())
    with ours.act.register_forward_hook(lambda *_: None):
        assert ops_of(ours) == ["linear", "gelu", "linear"]
        assert details(ours, "left") == ["not fused: a child is hooked, or has changed"]
    assert ops_of(ours) == ["linear", "linear"]


def test_converting_again_only_changes_the_choice():
    ours, _ = with_a_copy(Block())
    classes = [type(module) for module in ours.modules()]
    assert ops_of(convert(ours, replace_all=True)) == ["linear", "linear"]
    assert ops_of(convert(ours)) == ["mm", "gelu", "mm"]
    assert [type(module) for module in ours.modules()] == classes


def test_layers_that_must_stay_are_reported():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    layers = [LoRA(2, 2), normed, nn.LazyLinear(2), nn.MultiheadAttention(2, 1)]
    model = convert(nn.ModuleList([*layers, torch_cutlass.nn.Linear(2, 2)]), replace_all=True)
    causes = ["forward of its own", "parametrization", "lazy", "MultiheadAttention"]
    for cause, reason in zip(causes, details(model, "left"), strict=True):
        assert cause in reason
    assert not details(model, "replaced")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_modules_that_read_weights_themselves_keep_working(mode):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)
    models = with_a_copy(nn.TransformerEncoder(layer, 2).eval())
    x, padding = torch.randn(2, 3, WIDTH).double(), torch.arange(3) > torch.tensor([[1], [2]])
    with mode():
        torch.testing.assert_close(*(model(x, src_key_padding_mask=padding) for model in models))


class OnlyLinear(torch.Tensor):
    """Like a quantized weight, it gives `F.linear` a meaning of its own."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        out = super().__torch_function__(function, types, args, kwargs)
        return 2 * out.as_subclass(torch.Tensor) if function is F.linear else out


def test_special_tensors_stay_with_pytorch():
    models = with_a_copy(Block(nn.ReLU()))
    rows = [torch.randn(length, WIDTH).double() for length in (2, 3)]
    jagged = torch.nested.nested_tensor(rows, layout=torch.jagged)
    torch.testing.assert_close(*(model(jagged).values() for model in models))
    torch.testing.assert_close(*(model(rows[0].to_sparse()) for model in models))
    for model in models:
        model.c.weight = nn.Parameter(model.c.weight.detach().as_subclass(OnlyLinear))
    torch.testing.assert_close(*(model(rows[0]) for model in models))


def test_the_policy_is_asked_about_each_calls_dtype_and_only_once(monkeypatch):
    asked = []

    def only_bf16(dtype, device, **_):
        asked.append(dtype)
        return None if dtype == torch.bfloat16 else "slower"

    monkeypatch.setattr(choice, "why_keep_pytorch", only_bf16)
    monkeypatch.setattr(choice, "_remembered", cache(choice._remembered.__wrapped__))
    model = convert(Block())
    assert ops_of(model, torch.float32) == ["mm", "gelu", "mm"]
    with torch.autocast("cpu", torch.bfloat16):
        assert ops_of(model, torch.float32).count("linear") == 2
    assert ops_of(model.bfloat16(), torch.bfloat16) == ["linear", "linear"]
    assert asked == [torch.float32, torch.bfloat16]


def test_a_model_converted_on_the_cpu_moves_and_trains_under_autocast(device):
    theirs = Block(bias=True)
    ours = convert(deepcopy(theirs), replace_all=device == "cpu").to(device)

    def under_autocast(model):
        def run(x):
            with torch.autocast(x.device.type, torch.bfloat16):
                return deepcopy(model).to(x)(x)

        return run

    inputs = [torch.randn(150, WIDTH, device=device)]
    assert_as_accurate(under_autocast(ours), under_autocast(theirs), inputs)
    with Calls() as calls:
        results_and_gradients(under_autocast(ours), inputs)
    assert "_activation_bias_grad" in calls.names


@pytest.mark.parametrize("replace_all", [True, False])
def test_a_sequential_compiles_whole_once_for_all_sizes_and_exports(replace_all):
    theirs = sequential().double()
    ours = convert(deepcopy(theirs), replace_all=replace_all)
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_alike(compiled, theirs)
    x = torch.randn(5, 7, WIDTH).double().requires_grad_()
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(x), theirs(x))
    exported = torch.export.export(ours, (x,))
    assert ("cutlass" in exported.graph_module.code) == replace_all
    torch.testing.assert_close(exported.module()(x), theirs(x))


def test_a_converted_model_is_freed_without_the_garbage_collector():
    model = convert(Block(), replace_all=True)
    gc.collect()
    weight = weakref.ref(model.a.weight)
    del model
    assert weight() is None


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": {}}, TypeError, "convert: model is a dict, but must be a torch.nn.Module"),
        ({"precision": "fp4"}, ValueError, "'fp4', but must be None or one of 'fp8', 'fp8_block'"),
        ({"exclude": "a"}, TypeError, "convert: exclude is 'a', but must be a list"),
        ({"replace_all": "no"}, TypeError, "convert: replace_all is 'no', but must be True or"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        convert(**{"model": Block(), **arguments})


def test_an_activation_that_has_only_a_formula_is_recognised(monkeypatch):
    monkeypatch.setitem(FORMULAS, "swish2", lambda x: x * sigmoid(2 * x))
    monkeypatch.setitem(activations.ACTIVATIONS, "swish2", activations.by_formula("swish2"))
    model = convert(Block(lambda x: x * torch.sigmoid(2 * x)), replace_all=True)
    assert details(model, "fused") == ["c(swish2(a))"]
