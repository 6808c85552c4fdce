"""Fused projections against the same formula in PyTorch's own ops."""

import weakref
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.support.projection_cases import (
    BLOCKS,
    LONE_LAYERS,
    Block,
    error,
    errors_of_adapters,
    results_and_gradients,
)
from torch_cutlass import options
from torch_cutlass.ops.fused import projection_nodes
from torch_cutlass.ops.fused.projections import (
    Adapter,
    Projection,
    feed_forward,
    merging_pays,
    project,
    project_merged,
)

every_block = pytest.mark.parametrize("block", BLOCKS, ids=str)
FULL = Block("gated", biases="fd", adapters="fud", has_residual=True)


@every_block
def test_values_and_gradients(block):
    tensors = block.tensors()
    ours, theirs = (results_and_gradients(f, tensors) for f in (block.ours, block.theirs))
    torch.testing.assert_close(ours, theirs)
    with torch.no_grad():
        torch.manual_seed(0)
        torch.testing.assert_close(block.ours(tensors), theirs["out"])


@pytest.mark.parametrize("block", [FULL, Block("plain", "fd"), Block("merged", "f", "fd")], ids=str)
def test_each_tensor_can_be_the_only_one_trained(block):
    tensors = block.tensors()
    expected = results_and_gradients(block.theirs, tensors)
    for name in tensors:
        actual = results_and_gradients(block.ours, tensors, [name])
        torch.testing.assert_close(actual[name], expected[name])


@every_block
def test_second_derivatives(block):
    def of(function):
        leaves = {name: x.clone().requires_grad_() for name, x in tensors.items()}
        torch.manual_seed(0)
        loss = function(leaves).sin().sum()
        grads = torch.autograd.grad(loss, [*leaves.values()], create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in grads), [*leaves.values()])

    tensors = block.tensors()
    torch.testing.assert_close(of(block.ours), of(block.theirs))


def second_derivatives(function, tensors, autocast=False):
    leaves = {name: x.clone().requires_grad_() for name, x in tensors.items()}
    with torch.autocast("cpu", enabled=autocast):
        loss = function(leaves).double().sin().sum()
    grads = torch.autograd.grad(loss, [*leaves.values()], create_graph=True)
    return torch.autograd.grad(sum(x.double().square().sum() for x in grads), [*leaves.values()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_second_derivatives_reach_parameters_that_were_cast(dtype):
    of = partial(second_derivatives, autocast=dtype == torch.float32)
    tensors = FULL.tensors(dtype, adapters=torch.float32, scale=4)
    exact = of(FULL.theirs, {name: x.double() for name, x in tensors.items()})
    eager, ours = of(FULL.theirs, tensors), of(FULL.ours, tensors)
    for each, theirs, truth in zip(ours, eager, exact, strict=True):
        assert error(each, truth) <= 2 * error(theirs, truth)


def test_transforms_and_batched_gradients():
    tensors = FULL.tensors()
    x = tensors["x"].requires_grad_()
    results = []
    for function in (FULL.ours, FULL.theirs):

        def of_x(x, function=function):
            return function(tensors | {"x": x})

        out = of_x(x)
        batch = torch.stack([out.detach(), out.detach().cos()])
        batched = torch.autograd.grad(out, x, batch, is_grads_batched=True)
        mapped = torch.vmap(of_x)(torch.stack([x, -x]))
        results.append([batched, mapped, torch.func.jvp(of_x, (x,), (x.sin(),))])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("block", [x for x in BLOCKS if not x.dropout], ids=str)
@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [
        (torch.bfloat16, False),
        (torch.float16, False),
        (torch.bfloat16, True),
        (torch.float32, True),
    ],
    ids=str,
)
def test_errors_are_within_twice_pytorchs(block, dtype, autocast):
    tensors = block.tensors(dtype, adapters=torch.float32, scale=4)
    exact = results_and_gradients(block.theirs, {n: x.double() for n, x in tensors.items()})
    ours, eager = (
        results_and_gradients(torch.autocast("cpu", enabled=autocast)(f), tensors)
        for f in (block.ours, block.theirs)
    )
    for name, truth in exact.items():
        assert ours[name].dtype == eager[name].dtype
        assert error(ours[name], truth) <= 2 * error(eager[name], truth), name


@pytest.mark.parametrize("is_compiled", [False, True])
def test_fp32_adapters_err_no_more_over_many_tokens(is_compiled):
    """The errors of single tokens average out, and those of a rounded adapter would not."""
    block = Block("plain", "fd", "fd")
    tensors = block.tensors(torch.bfloat16, adapters=torch.float32, leading=(4000,))
    exact = results_and_gradients(block.theirs, {n: x.double() for n, x in tensors.items()})
    torch.compiler.reset()
    function = torch.compile(block.ours, backend="aot_eager") if is_compiled else block.ours
    ours, eager = (results_and_gradients(f, tensors) for f in (function, block.theirs))
    for name, truth in exact.items():
        assert error(ours[name], truth) <= 2 * error(eager[name], truth), name


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("block", LONE_LAYERS, ids=str)
def test_fp32_adapters_of_a_lone_layer_get_fp32s_gradients(block, is_compiled):
    torch.compiler.reset()
    function = torch.compile(block.ours, backend="aot_eager") if is_compiled else block.ours
    tensors = block.tensors(torch.bfloat16, adapters=torch.float32, scale=8)
    for name, (ours, eager) in errors_of_adapters(block, function, tensors).items():
        assert ours <= 2 * eager < 2**-19, name


def test_a_lone_layer_has_second_derivatives_with_bf16s_error():
    block = Block("merged", "", "fd")
    tensors = block.tensors(torch.bfloat16, adapters=torch.float32, scale=4)
    exact = second_derivatives(block.theirs, {name: x.double() for name, x in tensors.items()})
    assert max(map(error, second_derivatives(block.ours, tensors), exact)) <= 2**-7


def test_under_batch_invariance_an_adapter_gives_the_same_bits_with_no_gradients():
    block = Block("single", "", "f")
    tensors = block.tensors(torch.bfloat16, adapters=torch.float32, scale=8)
    with options(batch_invariant=True):
        trained = results_and_gradients(block.ours, tensors)["out"]
        assert torch.equal(torch.no_grad()(block.ours)(tensors), trained)


def test_an_update_too_small_to_change_the_weight_counts():
    x, weight = torch.ones(2, 8).bfloat16(), torch.tensor([[1.0, -1.0] * 4]).bfloat16()
    adapter = Adapter(torch.ones(1, 8), torch.full((1, 1), 2.0**-20), scale=2)
    assert project(x, Projection(weight, None, adapter)).tolist() == [[2.0**-16]] * 2


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("block", [FULL, Block("merged", "f", "fd"), Block("plain", "fd")], ids=str)
def test_compiled_and_exported(block, autocast):
    class Module(torch.nn.Module):
        def forward(self, tensors):
            with torch.autocast("cpu", enabled=autocast):
                return block.ours(tensors)

    tensors = block.tensors(torch.float32)
    expected = results_and_gradients(Module(), tensors)
    torch.compiler.reset()
    compiled = torch.compile(Module(), backend="aot_eager", fullgraph=True, dynamic=autocast)
    torch.testing.assert_close(results_and_gradients(compiled, tensors), expected)
    exported = torch.export.export(Module(), (tensors,)).module()
    torch.testing.assert_close(results_and_gradients(exported, tensors), expected)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("dropout", [0, 0.25])
def test_checkpointing(is_reentrant, dropout, monkeypatch):
    block, runs = Block("gated", "d", "fud", has_residual=True, dropout=dropout), []
    tensors, run = block.tensors(), projection_nodes._run_projected
    expected = results_and_gradients(block.ours, tensors)
    monkeypatch.setattr(projection_nodes, "_run_projected", lambda *x: runs.append(1) or run(*x))

    def checkpointed(leaves):
        def of(*values):
            return block.ours(dict(zip(leaves, values, strict=True)))

        return checkpoint(of, *leaves.values(), use_reentrant=is_reentrant)

    torch.testing.assert_close(results_and_gradients(checkpointed, tensors), expected)
    assert len(runs) == 1 + is_reentrant


def test_a_frozen_weight_costs_no_product_and_keeps_no_input():
    x, weight = torch.randn(6, 16, requires_grad=True), torch.randn(24, 16)
    a, b = torch.randn(8, 16, requires_grad=True), torch.randn(24, 8, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        project(x, Projection(weight, None, Adapter(a, b))).sum().backward()
    assert counter.get_total_flops() == 2 * 6 * (2 * weight.numel() + 3 * (a.numel() + b.numel()))
    out = project_merged(x, [Projection(weight)] * 2)
    assert [each.data_ptr() for each in out.grad_fn.saved_tensors if each is not None] == [
        weight.data_ptr()
    ] * 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("leading", [(), (2, 0), (2, 3)])
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize(("kind", "biases"), [("gated", ""), ("gated", "ud"), ("plain", "fd")])
def test_an_mlp_with_no_gradients(kind, biases, has_residual, leading, mode):
    block = Block(kind, biases, has_residual=has_residual)
    tensors = block.tensors(leading=leading)
    with mode():
        torch.testing.assert_close(block.ours(tensors), block.theirs(tensors))


def test_more_adapters_than_one_stack_takes():
    x, weight, a, b = (torch.randn(8, 8, dtype=torch.float64) for _ in range(4))
    out = project_merged(x, [Projection(weight, None, Adapter(a, b))] * 4)
    torch.testing.assert_close(out, (x @ (weight + b @ a).T).repeat(1, 4))


def test_the_result_may_be_changed_in_place():
    tensors = FULL.tensors()
    ours, theirs = (
        results_and_gradients(lambda leaves, f=f: f(leaves).mul_(2), tensors)
        for f in (FULL.ours, FULL.theirs)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (3,)])
def test_any_leading_axes(leading):
    tensors = FULL.tensors(leading=leading)
    ours, theirs = (results_and_gradients(f, tensors) for f in (FULL.ours, FULL.theirs))
    torch.testing.assert_close(ours, theirs)


def test_bad_arguments():
    x, layer = torch.randn(3, 8), Projection(torch.randn(5, 8))
    with pytest.raises(RuntimeError, match="with one K"):
        project_merged(x, [layer, Projection(torch.randn(5, 4))])
    with pytest.raises(RuntimeError, match="cast them to one dtype"):
        project_merged(x.bfloat16(), [layer, layer])
    with pytest.raises(RuntimeError, match="an even number of rows"):
        feed_forward(x, layer, None, None, "silu", halves="gate_first")
    with pytest.raises(RuntimeError, match="activation is 'tanh'"):
        feed_forward(x, layer, layer, None, "tanh")


def test_merging_pays_for_many_tokens():
    layers = [Projection(torch.empty(n, 64)) for n in (64, 16, 16)]
    assert [merging_pays(torch.empty(n, 64), layers) for n in (1, 512)] == [False, True]


@dataclass
class Master:
    """A weight in FP32 that has a gradient already."""

    def __post_init__(self):
        self.x, self.weight = torch.randn(40, 16).bfloat16(), torch.nn.Parameter(torch.randn(8, 16))
        self.weight.grad = torch.ones(8, 16)
        self.gradient = self.x.float().sum(0).expand(8, 16)

    def loss(self):
        with torch.autocast("cpu"):
            return project(self.x, Projection(self.weight)).sum()


def test_an_fp32_gradient_is_added_in_the_epilogue_unrounded():
    master = Master()
    loss, returned = master.loss(), []
    loss.grad_fn.next_functions[0][0].register_hook(lambda grads, _: returned.extend(grads))
    loss.backward()
    assert not any(x is not None for x in returned)
    assert master.weight.grad._version > 0
    torch.testing.assert_close(master.weight.grad, master.gradient + 1)


def test_an_fp32_input_gets_its_gradient_unrounded_and_second_derivatives():
    master = Master()
    x = master.x = master.x.float().requires_grad_()
    of_x, of_weight = torch.autograd.grad(master.loss(), [x, master.weight], create_graph=True)
    torch.testing.assert_close(of_x, master.weight.bfloat16().float().sum(0).expand_as(x))
    assert torch.autograd.grad(of_weight.sum(), x)[0].eq(8).all()


@pytest.mark.parametrize("kind", ["tensor", "after", "node", "after node"])
def test_hooks_see_what_they_saw(kind):
    master, seen = Master(), []
    weight = master.weight
    node = torch.autograd.graph.get_gradient_edge(weight).node
    if kind == "tensor":
        weight.register_hook(seen.append)
    elif kind == "after":
        weight.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad - 1))
    elif kind == "node":
        node.register_prehook(seen.extend)
    else:
        node.register_hook(lambda _, grads: seen.extend(grads))
    master.loss().backward()
    torch.testing.assert_close([*seen, weight.grad], [master.gradient, master.gradient + 1])


def test_only_a_pass_that_accumulates_writes_grad():
    master = Master()
    x = master.x.requires_grad_()
    torch.testing.assert_close(
        torch.autograd.grad(master.loss(), master.weight)[0], master.gradient
    )
    torch.autograd.grad(master.loss(), x)
    master.loss().backward(inputs=[x])
    assert master.weight.grad.eq(1).all()
    master.loss().backward(inputs=[master.weight])
    torch.testing.assert_close(master.weight.grad, master.gradient + 1)


def test_a_cast_serves_one_pass_and_its_backward():
    master, copies = Master(), []
    x, weight = master.x.requires_grad_(), master.weight

    def pack(saved):
        copies.extend([weakref.ref(saved)] * (saved.shape == weight.shape))
        return saved

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
        loss = master.loss()
    expected = F.linear(torch.ones(40, 8), weight.detach().bfloat16().float().t()).bfloat16()
    with torch.no_grad():
        weight.zero_()
    loss.backward()
    torch.testing.assert_close(x.grad, expected)
    assert [copy() for copy in copies] == [None]
    assert master.loss() == 0


@pytest.mark.parametrize("halves", [None, "gate_first", "up_first"])
def test_a_gates_hidden_values_are_not_saved(halves):
    def leaf(*shape):
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)

    x, first, down, shapes = leaf(5, 8), leaf(24, 8), leaf(8, 12), []
    layers = [first, None] if halves else first.chunk(2)
    layers = [None if each is None else Projection(each) for each in (*layers, down)]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda y: shapes.append(y.shape) or y, lambda y: y
    ):
        out = feed_forward(x, *layers, "silu", halves=halves)
    assert {shape for shape in shapes if shape[0] == 5} == {(5, 8), (5, 24)}
    gate, up = F.linear(x, first).chunk(2, 1)[:: -1 if halves == "up_first" else 1]
    ours, theirs = (
        torch.autograd.grad(y.sin().sum(), [x, first, down])
        for y in (out, F.linear(F.silu(gate) * up, down))
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("is_gated", [False, True])
def test_a_weight_may_change_if_only_its_own_gradient_is_wanted(is_gated):
    x, first, down = (torch.randn(shape).double() for shape in ((5, 8), (12, 8), (8, 12)))
    layers = Projection(first), Projection(-first) if is_gated else None, Projection(down)
    down.requires_grad_()
    out = feed_forward(x, *layers, "relu")
    down.detach().zero_()
    out.sum().backward()
    hidden = (x @ first.T).relu() * (-x @ first.T if is_gated else 1)
    torch.testing.assert_close(down.grad, hidden.sum(0).expand(8, 12))
