"""The one table of activations, evaluated on tensors and as the DSL's kernels do."""

import math

import pytest
import torch

from tests.support.reference import ACTIVATIONS
from torch_cutlass.catalog.activations import FORMULAS
from torch_cutlass.ops.dispatch.activations import by_formula

POINTS = torch.linspace(-9, 9, 73, dtype=torch.float64)


def expected(name):
    x = POINTS.clone().requires_grad_()
    y = ACTIVATIONS[name](x)
    return y.detach(), torch.autograd.grad(y.sum(), x)[0]


@pytest.mark.parametrize("name", FORMULAS)
def test_on_tensors(name):
    forward, backward = by_formula(name)
    found = forward(POINTS), backward(torch.ones_like(POINTS), POINTS)
    torch.testing.assert_close(found, expected(name), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("name", FORMULAS)
def test_on_registers(name, monkeypatch):
    pytest.importorskip("cutlass.cute")
    from torch_cutlass.dsl import fp32_math as numbers
    from torch_cutlass.dsl import ptx

    instructions = {
        "add.rn": lambda x, y: x + y,
        "mul.rn": lambda x, y: x * y,
        "fma.rn": lambda x, y, z: x * y + z,
        "max.NaN": max,
        "min.NaN": min,
        "abs": abs,
        "ex2.approx.ftz": lambda x: math.pow(2, x),
        "rcp.approx.ftz": lambda x: 1 / x,
    }
    monkeypatch.setattr(ptx, "_float_op", lambda op, *inputs: instructions[op](*inputs))
    monkeypatch.setattr(ptx, "select", lambda condition, x, y: x if condition else y)
    monkeypatch.setattr(numbers, "Float32", float)
    pairs = [FORMULAS[name](numbers.Number(x), numbers.FUNCTIONS) for x in POINTS.tolist()]
    found = torch.tensor([[part.value for part in pair] for pair in pairs], dtype=torch.float64)
    # The fit of the normal tail is good to 8e-8, and x multiplies it.
    torch.testing.assert_close(found.T.unbind(), expected(name), rtol=0, atol=1e-6)
