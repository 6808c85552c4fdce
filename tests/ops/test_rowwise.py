"""`normalize` and `prepare_heads`, against the formulas as models write them."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck

from tests.support.rowwise_reference import plain_norm, plain_rope
from torch_cutlass.ops.rowwise.heads import Packed, prepare_heads, supports_tables
from torch_cutlass.ops.rowwise.norm import MAX_WIDTH, Norm, normalize

F64, F32, BF16 = torch.float64, torch.float32, torch.bfloat16


def leaves(*shapes, dtype=F64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_same_function(ours, theirs, inputs):
    outcomes = []
    for function in (ours, theirs):
        results = function(*inputs)
        loss = sum(x.sin().sum() for x in results)
        outcomes.append([*results, *torch.autograd.grad(loss, inputs, materialize_grads=True)])
    torch.testing.assert_close(*outcomes)


def block(centers, scale, run=normalize):
    def function(x, addend, residual, weight, bias):
        norm = Norm(weight, bias, 0.1, centers, 1.0)
        added = {"addend": addend, "addend_scale": scale} if scale else {}
        return run(x, norm, F64, residual=residual, **added)

    return function


def plain_normalize(x, norm, _dtype, residual, addend=0, addend_scale=1):
    stream = x + addend_scale * addend
    return plain_norm(stream, norm) + residual, stream


def attention(heads, width, normed, table, **options):
    """Our function and the plain one, of a packed source and the norms' vectors."""
    cos, sin = torch.randn(2, *table, dtype=F64) if table else (None, None)
    is_packed, heads_first = options.pop("packed", True), options.pop("heads_first", False)

    def norms(a, b, c):
        both = Norm(a, b, 0.1, True), Norm(c, None, 0.2, False, 1.0)
        return [norm if name in normed else None for name, norm in zip("qk", both, strict=True)]

    def split(x):
        return x.unflatten(-1, (-1, width)).transpose(1, 2).split(heads, 1)

    def ours(x, *vectors):
        sources = Packed(x.clone(), heads) if is_packed else split(x)
        keywords = {"heads_first": heads_first, "out_dtypes": [F64] * len(heads), **options}
        return prepare_heads(sources, width, norms(*vectors), cos, sin, **keywords)

    def theirs(x, *vectors):
        pairs = zip(split(x), norms(*vectors), strict=False)
        turned = [plain_rope(plain_norm(*pair), cos, sin, **options) for pair in pairs]
        return [*turned, *split(x)[2:]]

    return ours, theirs, leaves((2, 3, sum(heads) * width), width, width, width)


@pytest.mark.parametrize("shape", [(5,), (2, 3, 5), (2, 2, 3, 5), (0, 5)], ids=str)
@pytest.mark.parametrize(("centers", "scale"), [(False, None), (True, 1.0), (False, 0.5)])
def test_normalizes(shape, centers, scale):
    inputs = leaves(shape, shape, shape, 5, 5)
    assert_same_function(block(centers, scale), block(centers, scale, plain_normalize), inputs)


ATTENTIONS = [
    (((2, 1, 1), 4, "", (2, 1, 3, 4)), {}),
    (((2, 1, 1), 4, "", None), {}),
    (((2, 1, 1), 6, "qk", (3, 4)), {"interleaved": True}),
    (((2, 1, 1), 4, "k", (1, 1, 3, 2)), {"half_tables": True, "heads_first": True}),
    (((2, 1), 6, "qk", (2,)), {"packed": False, "half_tables": True, "interleaved": True}),
    (((2,), 4, "q", None), {"packed": False}),
]


@pytest.mark.parametrize(("arguments", "options"), ATTENTIONS, ids=str)
def test_prepares_heads(arguments, options):
    ours, theirs, inputs = attention(*arguments, **options)
    assert_same_function(ours, theirs, inputs)
    # The other results then have no gradient.
    assert_same_function(lambda *x: ours(*x)[-1:], lambda *x: theirs(*x)[-1:], inputs)
    assert_same_function(
        lambda *x: [y.mul_(2) for y in ours(*x)], lambda *x: [y * 2 for y in theirs(*x)], inputs
    )
    for x in ours(*inputs):
        assert x.is_contiguous() if options.get("heads_first") else x.stride(2) >= x.stride(1)


def functions():
    shape = (2, 3)
    yield block(True, 0.5), leaves(shape, shape, shape, 3, 3)
    yield block(False, None), leaves(shape, shape, shape, 3, 3)
    yield attention((1, 1, 1), 2, "qk", (3, 2))[::2]
    yield attention((1, 1), 2, "q", (3, 2), packed=False)[::2]


def test_second_forward_and_batched_derivatives():
    for function, inputs in functions():
        assert gradcheck(
            function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True
        )
        assert gradgradcheck(function, inputs, fast_mode=True)


def test_transforms():
    for function, (x, *others) in functions():
        first = lambda x, function=function, others=others: function(x, *others)[0]  # noqa: E731
        expected = torch.autograd.functional.jacobian(first, x)
        torch.testing.assert_close(torch.func.jacrev(first)(x), expected)
        samples = torch.stack([x, 2 * x])
        torch.testing.assert_close(torch.vmap(first)(samples), torch.stack([*map(first, samples)]))


def test_compiles_as_one_graph():
    for function, inputs in functions():
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        assert_same_function(compiled, function, inputs)


def test_an_fp32_stream_takes_a_narrow_addend():
    (x, weight), (addend,) = leaves((4, 64), 64, dtype=F32), leaves((4, 64), dtype=BF16)
    y, stream = normalize(x, Norm(weight, None, 1e-6), BF16, addend=addend)
    assert torch.equal(stream, x + addend)
    expected = F.rms_norm(x + addend, (64,), weight, 1e-6).bfloat16()
    grads = [torch.autograd.grad(z.mul_(3).sum(), (x, addend, weight)) for z in (y, expected)]
    torch.testing.assert_close([y, *grads[0]], [expected, *grads[1]], rtol=2**-7, atol=1e-5)


def test_the_stream_is_an_alias_only_when_wanted():
    (x,), norm = leaves((4, 8)), Norm(None, None, 1e-6)
    y, stream = normalize(x, norm, F64)
    assert (stream.data_ptr(), stream.grad_fn) == (x.data_ptr(), y.grad_fn)
    assert normalize(x, norm, F64, alias=False)[1] is x
    frozen = x.detach()
    assert normalize(frozen, Norm(*leaves(8, 8), 1e-6), F64)[1] is frozen


def test_only_a_norm_keeps_the_packed_source():
    cos = torch.ones(3, 4, dtype=F64)
    for norms in ([], [Norm(None, None, 1e-6)]):
        packed = Packed(leaves((2, 3, 12))[0] * 1, (1, 1, 1))
        storage = weakref.ref(packed.tensor.untyped_storage())
        results = prepare_heads(packed, 4, norms, cos, cos, out_dtypes=[F64] * 3)
        del packed
        assert results[2].requires_grad
        assert (storage() is not None) == bool(norms)


@pytest.mark.parametrize(
    ("x", "weight", "addend", "message"),
    [
        (torch.ones(1, MAX_WIDTH + 1), None, None, "1 to 16384 columns"),
        (torch.ones(2, 4), torch.ones(1), None, r"weight has shape \(1,\)"),
        (torch.ones(2, 4), None, torch.ones(4), r"addend has shape \(4,\)"),
        (torch.ones(2, 4).int(), None, None, "x is torch.int32"),
    ],
)
def test_refuses_rows(x, weight, addend, message):
    with pytest.raises(RuntimeError, match=message):
        normalize(x, Norm(weight, None, 0.1), F32, addend=addend)


@pytest.mark.parametrize(
    ("width", "cos", "message"),
    [
        (264, None, "head_dim of at most 256"),
        (4, torch.ones(3, 3), "an even number of columns"),
        (4, torch.ones(3, 6), "from 2 to 4"),
        (4, torch.ones(2, 3, 4), r"must broadcast to \(2, 1, 3, columns\)"),
        (4, torch.ones(3, 4, requires_grad=True), "cos and sin have no gradient"),
    ],
)
def test_refuses_heads(width, cos, message):
    arguments = [torch.ones(2, 2, 3, width)], width, [], cos, cos
    assert cos is None or not supports_tables(cos, cos, False, 2, 3, width)
    with pytest.raises(RuntimeError, match=message):
        prepare_heads(*arguments, out_dtypes=[F32])


def test_a_norm_trains_on_features_from_inference_mode():
    with torch.inference_mode():
        x = torch.randn(5, 8, dtype=torch.float64)
    weight = torch.ones(8, dtype=torch.float64, requires_grad=True)
    normalize(x, Norm(weight, None, 1e-6, False, 0.0), x.dtype)[0].sum().backward()
    torch.testing.assert_close(weight.grad, (x * (x.square().mean(1, True) + 1e-6).rsqrt()).sum(0))
