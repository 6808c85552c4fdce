"""Norms that write the operands of the FP8 layers that read them."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.cases import Calls, normal
from tests.support.hf_models import batch_for, build, logits_and_gradients
from torch_cutlass import convert
from torch_cutlass.conversion.fusions import norms as fusions
from torch_cutlass.ops.float8 import norms

pytestmark = pytest.mark.parametrize("precision", ["fp8", "fp8_block"])


@pytest.fixture
def written(monkeypatch):
    """For each norm that quantized, whether it wrote the wide result too. A mode would make it."""
    seen, op = [], norms._normalize
    monkeypatch.setattr(norms, "_normalize", lambda *x: seen.append(x[-1]) or op(*x))
    return seen


def apart(run, *arguments):
    """With norms that leave the quantizing to their readers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fusions, "_float8_form", lambda *_: None)
        return run(*arguments)


def assert_same_bits(run, *arguments):
    assert_close(run(*arguments), apart(run, *arguments), rtol=0, atol=0)


def small(precision, device="cpu", name="llama", dtype=torch.bfloat16):
    model = build(name, width=128, layers=1).to(device, dtype)
    model.set_attn_implementation("eager")  # Its gradients have the same bits on every run.
    return convert(model, precision, replace_all=True), batch_for(model, batch=3, length=47)


@pytest.mark.parametrize(("name", "count"), [("llama", 2), ("gpt2", 1)])
def test_the_bits_are_those_of_quantizing_the_result(name, count, precision, device, written):
    model, inputs = small(precision, device, name)
    assert_same_bits(logits_and_gradients, model.eval(), inputs)
    assert written == [False] * count
    with torch.no_grad():
        assert_same_bits(lambda: model(inputs[0].to(device)).logits)
    assert written == [False] * 2 * count


def test_under_autocast_and_checkpointing(precision, device, written):
    model, inputs = small(precision, device, dtype=torch.float32)
    model.train()
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        expected = apart(logits_and_gradients, model, inputs)
        results = logits_and_gradients(model, inputs)
        model.gradient_checkpointing_enable()
        assert_close(logits_and_gradients(model, inputs), results)
    assert written == [False] * 6
    # Apart, attention's layers quantize an FP32 result.
    for key, value in expected.items():
        assert (results[key] - value).norm() < 0.15 * value.norm(), key


def test_the_layers_save_nothing_that_the_norm_does_not(precision):
    model, inputs = small(precision)

    def saved_bytes():
        storages = {}

        def note(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            model(inputs[0])
        return sum(storage.nbytes() for storage in storages.values())

    # Two norms' results in FP8, less the terms.
    tokens = inputs[0].numel()
    assert apart(saved_bytes) - saved_bytes() >= 2 * (tokens * 128 - 8 * (tokens + 128))


@pytest.mark.parametrize(
    ("name", "count"),
    [
        *((name, 1) for name in ("input_layernorm", "self_attn", "self_attn.k_proj")),
        *((name, 1) for name in ("post_attention_layernorm", "mlp", "mlp.up_proj")),
        ("self_attn.o_proj", 2),
    ],
)
def test_a_hook_sees_the_real_values(name, count, precision, written):
    (model, inputs), seen = small(precision), []

    def note(_, args, kwargs, out):
        seen.append(out if "norm" in name else (*args, kwargs.get("hidden_states"))[0])

    def run():
        return logits_and_gradients(model, inputs), seen.pop()

    model.model.layers[0].get_submodule(name).register_forward_hook(note, with_kwargs=True)
    assert_same_bits(run)
    assert written == [False] * count


def test_modes_and_adapters_get_the_wide_result_too(precision, written):
    model, inputs = small(precision)
    with Calls() as calls:
        logits_and_gradients(model, inputs)
    assert calls.names.count("_quantize_normed") == 2
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=8, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build("llama", width=128, layers=1).bfloat16(), settings)
    assert_same_bits(logits_and_gradients, convert(model, precision, replace_all=True), inputs)
    assert written == [True, True, True, False]


@pytest.mark.parametrize("name", ["self_attn", "self_attn.q_proj"])
def test_a_compiled_reader_gets_the_real_values(name, precision, written):
    model, inputs = small(precision)
    torch.compiler.reset()
    model.model.layers[0].get_submodule(name).compile(backend="eager")
    with torch.no_grad():
        assert_same_bits(lambda: model(inputs[0]).logits)
    assert written == [False]


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        y = self.second(self.first(x).relu())
        return y.cumsum(0)


class LateReader(Reader):
    def forward(self, x):
        y = self.second(self.first(x).relu())
        return y.cumsum(0) + x


class Block(nn.Module):
    def __init__(self, reader):
        super().__init__()
        self.norm, self.reader = nn.LayerNorm(64), reader()

    def forward(self, x):
        return x + self.reader(self.norm(x))


class KeepingBlock(Block):
    def forward(self, x):
        normed = self.norm(x)
        y = self.reader(normed)
        return x + y + normed


class AliasingBlock(Block):
    def forward(self, x):
        kept = normed = self.norm(x)
        normed = self.reader(normed)
        return x + normed + kept


def step(model, x):
    out = model(x)
    return out, torch.autograd.grad(out.sum(), [y for y in model.parameters() if y.requires_grad])


@pytest.mark.parametrize(
    ("block", "reader", "count"),
    [
        (Block, Reader, 1),
        (Block, LateReader, 0),
        (KeepingBlock, Reader, 0),
        (AliasingBlock, Reader, 0),
    ],
)
def test_any_other_reader_rules_it_out(block, reader, count, precision, written):
    model = convert(block(reader).bfloat16(), precision, replace_all=True)
    assert_same_bits(step, model, normal(9, 64))
    assert written == [False] * count


def test_what_changes_after_conversion_is_followed(precision, written):
    model, x = convert(Block(Reader).bfloat16(), precision, replace_all=True), normal(9, 64)
    wide, patched, frozen = (deepcopy(model) for _ in range(3))
    wide.reader.first = nn.Linear(64, 64).bfloat16()
    patched.reader.forward = lambda y: Reader.forward(patched.reader, y) * y
    frozen.norm.requires_grad_(False)  # It then saves no input for the layers to share.
    for each in (wide, patched, frozen):
        assert_same_bits(step, each, x)
    assert written == []
    assert_same_bits(step, deepcopy(model), x)
    assert written == [False]
