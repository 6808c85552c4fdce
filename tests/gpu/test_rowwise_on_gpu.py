"""`normalize` and `prepare_heads` at a model's sizes, through the launcher and autograd."""

import pytest
import torch

from tests.support.rowwise_reference import plain_norm, plain_rope
from torch_cutlass.ops.rowwise.heads import Packed, prepare_heads
from torch_cutlass.ops.rowwise.norm import Norm, normalize

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def normal(*shape, dtype):
    return torch.randn(shape, device="cuda").to(dtype)


def outcomes(function, inputs, grads):
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = function(*leaves)
    given = [grad.to(x.dtype) for grad, x in zip(grads, results, strict=True)]
    return [*results, *torch.autograd.grad(results, leaves, given, materialize_grads=True)]


def assert_accurate_and_repeatable(ours, theirs, inputs):
    grads = [torch.randn_like(x) for x in ours(*inputs)]
    first, second = (outcomes(ours, inputs, grads) for _ in range(2))
    assert all(map(torch.equal, first, second))
    exact = outcomes(theirs, [x.double() for x in inputs], grads)
    for actual, wanted in zip(first, exact, strict=True):
        bound = max(torch.finfo(actual.dtype).eps / 2, 1e-5)
        assert (actual - wanted).norm() <= bound * wanted.norm()


@pytest.mark.parametrize("width", [64, 768, 1001, 2048, 5120, 16384])
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (F16, F16), (F32, BF16), (F32, F32)], ids=str)
@pytest.mark.parametrize("centers", [False, True])
def test_a_norm_and_its_gradients(width, dtypes, centers):
    wide, narrow = dtypes
    shape = (3, 2**21 // width + 1, width)
    inputs = [
        normal(*shape, dtype=wide),
        normal(*shape, dtype=narrow),
        *normal(2, width, dtype=wide),
    ]

    def norm(weight, bias):
        return Norm(weight, bias if centers else None, 1e-5, centers)

    def ours(x, addend, *vectors):
        return normalize(x, norm(*vectors), narrow, addend=addend)

    def theirs(x, addend, *vectors):
        stream = x + addend
        stream = stream + (stream.to(wide) - stream).detach()
        return plain_norm(stream, norm(*vectors)), stream

    assert_accurate_and_repeatable(ours, theirs, inputs)


@pytest.mark.parametrize(
    ("width", "heads"), [(64, (32, 8, 8)), (128, (16, 8, 8)), (256, (4, 1, 1))]
)
@pytest.mark.parametrize("wide", [BF16, F32], ids=str)
@pytest.mark.parametrize("has_norms", [False, True])
def test_heads_and_their_gradients(width, heads, wide, has_norms):
    inputs = [normal(3, 1001, sum(heads) * width, dtype=BF16), *normal(2, width, dtype=wide)]
    cos, sin = normal(2, 1, 1, 1001, width, dtype=wide)

    def norms(weights):
        return [Norm(weight, None, 1e-6) if has_norms else None for weight in weights]

    def ours(x, *weights):
        return prepare_heads(
            Packed(x, heads), width, norms(weights), cos, sin, out_dtypes=[BF16] * 3
        )

    def theirs(x, *weights):
        *both, v = x.unflatten(-1, (-1, width)).transpose(1, 2).split(heads, 1)
        return *(plain_rope(each, cos, sin) for each in map(plain_norm, both, norms(weights))), v

    assert_accurate_and_repeatable(ours, theirs, inputs)


@pytest.mark.exclusive
def test_rows_past_two_to_the_31():
    few, norm = normal(8, 4096, dtype=BF16), Norm(None, None, 1e-6)
    tables = normal(2, 128, dtype=BF16)

    def last_rows(x):
        y, _ = normalize(x.requires_grad_(), norm, BF16)
        (q,) = prepare_heads(Packed(y, (32,)), 128, [norm], *tables, out_dtypes=[BF16])
        return q[0, :, -8:].clone(), torch.autograd.grad(q, x, q)[0][0, -8:].clone()

    assert all(map(torch.equal, last_rows(few.repeat(1, 2**16 + 1, 1)), last_rows(few[None])))
