"""Where a stand-in would behave unlike a tensor, the call is right or raises."""

import pytest
import torch

from torch_cutlass import epilogue

A, B, BIAS = torch.ones(3, 2), torch.ones(2, 4), torch.arange(4.0)


def add_if_tensor(z, bias):
    return z + bias if isinstance(bias, torch.Tensor) else z


def compiled(fused, **settings):
    torch.compiler.reset()
    return torch.compile(fused, backend="aot_eager", **settings)


@pytest.mark.parametrize(
    "fn",
    [
        add_if_tensor,
        lambda z, bias: add_if_tensor(z * 2, bias),
        lambda z, bias: z + bias if torch.is_tensor(bias) else z,
    ],
)
def test_asking_for_a_type_raises(fn):
    with pytest.raises(RuntimeError, match="isinstance cannot be fused"):
        epilogue(fn)(A, B, BIAS)


def test_asking_for_a_type_raises_in_compiled_code():
    with pytest.raises(RuntimeError, match="isinstance cannot be fused"):
        compiled(epilogue(add_if_tensor))(A, B, BIAS)


def test_the_type_of_another_argument_may_be_asked():
    for call in (epilogue(add_if_tensor), compiled(epilogue(add_if_tensor))):
        assert call(A, B, None).tolist() == [[2.0] * 4] * 3


@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_captured_tensor_keeps_the_value_that_was_read(is_compiled):
    def fn(z):
        y = z + step
        step.add_(1)
        return y

    with torch.inference_mode(not is_compiled):
        step = torch.zeros(4)
        call = compiled(epilogue(fn), fullgraph=True) if is_compiled else epilogue(fn)
        assert [call(A, B)[0, 0].item() for _ in range(2)] == [2, 3]


def test_an_infinity_in_an_unused_result_spoils_no_gradient():
    a = A.clone().requires_grad_()
    used, _ = epilogue(lambda z, x: (z * 2, z * x))(a, B, torch.full((4,), torch.inf))
    assert torch.autograd.grad(used.sum(), a)[0].tolist() == [[8.0] * 2] * 3
