"""The one table of activations, evaluated on tensors."""

import pytest
import torch

from tests.support.reference import ACTIVATIONS
from torch_cutlass.catalog.epilogues.activations import FORMULAS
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
