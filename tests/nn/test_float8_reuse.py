"""`reuse_fp8_weights`: the bits of a run without it, from fewer passes over the weights."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from tests.support.cases import normal
from torch_cutlass import convert, reuse_fp8_weights
from torch_cutlass.nn import Float8Linear
from torch_cutlass.ops.float8 import operands, weights
from torch_cutlass.ops.float8.operands import STRAIGHT, TRANSPOSED, Forms
from torch_cutlass.ops.float8.reuse import reused

BOTH = STRAIGHT + TRANSPOSED
assert_same = partial(assert_close, rtol=0, atol=0)


class Passes(list):
    """The forms that each pass over weights was asked for."""

    def __init__(self):
        super().__init__()
        self.storages = []

    def __hash__(self):
        return id(self)

    def __call__(self, given, recipe, wanted):
        forms = operands.of_weights(given, recipe, wanted)
        self.append(wanted)
        self.storages += [weakref.ref(pair[0].untyped_storage()) for pair in forms if pair]
        return forms

    def copies_alive(self):
        gc.collect(0)
        return sum(storage() is not None for storage in self.storages)


@pytest.fixture
def passes(monkeypatch):
    monkeypatch.setattr(weights, "of_weights", counted := Passes())
    return counted


def layer_and_input(device="cpu", recipe="row"):
    layer = Float8Linear(128, 128, device=device, dtype=torch.bfloat16, recipe=recipe)
    return layer, normal(16, 128, device=device).requires_grad_()


def step(model, x, call=None):
    for each in (x, *model.parameters()):
        each.grad = None
    out = model(x) if call is None else call(x)
    out.sin().sum().backward()
    return [out.detach(), x.grad, *(each.grad for each in model.parameters())]


def on_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@pytest.mark.parametrize("recipe", ["row", "block"])
def test_micro_batches_share_one_pass_that_the_end_frees(recipe, passes, device):
    layer, x = layer_and_input(device, recipe)
    batches = [x, (2 * x).detach().flip(0).requires_grad_()]
    expected = [step(layer, each) for each in batches]
    assert (passes, passes.copies_alive()) == ([BOTH] * 2, 0)
    with reuse_fp8_weights():
        assert_same([step(layer, each) for each in batches], expected)
        assert (passes, passes.copies_alive()) == ([BOTH] * 3, 2)
    assert passes.copies_alive() == 0


def test_stacked_and_transposed_weights_are_reused(passes):
    hf = pytest.importorskip("transformers")
    from transformers.models.llama.modeling_llama import LlamaMLP
    from transformers.pytorch_utils import Conv1D

    mlp = LlamaMLP(hf.LlamaConfig(hidden_size=128, intermediate_size=256))
    model = convert(torch.nn.Sequential(mlp, Conv1D(64, 128)).bfloat16(), "fp8")
    x = normal(16, 128).requires_grad_()
    expected, count = step(model, x), len(passes)
    with reuse_fp8_weights():
        assert_same([step(model, x), step(model, x)], [expected] * 2)
        assert len(passes) == 2 * count
        with torch.no_grad():
            mlp.up_proj.weight.neg_()
        actual = step(model, x)
        assert len(passes) == 2 * count + 1
    assert_same(actual, step(model, x))


def _in_place(layer):
    with torch.no_grad():
        layer.weight[3].neg_()


def _optimizer(layer, **settings):
    torch.optim.AdamW(layer.parameters(), lr=0.1, **settings).step()


class _ThroughData(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["params"][0].data.neg_()


def _new_storages(layer):
    """The last is likely to lie where the first did."""
    values = -layer.weight.detach()
    layer.weight.data = values.new_empty(0)
    layer.weight.data = values.clone()


def _swapped(layer):
    torch.utils.swap_tensors(layer.weight, torch.nn.Parameter(-layer.weight.detach()))


def _compiled(layer):
    torch.compile(_in_place, backend="aot_eager")(layer)


def _negated(layer):
    return {name: -x for name, x in layer.state_dict().items()}


CHANGES = {
    "in place": _in_place,
    "detached": lambda layer: layer.weight.detach().neg_(),
    "foreach": partial(_optimizer, foreach=True),
    "fused": partial(_optimizer, fused=True),
    "an optimizer's data": lambda layer: _ThroughData(layer.parameters()).step(),
    "new storage": _new_storages,
    "new strides": lambda layer: setattr(layer.weight, "data", layer.weight.data.T),
    "new parameter": lambda layer: setattr(layer, "weight", torch.nn.Parameter(-layer.weight)),
    "swap": _swapped,
    "load": lambda layer: layer.load_state_dict(_negated(layer)),
    "assign": lambda layer: layer.load_state_dict(_negated(layer), assign=True),
    "recipe": lambda layer: setattr(layer, "recipe", "block"),
    "compiled": _compiled,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(change, device):
    layer, x = layer_and_input(device)
    with reuse_fp8_weights():
        before = step(layer, x)
        CHANGES[change](layer)
        actual = step(layer, x)
    assert_same(actual, step(deepcopy(layer), x))
    assert not torch.equal(actual[1], before[1])


def test_a_write_through_data_is_seen_between_scopes():
    layer, x = layer_and_input()
    for _ in range(2):
        with reuse_fp8_weights():
            actual = step(layer, x)
        assert_same(actual, step(layer, x))
        layer.weight.data.neg_()


def test_a_view_of_a_flat_parameter_is_never_kept(passes):
    flat = torch.nn.Parameter(normal(128 * 128))
    with reuse_fp8_weights():
        for _ in range(2):
            reused(passes, [flat.view(128, 128)], "row", STRAIGHT)
    assert passes == [STRAIGHT] * 2


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_recomputation_on_another_thread_reuses(is_reentrant, passes, device):
    layer, x = layer_and_input(device)
    expected = step(layer, x)
    passes.clear()
    with reuse_fp8_weights():
        for _ in range(2):
            x.grad = layer.weight.grad = layer.bias.grad = None
            out = checkpoint(layer, x, use_reentrant=is_reentrant)
            on_another_thread(out.sin().sum().backward)
            assert_same([out, x.grad, layer.weight.grad, layer.bias.grad], expected)
    assert passes == ([STRAIGHT, TRANSPOSED] if is_reentrant else [BOTH])


def test_selective_checkpointing_replays_the_calls_that_it_saw():
    layer, x = layer_and_input()
    model = torch.nn.Sequential(layer, deepcopy(layer))
    model[1].reset_parameters()
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: save)
    call = partial(checkpoint, model, use_reentrant=False, context_fn=contexts)
    save, expected = CheckpointPolicy.MUST_SAVE, step(model, x)
    with reuse_fp8_weights():
        assert_same(step(model, x, call), expected)


def test_backward_may_come_after_the_end():
    layer, x = layer_and_input()
    expected = step(layer, x)[1]
    with reuse_fp8_weights():
        outs = layer(x), checkpoint(layer, x, use_reentrant=False)
    assert_same([torch.autograd.grad(out.sin().sum(), x)[0] for out in outs], [expected] * 2)


def test_inference_mode_reuses_and_leaves_training_alone(passes):
    layer, x = layer_and_input()
    with reuse_fp8_weights():
        with torch.inference_mode():
            outs = [layer(x), layer(x)]
        actual = step(layer, x)
    assert passes == [STRAIGHT, BOTH]
    assert_same([*outs, *actual], [actual[0], actual[0], *step(layer, x)])


def test_copies_last_until_the_last_scope_ends_in_any_order(passes):
    layer, x = layer_and_input()
    first, second = reuse_fp8_weights(), reuse_fp8_weights()
    first.__enter__()
    step(layer, x)
    with suppress(KeyError), second:
        first.__exit__(None, None, None)
        step(layer, x)
        assert (passes, passes.copies_alive()) == ([BOTH], 2)
        raise KeyError
    assert passes.copies_alive() == 0


def test_another_thread_is_outside_the_scope(passes):
    layer, x = layer_and_input()

    def elsewhere(scope):
        with scope:
            layer.weight.data.neg_()
            return step(layer, x)

    with reuse_fp8_weights():
        expected = step(layer, x)
        for scope in (nullcontext(), reuse_fp8_weights()):
            assert not torch.equal(on_another_thread(elsewhere, scope)[1], expected[1])
            assert passes.copies_alive() == 2
            layer.weight.data.neg_()


def test_copies_die_with_their_parameter(passes):
    layer, x = layer_and_input()
    with reuse_fp8_weights():
        step(layer, x)
        layer.weight = torch.nn.Parameter(-layer.weight.detach())
        assert passes.copies_alive() == 0


def test_compiled_code_takes_one_graph_and_the_current_weight():
    layer, x = layer_and_input()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with reuse_fp8_weights():
        assert_same(step(layer, x), step(layer, x, compiled))
        _in_place(layer)
        actual = step(layer, x, compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same([actual, step(layer, x, compiled)], [step(layer, x)] * 2)


def test_weights_of_any_rank():
    experts, calls = torch.nn.Parameter(normal(2, 8, 4)), []

    def quantize(given, recipe, wanted):
        calls.append(given[0].shape)
        return Forms((given[0].detach().clone(), None), None)

    with reuse_fp8_weights():
        for view in (experts, experts.mT, experts[1], experts[0]) * 2:
            assert_same(reused(quantize, [view], "row", STRAIGHT).straight[0], view)
    assert len(calls) == 4


@pytest.mark.gpu
def test_a_cuda_graph_neither_reuses_nor_keeps_and_its_writes_are_seen():
    layer, x = layer_and_input("cuda")
    graph = torch.cuda.CUDAGraph()
    with reuse_fp8_weights(), torch.no_grad():
        with torch.cuda.graph(graph):
            layer.weight.data.neg_()
            out = layer(x)
        for _ in range(2):
            before = layer(x)
            graph.replay()
            assert_same([out, layer(x)], [deepcopy(layer)(x)] * 2)
            assert not torch.equal(out, before)


@pytest.mark.gpu
def test_each_stream_has_its_own_copy(passes):
    layer, x = layer_and_input("cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with reuse_fp8_weights(), torch.no_grad():
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**7)
            first = layer(x)
        outs = [layer(x), layer(x)]
        side.synchronize()
    assert_same(outs, [first] * 2)
    assert passes == [STRAIGHT] * 2
