"""`convert` on declared experts of each layout, and with each kind of gate."""

from copy import deepcopy
from itertools import product
from math import inf
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd import gradgradcheck
from torch.func import functional_call
from torch.testing import assert_close
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

from tests.support.cases import Calls, assert_as_accurate, normal, results_and_gradients
from torch_cutlass import conversion_report, convert
from torch_cutlass.ops.grouped.clamped_gate import ClampedGate

SCALE = 1


def halves(self, products):
    gate, up = products.chunk(2, dim=-1)
    return self.act_fn(gate) * up


def interleaved(self, products):
    return self.act_fn(products[..., ::2]) * products[..., 1::2]


def clamped(self, products):
    gate, up = products[..., ::2], products[..., 1::2]
    if self.limit is not None:
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
    return (up + 1) * (gate * torch.sigmoid(gate * self.alpha))


def clamped_after(self, products):
    gate, up = products.chunk(2, dim=-1)
    return self.act_fn(gate).clamp(max=self.limit) * up


def clamped_far_away(self, products):
    gate, up = products.chunk(2, dim=-1)
    return self.act_fn(gate) * up.clamp(max=1e30)


def with_a_global(self, products):
    gate, up = products.chunk(2, dim=-1)
    return self.act_fn(gate) * up * SCALE


def by_its_values(self, products):
    gate, up = products.chunk(2, dim=-1)
    return self.act_fn(gate) * (up if products.max() > 100 else -up)


def build(gate, act_fn=None, sizes=(3, 8, 4), **flags):
    """Its `forward` is a loop over the experts."""
    count, width, inner = sizes

    @use_experts_implementation(**flags)
    class Declared(nn.Module):
        _apply_gate = gate

        def __init__(self, config):
            super().__init__()
            self.act_fn, self.alpha, self.limit = act_fn or nn.SiLU(), 1.3, 0.75
            first = (
                ("gate_up_proj", 2 * inner) if flags.get("has_gate", True) else ("up_proj", inner)
            )
            self.names = first[0], "down_proj"
            for name, n, k in ((*first, width), ("down_proj", width, inner)):
                shape = (k, n) if flags.get("is_transposed") else (n, k)
                setattr(self, name, nn.Parameter(torch.randn(count, *shape) * k**-0.5))
                if flags.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(count, n)))

        def project(self, name, expert, x):
            weight = getattr(self, name)[expert]
            x = x @ (weight if self.is_transposed else weight.T)
            return x + getattr(self, f"{name}_bias")[expert] if self.has_bias else x

        def forward(self, tokens, ids, weights):
            out, between = 0, self._apply_gate if self.has_gate else self.act_fn
            for expert in range(count):
                hidden = between(self.project(self.names[0], expert, tokens))
                share = (weights * (ids == expert)).sum(1, keepdim=True)
                out = out + share * self.project(self.names[1], expert, hidden)
            return out

    return Declared(SimpleNamespace(_experts_implementation="eager")).double()


def as_functions(theirs, count=7):
    """The converted experts, then both as functions of the same inputs, and those inputs."""
    ours, like = convert(deepcopy(theirs), replace_all=True), theirs.down_proj
    ids = torch.randint(-1, len(like), (count, 3), device=like.device)
    names, parameters = zip(*theirs.named_parameters(), strict=True)

    def function_of(module):
        return lambda x, weights, *given: functional_call(
            module, dict(zip(names, given, strict=True)), (x, ids.to(x.device), weights)
        )

    width = like.shape[2 if theirs.is_transposed else 1]
    inputs = [normal(count, n, dtype=like.dtype, device=like.device) for n in (width, 3)]
    return ours, function_of(ours), function_of(theirs), [*inputs, *parameters]


def calls_of_alike(*functions, inputs):
    with Calls() as calls:
        assert_close(*(results_and_gradients(function, inputs, normal) for function in functions))
    return calls.names


@pytest.mark.parametrize(
    ("method", "act_fn", "has_bias", "gate"),
    [
        (halves, nn.SiLU(), False, "silu"),
        (halves, nn.GELU(), False, "gelu"),
        (halves, ACT2FN["relu2"], False, "relu2"),
        (halves, ACT2FN["quick_gelu"], True, ClampedGate(1.702)),
        (halves, nn.SiLU(), True, ClampedGate()),
        (interleaved, nn.SiLU(), False, ClampedGate(is_interleaved=True)),
        (clamped, None, True, ClampedGate(1.3, 0.75, 1, True)),
        (halves, nn.GELU(), True, None),
        (halves, nn.PReLU(), False, None),
        *((x, None, False, None) for x in (clamped_after, clamped_far_away)),
        (with_a_global, None, False, "silu"),
        (by_its_values, None, False, None),
    ],
)
def test_a_gate_is_known_by_what_it_computes(method, act_fn, has_bias, gate):
    ours, *functions, inputs = as_functions(build(method, act_fn, has_bias=has_bias))
    assert ours.cutlass_activation.gate == gate
    names = calls_of_alike(*functions, inputs=inputs)
    assert "grouped_gemm" in names
    assert ("_combine_rows_grad" in names) == (gate is None)


def test_a_global_that_changes_is_obeyed(monkeypatch):
    _, *functions, inputs = as_functions(build(with_a_global))
    monkeypatch.setitem(globals(), "SCALE", 2)
    assert "grouped_gemm" not in calls_of_alike(*functions, inputs=inputs)


@pytest.mark.parametrize("values", list(product([False, True], repeat=3)), ids=str)
def test_each_layout(values):
    flags = dict(zip(("has_gate", "has_bias", "is_transposed"), values, strict=True))
    ours, *functions, inputs = as_functions(build(halves, **flags))
    assert [x.outcome for x in conversion_report(ours).entries] == ["replaced"]
    assert "grouped_gemm" in calls_of_alike(*functions, inputs=inputs)


def test_a_changed_number_is_followed():
    theirs = build(clamped)
    ours, *functions, inputs = as_functions(theirs)
    ours.limit = theirs.limit = None
    assert "grouped_gemm" not in calls_of_alike(*functions, inputs=inputs)
    assert convert(ours, replace_all=True).cutlass_activation.gate.limit == inf
    assert "_clamped_gate" in calls_of_alike(*functions, inputs=inputs)


@pytest.mark.parametrize("method", [clamped, clamped_after])
def test_second_derivatives_transforms_and_compiling_are_right(method):
    theirs = build(method, sizes=(2, 3, 2), has_bias=True, is_transposed=True)
    module, ours, loop, inputs = as_functions(theirs, count=3)
    inputs = tuple(x.detach().requires_grad_() for x in inputs)
    assert gradgradcheck(ours, inputs, fast_mode=True)
    assert_close(*(torch.func.jvp(f, inputs, inputs) for f in (ours, loop)))
    assert_close(*(torch.func.vjp(f, *inputs)[1](inputs[0]) for f in (ours, loop)))
    torch.compiler.reset()
    call = inputs[0], torch.randint(2, (3, 3)), inputs[1]
    assert_close(torch.compile(module, backend="aot_eager", fullgraph=True)(*call), theirs(*call))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", [(8, 264, 136), (5, 67, 35)], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("method", [clamped, halves, clamped_after])
def test_it_is_as_accurate_as_pytorch(method, sizes, dtype, device):
    theirs = build(method, sizes=sizes, has_bias=True, is_transposed=True).to(device, dtype)
    theirs.limit = 64.0  # At a limit, one rounding would turn a whole gradient on or off.
    _, *functions, inputs = as_functions(theirs, count=300)
    assert_as_accurate(*functions, inputs)


def test_fp32_parameters_get_gradients_that_were_never_rounded(device):
    theirs = build(clamped, sizes=(4, 64, 32), has_bias=True, is_transposed=True).float().to(device)
    theirs.limit = 64.0
    _, ours, exact, inputs = as_functions(theirs, count=200)
    with torch.autocast(device, torch.bfloat16):
        out = ours(*inputs)
    grad = torch.randn_like(out)
    results = (torch.autograd.grad(x, inputs[2:], grad) for x in (out, exact(*inputs)))
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()
        assert not torch.equal(found, found.bfloat16().float())
