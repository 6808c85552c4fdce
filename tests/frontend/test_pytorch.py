"""A user's epilogue among PyTorch's other features."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.support import ROOT
from tests.support.compiling import interpreted
from torch_cutlass import epilogue
from torch_cutlass.ops.fused import epilogue_op

F64 = torch.float64
SHIFT = 0.0


@epilogue
def gated(z, x):
    y = F.gelu(z) * x.sigmoid()
    return y, y.square().mean(-1), y.amax(0)


def plain(a, b, x):
    return gated.fn(a @ b, x)


def arguments(m=5, dtype=F64):
    return [torch.randn(x, dtype=dtype, requires_grad=True) for x in ((m, 3), (3, 4), (4,))]


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = (torch.nn.Parameter(torch.randn(x)) for x in ((4, 3), (4,)))
        self.activation, self.gain = torch.nn.LeakyReLU(0.2), 2.0
        self.fused = epilogue(self.tail)

    def tail(self, z, scale):
        y = self.activation(self.bias + z) * self.gain * scale[:, None] + SHIFT
        return y.to(scale.dtype), y.mean(0, keepdim=True), y > 0

    def forward(self, x, scale):
        return self.fused(x, self.weight.T, scale)


def assert_trains(run, layer, m=5):
    inputs = torch.randn(m, 3, requires_grad=True), torch.randn(m, requires_grad=True)
    outcomes = run(*inputs), layer.tail(inputs[0] @ layer.weight.T, inputs[1])
    leaves = [*inputs, *layer.parameters()]
    got, wanted = ((y, torch.autograd.grad(y[0].sum() + y[1].sum(), leaves)) for y in outcomes)
    torch.testing.assert_close(got, wanted)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def test_second_derivatives_and_forward_mode():
    assert torch.autograd.gradcheck(
        gated, arguments(), check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(gated, arguments())


def test_torch_func():
    a, b, _ = arguments()
    xs = torch.randn(6, 4, dtype=F64)

    def per_sample(function):
        loss = torch.func.grad(lambda b, x: sum(y.sum() for y in function(a, b, x)), (0, 1))
        return [torch.vmap(f, (None, 0))(b, xs) for f in (loss, lambda *x: function(a, *x))]

    torch.testing.assert_close(per_sample(gated), per_sample(plain))


def test_autocast_lowers_only_the_operands():
    a, b, x = arguments(dtype=torch.float32)
    with torch.autocast("cpu"):
        got = gated(a, b.bfloat16(), x)
    wanted = plain(a.bfloat16().float(), b.bfloat16().float(), x)
    torch.testing.assert_close(got, wanted)
    grads = (torch.autograd.grad(y[0].sum(), (a, b, x)) for y in (got, wanted))
    torch.testing.assert_close(*grads, rtol=2**-6, atol=2**-6)


@pytest.mark.parametrize(
    ("fn", "needs", "shapes"),
    [
        (lambda z, x: z + x, "a", [(3, 4)]),
        (lambda z, x: z * x, "b", [(5, 3), (4,)]),
        (lambda z, x: z * x, "x", [(5, 4)]),
        (lambda z, x: (z + x, z.detach().amax(0)), "x", []),
    ],
)
def test_only_what_the_gradients_need_is_saved(fn, needs, shapes):
    tensors = [x.requires_grad_(name in needs) for name, x in zip("abx", arguments(), strict=True)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.shape) or x, lambda x: x
    ):
        got = epilogue(fn)(*tensors)
    assert saved == shapes
    wanted, leaf = fn(tensors[0] @ tensors[1], tensors[2]), tensors["abx".index(needs)]
    torch.testing.assert_close(*(torch.autograd.grad(y[0].sum(), leaf) for y in (got, wanted)))


def test_flops_are_those_of_the_products():
    with FlopCounterMode(display=False) as counter:
        gated(*arguments())[0].sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 5 * 4 * 3


def test_a_call_keeps_no_tensor_alive():
    a, b, x = arguments()
    alive = weakref.ref(x)
    gc.disable()
    try:
        gated(a, b, x)
        del x
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    tensors = arguments()
    checkpoint(gated, *tensors, use_reentrant=use_reentrant)[1].sum().backward()
    wanted = torch.autograd.grad(plain(*tensors)[1].sum(), tensors)
    torch.testing.assert_close([x.grad for x in tensors], list(wanted))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_module_reads_its_own_attributes(copied):
    twin = copied(Layer())
    twin.gain = 5.0
    assert_trains(twin, twin)
    assert copied(gated) is gated


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_no_change_runs_a_stale_graph(backend, monkeypatch):
    layer = Layer()
    run = torch.compile(layer, backend=backend, fullgraph=True) if backend else layer
    for layer.gain in (2.0, 3.0, 4.0, 5.0):
        assert_trains(run, layer)
    layer.activation.negative_slope = 0.5
    assert_trains(run, layer)
    monkeypatch.setitem(globals(), "SHIFT", 1.0)
    assert_trains(run, layer)
    layer.activation = torch.nn.Tanh()
    assert_trains(run, layer)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_numbers_that_compare_equal_are_told_apart(backend):
    def call(a, number):
        return epilogue(lambda z: 1 / ((z > 0) * number))(a, a)

    run = torch.compile(call, backend=backend, fullgraph=True) if backend else call
    values = [run(torch.ones(1, 1), number).item() for number in (0.0, -0.0, 2.0, 4.0, 8.0)]
    assert values[2:] == [0.5, 0.25, 0.125]
    # Dynamo's own guard takes the two zeros for one.
    assert backend or values[:2] == [torch.inf, -torch.inf]


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = epilogue(torch.nn.PReLU())

    @epilogue
    def tail(self, z, b=None, *, gain=1.0):
        y = self.slope.fn(z if b is None else z + b / b.norm()) * gain
        return {"y": y, "rest": [None, (y.relu().max(1).values, y.clamp_max(0.5).amax())]}

    def forward(self, a, b, x):
        return self.tail(a, b, b=x, gain=2.0), self.slope(a, b)


@pytest.mark.parametrize("how", ["eager", "compiled", "exported"])
def test_methods_modules_keywords_and_nested_results(how):
    head, (a, b, x) = copy.deepcopy(Head()).double(), arguments(20)
    (slope,) = head.parameters()
    run = torch.compile(head, backend="aot_eager", fullgraph=True) if how == "compiled" else head
    run = torch.export.export(head, (a, b, x)).module() if how == "exported" else run
    outcomes = run(a, b, x), (Head.tail.fn(head, a @ b, x, gain=2.0), F.prelu(a @ b, slope))
    got, wanted = (
        (y, z, torch.autograd.grad(sum(y["rest"][1]).sum() + z.sum(), (a, b, x, slope)))
        for y, z in outcomes
    )
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("backend", ["inductor", "cutlass"])
def test_one_compiled_graph_serves_every_size(backend):
    layer = Layer()
    run = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    with interpreted():
        assert_trains(run, layer, 5)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_trains(run, layer, 9)


@pytest.mark.parametrize("strict_export", [False, True])
def test_dynamo_finds_the_eager_graph_in_every_operator(strict_export, monkeypatch):
    class Spelled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("w", torch.rand(4) + 1)

        def fn(self, z):
            w = self.w
            y = F.hardswish(-z) + F.hardsigmoid(+z) + F.sigmoid(abs(z)) + F.tanh(z) * ~(z > w)
            y = y * w + w * y + (y + w) * ((z == w) | (w > 1.5)) * ((w > 1.2) & (z != w))
            y = (y - w) / w + (w - y) * (w >= z) + w**z + (z * z) ** w + w / (1 + z * z)
            y += w
            y -= 2 * w
            y *= w
            y /= w + 1
            return y, torch.amin(y, 0), torch.max(y, dim=1)[0]

        def forward(self, a, b):
            return epilogue(self.fn)(a, b)

    module, (a, b) = Spelled(), torch.randn(2, 4, 4)
    if strict_export:
        run = torch.export.export(module, (a, b), strict=True).module()
    else:
        run = torch.compile(module, backend="eager", fullgraph=True)
    texts, call_of = [], epilogue_op.call_of
    run(a, b)
    monkeypatch.setattr(epilogue_op, "call_of", lambda text: texts.append(text) or call_of(text))
    torch.testing.assert_close(run(a, b), module.fn(a @ b))
    module(a, b)
    traced, eager = texts
    assert traced == eager


def test_a_refusal_reaches_the_user_of_torch_compile():
    fused = epilogue(lambda z: z.softmax(-1))
    with pytest.raises(RuntimeError, match="softmax cannot be fused"):
        torch.compile(lambda a: fused(a, a), backend="eager", fullgraph=True)(torch.ones(2, 2))


LOAD = """
import sys, torch, torch_cutlass
inputs, wanted = torch.load(sys.argv[1])
for path in sys.argv[2:]:
    torch.testing.assert_close(torch.export.load(path).module()(*inputs), wanted)
"""


def test_an_exported_program_needs_no_function(tmp_path):
    layer, rows = Layer(), torch.export.Dim("rows")
    paths = [tmp_path / name for name in ("values.pt", "loose.pt2", "strict.pt2")]
    for strict, path in enumerate(paths[1:]):
        example = torch.randn(5, 3), torch.randn(5)
        shapes = {0: rows}, {0: rows}
        program = torch.export.export(layer, example, dynamic_shapes=shapes, strict=bool(strict))
        assert str(program.graph).count("cutlass._epilogue") == 1
        assert "leaky_relu" not in str(program.graph)
        torch.export.save(program, path)
    inputs = torch.randn(7, 3), torch.randn(7)
    torch.save((inputs, layer.tail(inputs[0] @ layer.weight.T, inputs[1])), paths[0])
    subprocess.run([sys.executable, "-c", LOAD, *paths], cwd=ROOT, check=True)
