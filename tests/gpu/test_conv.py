"""Convolutions on the GPU. `verify` forces each kernel by name."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support.capabilities import built_kernels
from tests.support.conv_cases import (
    CASES,
    FAR,
    LAYOUTS,
    QUANTIZED_RESULTS,
    Case,
    channels_last,
    check_named_padding,
    check_opinfo_samples,
    check_quantized,
)
from torch_cutlass.ops.conv import conv2d, quantized_conv2d

BF16 = torch.bfloat16
DTYPES = [BF16, torch.float16, torch.float32, torch.float64]
# Large enough for the planner to choose tiles over direct kernels.
LARGE = (
    Case("conv2d", (8, 64, 28, 28), (64, 64, 3, 3), {"padding": 1}),
    Case("conv2d", (8, 128, 29, 28), (136, 128, 3, 3), {"padding": 1, "stride": 2}),
    Case("conv2d", (8, 256, 14, 14), (512, 256, 1, 1), {"stride": 2}),
    Case("conv2d", (4, 3, 64, 64), (64, 3, 7, 7), {"padding": 3, "stride": 2}),
    Case("conv2d", (4, 132, 20, 20), (198, 44, 3, 3), {"groups": 3, "dilation": 2}),
    Case("conv3d", (2, 72, 6, 14, 14), (80, 72, 3, 3, 3), {"padding": 1, "stride": (1, 2, 2)}),
    Case("conv_transpose2d", (8, 128, 14, 14), (128, 67, 4, 4), {"stride": 2, "padding": 1}),
)


@pytest.fixture(autouse=True)
def _needs_the_pack():
    if not any(spec.op == "conv2d" for spec in built_kernels()):
        pytest.skip("needs the conv pack")


def random(*shape, dtype=BF16):
    return channels_last(torch.randn(shape, device="cuda", dtype=dtype))


def passes(op, x, weight, grad):
    x, weight = (each.detach().requires_grad_() for each in (x, weight))
    out = op(x, weight, padding=1)
    return [out.detach(), *torch.autograd.grad(out, (x, weight), grad)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES + FAR + LARGE, ids=str)
def test_values_and_gradients_are_exact(case, dtype):
    for layout in LAYOUTS if dtype == BF16 else LAYOUTS[:2]:
        case.check("cuda", dtype, layout)


def test_opinfo_samples():
    check_opinfo_samples("cuda")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("bits", [8, 4])
def test_integer_convolution_is_exact(bits, transposed):
    for layout, result, channels in zip(LAYOUTS, QUANTIZED_RESULTS, (19, 64, 70, 32), strict=True):
        check_quantized("cuda", bits, transposed, *result, layout, channels)


def test_four_bit_operands_saturate():
    x = torch.tensor([100, -100], dtype=torch.int8, device="cuda").view(2, 1, 1, 1)
    out = quantized_conv2d(x, torch.ones_like(x), torch.tensor(2.0, device="cuda"), bits=4)
    assert out.flatten().tolist() == [14, 14, -16, -16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations(activation, dtype):
    x, weight, bias = LARGE[0].tensors("cuda", dtype, channels_last)
    wide = [each.cpu().double() for each in (x, weight / 16, bias)]
    out = conv2d(x, weight / 16, bias, activation=activation)
    torch.testing.assert_close(out.cpu(), conv2d(*wide, activation=activation).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_error_is_at_most_twice_pytorchs(dtype):
    tensors = [random(*s, dtype=dtype) for s in ((8, 96, 20, 20), (72, 96, 3, 3), (8, 72, 20, 20))]
    exact = passes(F.conv2d, *(each.double() for each in tensors))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        theirs = passes(F.conv2d, *tensors)
    for ours, other, right in zip(passes(conv2d, *tensors), theirs, exact, strict=True):
        assert (ours - right).norm() <= 2 * (other - right).norm()


@pytest.mark.parametrize("groups", [1, 2, 64])
def test_tensors_past_32_bits(groups):
    shape = (33, 64, 1024, 1024)
    x = torch.empty(shape, device="cuda", dtype=BF16, memory_format=torch.channels_last).zero_()
    x[-1, :, -4:].random_(-1, 2)
    weight = random(64, 64 // groups, 3, 3).random_(-1, 2)
    out, x_grad, weight_grad = passes(partial(conv2d, groups=groups), x, weight, x)
    tail = x[-1:, :, -8:].cpu().double()
    exact = passes(partial(F.conv2d, groups=groups), tail, weight.cpu().double(), tail)
    for ours, right in zip(
        (out[-1:, :, -8:], x_grad[-1:, :, -8:], weight_grad), exact, strict=True
    ):
        assert torch.equal(ours.cpu(), right.to(BF16))


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_integer_convolution_takes_padding_by_name(padding):
    check_named_padding("cuda", padding)
