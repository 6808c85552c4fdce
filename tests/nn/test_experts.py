"""`nn.Experts` against loops over tokens and over experts."""

import weakref
from functools import partial
from itertools import product

import pytest
import torch
from torch.autograd import gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from tests.support.cases import Calls, assert_as_accurate, normal, results_and_gradients, wide
from tests.support.experts_cases import (
    as_function,
    expert_by_expert,
    layer,
    routed,
    step,
    token_by_token,
)
from tests.support.reference import ACTIVATIONS
from torch_cutlass import nn
from torch_cutlass.ops.grouped.sort_by_expert import sort_by_expert

# The last would be expert 1 if it were cut to 32 bits, and those before it if cut to 8 or 16.
NO_EXPERT = [-1, -100, 2**11 + 1, 2**16 + 1, 2**32 + 1]


def assert_same_bits(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("experts", [1, 5, 255, 256, 1024])
@pytest.mark.parametrize("tokens", [3, 2500])  # PyTorch sorts short and long rows differently.
def test_the_sort_is_stable_and_puts_other_ids_last(experts, tokens, device):
    ids = torch.randint(experts + 1, (tokens, 5))
    ids[1] = torch.tensor(NO_EXPERT)
    keys = [x if 0 <= x < experts else experts for x in ids.flatten().tolist()]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    rows = {choice: row for row, choice in enumerate(order) if keys[choice] < experts}
    routing = sort_by_expert(ids.to(device), experts)
    assert routing.choices.tolist() == order
    assert routing.sources.tolist() == [choice // 5 for choice in order]
    assert routing.positions.flatten().tolist() == [rows.get(i, -1) for i in range(len(keys))]
    counts = torch.tensor(keys).bincount(minlength=experts)[:experts]
    assert routing.offs.tolist() == counts.cumsum(0).tolist()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_values_and_gradients_are_those_of_a_loop_over_tokens(activation):
    module = layer(activation=activation)
    tokens, ids, weights = routed(module, 9, k=5)
    ids[0], ids[1], ids[2, 1] = 3, torch.tensor(NO_EXPERT), 5
    inputs = [tokens, weights, *module.parameters()]
    functions = as_function(module, ids), token_by_token(ids, activation)
    assert_close(*(results_and_gradients(function, inputs, normal) for function in functions))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("sizes", "count"),
    [((8, 264, 136), 500), ((8, 264, 136), 2), ((5, 67, 35), 90)],
    ids=["aligned", "decode", "unaligned"],
)
def test_it_is_as_accurate_as_pytorch(sizes, count, dtype, device):
    module = layer(*sizes, dtype=dtype, device=device)
    tokens, ids, weights = routed(module, count, k=4)
    ids[ids == 2] = -1
    inputs = [tokens, weights, *module.parameters()]
    assert_as_accurate(as_function(module, ids), expert_by_expert(ids), inputs)


def test_a_choice_of_no_expert_is_not_felt_whatever_it_holds(device):
    module = layer(dtype=torch.bfloat16, device=device)
    tokens, ids, weights = routed(module, 12)
    grad = normal(*tokens.shape, device=device)
    ids[4], ids[7, 1] = 5, -1
    expected = step(module, tokens, ids, weights, grad)
    tokens[4] = grad[4] = weights[4] = weights[7, 1] = torch.nan
    out, grad_tokens, grad_weights, *_ = actual = step(module, tokens, ids, weights, grad)
    assert_same_bits(actual, expected)
    assert not any(x.any() for x in (out[4], grad_tokens[4], grad_weights[4], grad_weights[7, 1]))


@pytest.mark.parametrize(
    ("leading", "k"), [((), 2), ((2, 3), 1), ((0,), 2), ((2, 0), 2), ((3,), 0)]
)
def test_any_leading_axes_work_and_so_do_empty_ones(leading, k, device):
    module = layer(dtype=torch.bfloat16, device=device)
    tokens, ids, weights = routed(module, *leading, k=k)
    grad = normal(*tokens.shape, device=device)
    actual = step(module, tokens, ids.int(), weights, grad)
    assert [x.shape for x in actual[:3]] == [tokens.shape, tokens.shape, weights.shape]
    flat = step(module, *(x[None].flatten(0, -2) for x in (tokens, ids, weights, grad)))
    assert_same_bits([x.flatten() for x in actual], [x.flatten() for x in flat])
    assert all(bool(x.any()) == (ids.numel() > 0) for x in actual)


def test_strided_inputs_and_parameters_get_gradients_in_their_layout(device):
    module = layer(dtype=torch.bfloat16, device=device)
    tokens, ids, weights = routed(module, 20)
    for parameter in module.parameters():
        parameter.data = parameter.data.mT.contiguous().mT
    tokens, ids, weights = (x.T.contiguous().T for x in (tokens, ids, weights))
    inputs = [tokens, weights, *module.parameters()]
    assert_as_accurate(as_function(module, ids), expert_by_expert(ids), inputs)
    gradients = step(module, tokens, ids, weights, tokens.new_ones(()).expand_as(tokens))[3:]
    assert [x.stride() for x in gradients] == [x.stride() for x in module.parameters()]


@pytest.mark.parametrize("needs", list(product([False, True], repeat=4))[1:], ids=str)
def test_backward_multiplies_only_what_is_needed(needs):
    module = layer()
    tokens, ids, weights = routed(module, 7)
    inputs = [tokens, weights, *module.parameters()]
    grad = torch.randn_like(tokens)
    expected = step(module, tokens, ids, weights, grad)[1:]
    leaves = [x.detach().requires_grad_(need) for x, need in zip(inputs, needs, strict=True)]
    out = as_function(module, ids)(*leaves)
    with Calls() as calls:
        out.backward(grad)
    wanted = [x if need else None for x, need in zip(expected, needs, strict=True)]
    assert_same_bits([x.grad for x in leaves], wanted)
    needs_tokens, _, needs_gate_up, needs_down = needs
    assert calls.names.count("grouped_gemm") == needs_tokens + needs_gate_up + needs_down
    assert calls.names.count("_grouped_gate_grad") == 1
    assert not {"slice_backward", "cat", "add", "clone", "copy_", "_sum_rows"} & set(calls.names)


class PeakBytes(TorchDispatchMode):
    """The most that the results of ops held at one time."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.alive.update(x.untyped_storage() for x in tree_leaves(out))
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return out


def test_temporaries_are_freed_as_early_as_they_can_be():
    count, k, width, inner = 64, 8, 128, 48  # In the proportions of a real layer.
    module = layer(16, width, inner)
    tokens, ids, weights = routed(module, count, k=k)
    grad = torch.randn_like(tokens)
    with PeakBytes() as memory:
        step(module, tokens, ids, weights, grad)
    # Both weights' gradients, the operands of the last, and two token matrices.
    gradients = sum(x.numel() for x in module.parameters())
    elements = gradients + count * k * (width + 2 * inner) + 2 * tokens.numel()
    assert 8 * elements <= memory.peak < 8 * (elements + tokens.numel())


def test_training_keeps_two_products_for_each_choice():
    count, k, inner = 64, 3, 48
    module, saved = layer(4, 128, inner), []
    tokens, ids, weights = routed(module, count, k=k)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        module(tokens.requires_grad_(), ids, weights.requires_grad_())
    given = {x.data_ptr() for x in (tokens, weights, *module.parameters())}
    own = [x for x in saved if x.is_floating_point() and x.data_ptr() not in given]
    assert sum(x.numel() for x in own) == count * k * 2 * inner


def test_a_retained_graph_and_checkpointing_give_the_same_bits():
    module = layer()
    tokens, ids, weights = routed(module, 7)
    grad = torch.randn_like(tokens)
    expected = step(module, tokens, ids, weights, grad)[1:]
    leaves = [tokens.requires_grad_(), weights.requires_grad_(), *module.parameters()]
    out = module(tokens, ids, weights)
    for retain in (True, False):
        assert_same_bits(torch.autograd.grad(out, leaves, grad, retain_graph=retain), expected)
    for is_reentrant in (True, False):
        checkpoint(module, tokens, ids, weights, use_reentrant=is_reentrant).backward(grad)
        assert_same_bits([x.grad for x in leaves], expected)
        for leaf in leaves:
            leaf.grad = None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_saves_nothing(mode):
    module = layer()
    inputs = routed(module, 7)
    with mode(), Calls() as calls:
        out = module(*inputs)
    assert_same_bits(out, module(*inputs))
    assert not any("saving" in name for name in calls.names)


def test_second_derivatives_and_transforms_are_right():
    module = layer(3, 3, 2)
    tokens, ids, weights = routed(module, 3)
    ids[0, 0] = 3
    inputs = tuple(x.detach().requires_grad_() for x in (tokens, weights, *module.parameters()))
    ours, loop = as_function(module, ids), token_by_token(ids)
    assert gradgradcheck(ours, inputs, fast_mode=True)
    assert_close(*(torch.func.jvp(f, inputs, inputs) for f in (ours, loop)))
    assert_close(*(torch.func.vjp(f, *inputs)[1](tokens) for f in (ours, loop)))


def test_vmap_gives_each_samples_gradients_with_no_warning(capfd):
    module = layer()
    tokens, ids, weights = routed(module, 3, 4)
    parameters = [x.detach() for x in module.parameters()]

    def gradients(function, tokens, ids, weights):
        return torch.func.vjp(function(ids), tokens, weights, *parameters)[1](tokens)

    ours = torch.vmap(partial(gradients, partial(as_function, module)))(tokens, ids, weights)
    for i in range(len(tokens)):
        expected = gradients(token_by_token, tokens[i], ids[i], weights[i])
        assert_close([x[i] for x in ours], expected)
    assert "batching rule" not in capfd.readouterr().err


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_lowers_all_but_the_routing_weights(dtype, device):
    module = layer(dtype=torch.float32, device=device)
    tokens, ids, weights = routed(module, 20)
    grad = normal(*tokens.shape, dtype=dtype, device=device)
    leaves = [tokens.requires_grad_(), weights.requires_grad_(), *module.parameters()]
    with torch.autocast(device, dtype):
        out = module(tokens, ids, weights)
    gradients = torch.autograd.grad(out, leaves, grad)
    expected, *narrow = step(module.to(dtype), tokens.to(dtype), ids, weights, grad)
    assert_same_bits([out, *gradients[:2]], [expected, *(x.float() for x in narrow[:2])])
    for gradient, rounded in zip(gradients[2:], narrow[2:], strict=True):
        assert_same_bits(gradient.to(dtype), rounded)
        assert not torch.equal(gradient, rounded.float())  # It left its GEMM in FP32.


def test_one_compiled_graph_takes_any_number_of_tokens(device):
    module, graphs = layer(dtype=torch.bfloat16, device=device), []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    torch.compiler.reset()
    compiled = torch.compile(module, backend=backend, fullgraph=True, dynamic=True)
    for count in (9, 17, 512):
        inputs = *routed(module, count), normal(count, module.hidden_size, device=device)
        assert_same_bits(step(compiled, *inputs), step(module, *inputs))
    assert len(graphs) == 1


def test_weights_start_as_a_linear_layers_do():
    module = nn.Experts(4, 256, 64)
    assert repr(module).startswith("Experts(num_experts=4, hidden_size=256, intermediate_size=64")
    shapes = {name: x.shape for name, x in module.state_dict().items()}
    assert shapes == {"gate_up_proj": (4, 128, 256), "down_proj": (4, 256, 64)}
    for weight in module.parameters():
        linear = torch.nn.Linear(weight.shape[2], 256).weight
        assert_close(wide(weight).std(), wide(linear).std(), rtol=0.03, atol=0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, ids, w: (x[:, :8], ids, w), r"tokens has shape \(7, 8\), but must have hidden"),
        (lambda x, ids, w: (x, ids[:3], w[:3]), r"expert_ids has shape \(3, 2\) and tokens has"),
        (lambda x, ids, w: (x, ids[:, 0], w[:, 0]), r"expert_ids has shape \(7,\) and tokens has"),
        (lambda x, ids, w: (x, ids, w[:, :1]), r"weights has shape \(7, 1\), but must have that"),
        (lambda x, ids, w: (x, w, ids), "expert_ids is torch.float64, but must be torch.int64"),
        (lambda x, ids, w: (x, ids, ids), "weights is torch.int64, but must have a floating"),
        (lambda x, ids, w: (x.float(), ids, w), "and tokens is torch.float32; cast them"),
        (lambda x, ids, w: (x, ids.to("meta"), w), "expert_ids is on meta"),
    ],
)
def test_bad_input_is_named(spoil, message):
    module = layer()
    with pytest.raises(RuntimeError, match=message):
        module(*spoil(*routed(module, 7)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1025, 8, 8), "num_experts is 1025, but must be from 1 to 1024"),
        ((0, 8, 8), "num_experts is 0"),
        ((4, 8, 8, "tanh"), "activation is 'tanh'"),
        ((4, 8, 8, None), "activation is None"),
    ],
)
def test_a_bad_layer_is_refused_at_once(arguments, message):
    with pytest.raises(RuntimeError, match=f"nn.Experts: {message}"):
        nn.Experts(*arguments)
