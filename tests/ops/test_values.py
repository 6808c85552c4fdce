"""The ops' results against FP64."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.cases import (
    CASES,
    DTYPES,
    FLOAT_DTYPES,
    HALF_DTYPES,
    assert_as_accurate,
    assert_exact,
    assert_exact_with_gradients,
    integers,
    normal,
    result_dtype,
    wide,
)
from tests.support.reference import ACTIVATIONS
from torch_cutlass import gated_gemm, gemm, gemm_, linear

ops = torch.ops.cutlass


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gemm_is_exact_in_every_dtype(case, device):
    for dtype in DTYPES:
        a, b = case.operands(dtype, device)
        out = gemm(a, b)
        assert out.dtype == result_dtype(dtype)
        assert out.is_contiguous()
        assert_exact(out, wide(a) @ wide(b))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_epilogue_and_its_gradients_are_exact(case, family_device):
    a, b = case.operands(torch.bfloat16, family_device)
    addends = [case.shape, case.shape[-1:]] if b.dim() > 1 else [case.shape]

    def ours(a, b, c, bias=None):
        return gemm(a, b, bias, c, alpha=2, beta=-3, activation="relu")

    def reference(a, b, c, bias=0):
        return F.relu(2 * (a @ b) - 3 * c + bias)

    inputs = [a, b, *(integers(*shape, device=family_device) for shape in addends)]
    assert_exact_with_gradients(ours, reference, inputs)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gated_gemm_and_its_gradients_are_exact(case, family_device):
    a, b_gate = case.operands(torch.float16, family_device)
    _, b_up = case.operands(torch.float16, family_device)

    def reference(a, b_gate, b_up):
        return F.relu(a @ b_gate) * (a @ b_up)

    def ours(*operands):
        return gated_gemm(*operands, activation="relu")

    assert_exact(ours(a, b_gate, b_up), reference(wide(a), wide(b_gate), wide(b_up)))
    assert_exact_with_gradients(ours, reference, [a, b_gate, b_up])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gemm_in_place_is_exact(case, device):
    for dtype, out_dtype in [
        *((dtype, result_dtype(dtype)) for dtype in DTYPES),
        (torch.bfloat16, torch.float32),
    ]:
        a, b = case.operands(dtype, device)
        out = integers(*case.shape, dtype=out_dtype, device=device)
        before = wide(out)
        assert gemm_(out, a, b, alpha=-2, beta=3) is out
        assert_exact(out, -2 * (wide(a) @ wide(b)) + 3 * before)


@pytest.mark.parametrize("c_shape", [(), (1,), (40,), (16, 1), (3, 1, 40), (1, 16, 40)], ids=str)
def test_c_broadcasts(c_shape, family_device):
    inputs = [integers(*s, device=family_device) for s in ((3, 16, 24), (24, 40), c_shape)]
    assert_exact_with_gradients(lambda a, b, c: gemm(a, b, c=c), lambda a, b, c: a @ b + c, inputs)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("addends_are_wide", [False, True])
def test_an_fp32_result_is_never_rounded_to_16_bits(dtype, addends_are_wide, family_device):
    a, b = (integers(*s, dtype=dtype, device=family_device) for s in ((72, 40), (40, 56)))
    addend_dtype = torch.float32 if addends_are_wide else dtype
    bias, c = (integers(*s, dtype=addend_dtype, device=family_device) for s in ((56,), (72, 56)))

    def ours(a, b, bias, c):
        return gemm(a, b, bias, c, alpha=4096, out_dtype=torch.float32)

    def reference(a, b, bias, c):
        return 4096 * (a @ b) + bias + c

    assert ours(a, b, bias, c).dtype == torch.float32
    assert_exact_with_gradients(ours, reference, [a / 16, b / 16, bias, c])


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
def test_integers_are_exact_over_their_whole_range(dtype, device):
    limits = torch.iinfo(dtype)
    a, b = (
        torch.randint(limits.min, limits.max + 1, shape, dtype=dtype, device=device)
        for shape in ((70, 1040), (1040, 50))
    )
    bias, c = (
        torch.randint(1 << 26, shape, dtype=torch.int32, device=device)
        for shape in ((50,), (70, 1))
    )
    out = gemm(a, b, bias, c, alpha=3, beta=-5)
    assert_exact(out, 3 * (wide(a) @ wide(b)) - 5 * wide(c) + wide(bias))


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "bias_shape"),
    [
        ((16, 24), (40, 24), (40,)),
        ((3, 16, 24), (40, 24), (40,)),
        ((24,), (40, 24), (40,)),
        ((16, 24), (40, 24), ()),
        ((16, 24), (40, 24), (1,)),
        ((16, 24), (40, 24), (16, 1)),
        ((16, 24), (40, 24), (16, 40)),
        ((3, 16, 24), (24,), ()),
        ((16, 24), (24,), (16,)),
        ((0, 24), (40, 24), (40,)),
    ],
    ids=str,
)
@pytest.mark.parametrize("activation", [None, "relu"])
def test_linear_takes_the_shapes_of_pytorchs(x_shape, weight_shape, bias_shape, activation, device):
    inputs = [integers(*shape, device=device) for shape in (x_shape, weight_shape, bias_shape)]

    def reference(x, weight, bias):
        pre = F.linear(x, weight) + bias
        return F.relu(pre) if activation else pre

    assert_exact(linear(*inputs, activation=activation), reference(*map(wide, inputs)))
    assert_exact_with_gradients(lambda *x: linear(*x, activation=activation), reference, inputs)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:3], ids=str)
@pytest.mark.parametrize("activation", [None, "gelu", "gelu_tanh", "silu"])
def test_linear_is_as_accurate_as_pytorch(dtype, activation, device):
    shapes = (200, 136), (168, 136), (168,)
    inputs = [normal(*shape, dtype=dtype, device=device, scale=0.3) for shape in shapes]
    act = ACTIVATIONS.get(activation, lambda pre: pre)
    assert_as_accurate(
        lambda *x: linear(*x, activation=activation), lambda *x: act(F.linear(*x)), inputs
    )


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_gated_gemm_on_two_views_is_as_accurate_as_pytorch(activation, family_device):
    inputs = [normal(*shape, device=family_device, scale=0.3) for shape in ((200, 136), (336, 136))]

    def pytorch(a, weight):
        gate, up = F.linear(a, weight).chunk(2, dim=1)
        return ACTIVATIONS[activation](gate) * up

    assert_as_accurate(
        lambda a, weight: gated_gemm(a, *weight.T.chunk(2, dim=1), activation=activation),
        pytorch,
        inputs,
    )


@pytest.mark.parametrize("case", CASES[:6] + CASES[-12:], ids=str)
def test_the_gradient_epilogues_are_exact(case, family_device):
    a, b = case.operands(torch.bfloat16, family_device)
    pre, up = (integers(*case.shape, device=family_device) for _ in range(2))
    grad = ops._activation_grad(a, b, pre, activation="relu")
    same_grad, grad_bias = ops._activation_bias_grad(a, b, pre, activation="relu")
    grad_gate, grad_up = ops._gate_grad(a, b, pre, up, activation="relu")
    product = wide(a) @ wide(b)
    masked = product * (wide(pre) > 0)
    assert_exact(grad, masked)
    assert_exact(same_grad, masked)
    assert_exact(grad_bias, masked.flatten(0, -2).sum(0))
    assert_exact(grad_gate, masked * wide(up))
    assert_exact(grad_up, product * wide(pre).relu())


@pytest.mark.parametrize(
    ("shape", "strides"), [((5,), (1,)), ((3, 5), (8, 1)), ((2, 3, 17), (72, 24, 1))], ids=str
)
def test_realign_pads_the_rows(shape, strides, device):
    x = normal(*shape, device=device)
    out = ops._realign(x)
    assert out.stride() == strides == ops._realign(x.to("meta")).stride()
    assert_exact(out, wide(x))
