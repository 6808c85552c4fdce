"""The values and gradients of `mixed_gemm`, and the packed format."""

from itertools import cycle, product

import pytest
import torch

from tests.support.cases import (
    HALF_DTYPES,
    LAYOUTS,
    assert_as_accurate,
    assert_exact,
    assert_exact_with_gradients,
    integers,
    normal,
    wide,
)
from tests.support.quantized_cases import (
    E4M3,
    WEIGHT_DTYPES,
    Weight,
    laid_out,
    powers_of_two,
    small,
)
from torch_cutlass import explain, mixed_gemm, pack_weight, unpack_weight
from torch_cutlass.ops.quantized import pack_weight as packing

GROUPS = (32, 64, 128, None)
ZEROS = (None, "whole", "fractional")


def assert_right(weight, rows, device, dtype=torch.bfloat16):
    """The result, and the gradients of `a` and the bias."""
    packed, dense = weight.make(device, dtype)
    shapes = (*rows, weight.k), (weight.n,)
    assert_exact_with_gradients(
        lambda a, bias: mixed_gemm(a, *packed, bias),
        lambda a, bias: a @ dense.cpu() + bias,
        [integers(*shape, dtype=dtype, device=device) for shape in shapes],
    )


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("weight_dtype", WEIGHT_DTYPES, ids=str)
def test_every_kind_of_weight_is_exact(weight_dtype, dtype, device):
    # Coprime to the number of kinds of zeros, so that each meets each M.
    sizes = cycle([(1, 136), (16, 77), (40, 72), (260, 77)])
    for (group, zeros), (m, n) in zip(product(GROUPS, ZEROS), sizes, strict=False):
        assert_right(Weight(384, n, group, weight_dtype, zeros), (m,), device, dtype)


@pytest.mark.parametrize("m", [1, 2, 8, 9, 17, 64, 65, 129, 256, 257, 2048])
def test_any_number_of_rows(m, device):
    assert_right(Weight(256, 201, 128, zeros="whole"), (m,), device)


@pytest.mark.parametrize("weight_dtype", [torch.uint8, torch.int8, E4M3], ids=str)
@pytest.mark.parametrize(
    ("k", "n", "group"),
    [(1, 1, None), (67, 93, None), (200, 3, None), (96, 1, 32), (192, 130, 64), (1056, 24, 32)],
)
def test_k_need_not_fill_its_last_block(k, n, group, weight_dtype, device):
    for m, zeros in ((3, None), (5, "fractional"), (258, "whole")):
        assert_right(Weight(k, n, group, weight_dtype, zeros), (m,), device)


@pytest.mark.parametrize(
    ("rows", "k", "n"),
    [
        ((), 64, 24),
        ((2, 3, 5), 64, 24),
        ((0,), 64, 24),
        ((2, 0), 64, 24),
        ((5,), 0, 24),
        ((5,), 64, 0),
    ],
    ids=str,
)
def test_any_leading_axes_and_empty_ones(rows, k, n, device):
    for group in (32, None):
        assert_right(Weight(k, n, group, zeros="whole"), rows, device)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("m", [9, 260])
def test_each_tensor_may_have_any_layout(m, layout, device):
    packed, _ = Weight(256, 41, 64, zeros="whole").make(device)
    plain = [integers(m, 256, device=device), *packed, integers(41, device=device)]
    for index in range(5):
        tensors = list(plain)
        tensors[index] = laid_out(plain[index], layout)
        a, weight, scales, zeros, bias = tensors
        q = wide(unpack_weight(weight, 256)).view(4, 64, 41)
        dense = ((q - wide(zeros)[:, None]) * wide(scales)[:, None]).view(256, 41)
        out = mixed_gemm(a.requires_grad_(), weight, scales, zeros, bias)
        assert_exact(out, wide(a) @ dense + wide(bias))
        assert_exact(torch.autograd.grad(out.sum(), a)[0], dense.sum(1).expand(m, 256))


@pytest.mark.parametrize("m", [4, 260])
def test_scales_that_fp16_cannot_hold(m, device):
    weight = normal(128, 24, dtype=torch.float32, device=device, scale=1e-3)
    a = normal(m, 128, dtype=torch.float16, device=device).requires_grad_()
    for dtype, largest in (
        (torch.float8_e5m2, 57344),
        (torch.float8_e4m3fn, 448),
        (torch.int8, 127),
    ):
        scales = weight.abs().amax(0, keepdim=True) / largest
        q = (weight / scales).to(dtype)
        dense, out = wide(q) * wide(scales), mixed_gemm(a, *pack_weight(q, scales))
        (grad,) = torch.autograd.grad(out.sum(), a)
        for actual, exact in ((out, wide(a) @ dense), (grad, dense.sum(1).expand(m, -1))):
            assert (wide(actual) - exact).norm() < 2**-11 * exact.norm()


@pytest.mark.parametrize("m", [3, 300])
def test_scales_and_the_weight_are_rounded_to_the_dtype_of_a(m, device):
    q = small(64, 24, dtype=torch.uint8, device=device, low=0, high=15)
    for dtype, scale_dtype in product(HALF_DTYPES, (*HALF_DTYPES, torch.float32)):
        scales = normal(2, 24, dtype=scale_dtype, device=device)
        a = torch.eye(64, dtype=dtype, device=device).repeat(5, 1)[:m]
        dense = (wide(q) - 8) * wide(scales.to(dtype)).repeat_interleave(32, 0)
        assert_exact(mixed_gemm(a, *pack_weight(q, scales)), wide(a) @ dense)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("weight_dtype", WEIGHT_DTYPES[1:], ids=str)
def test_every_finite_byte_is_read_as_its_type_says(weight_dtype, dtype, device):
    values = torch.arange(256, dtype=torch.uint8).view(weight_dtype).float().nan_to_num(0, 0, 0)
    q = values.view(16, 16).to(weight_dtype).to(device)
    packed = pack_weight(q, torch.ones(1, 16, dtype=dtype, device=device))
    a = torch.eye(16, dtype=dtype, device=device)
    for repeats in (1, 17):
        assert_exact(mixed_gemm(a.repeat(repeats, 1), *packed), wide(q).repeat(repeats, 1))


@pytest.mark.parametrize("m", [16, 272])
def test_it_is_as_accurate_as_pytorch_on_the_expanded_weight(m, device):
    q = small(1024, 72, dtype=torch.uint8, device=device, low=0, high=15)
    scales, zeros = normal(8, 72, device=device, scale=0.01), 8 + normal(8, 72, device=device)
    packed = pack_weight(q, scales, zeros)
    dense = (q.double().view(8, 128, 72) - zeros[:, None]) * scales[:, None]
    assert_as_accurate(
        lambda a: mixed_gemm(a, *packed),
        lambda a: a @ dense.view(1024, 72).to(a),
        [normal(m, 1024, device=device)],
    )


def test_weights_may_be_sliced_and_joined_along_n(device):
    (weight, scales, zeros), dense = Weight(256, 40, 64, zeros="whole").make(device)
    a = integers(5, 256, device=device)
    part = weight[7:30], scales[:, 7:30], zeros[:, 7:30]
    assert_exact(mixed_gemm(a, *part), wide(a) @ wide(dense[:, 7:30]))
    joined = torch.cat([weight, weight]), scales.repeat(1, 2), zeros.repeat(1, 2)
    assert_exact(mixed_gemm(a, *joined), wide(a) @ wide(dense).repeat(1, 2))


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_unpacking_undoes_packing_from_any_layout(layout, dtype, device, monkeypatch):
    monkeypatch.setattr(packing, "_SLICE_VALUES", 1000)
    q = laid_out(small(200, 23, dtype=dtype, device=device, low=0, high=15), layout)
    weight, _, zeros = pack_weight(q, torch.ones(1, 23, device=device))
    assert (weight.dtype, weight.device.type, zeros) == (dtype, device, None)
    assert weight.is_contiguous()
    assert_exact(unpack_weight(weight, 200).float(), wide(q))


# Format 1. Checkpoints hold these bytes: a change here is a new version.
GOLDEN = {
    torch.uint8: (
        lambda k: (k + k // 16) % 16,
        [
            "809191a2a2b3b3c4c4d5d5e600000000",
            "a2b3b3c4c4d5d5e6e6f7f70800000000",
            "c4d5d5e6e6f7f7080819192a00000000",
            "e6f7f7080819192a2a3b3b4c00000000",
        ],
        96,
    ),
    torch.int8: (
        lambda k: k - 1,
        [
            "ff0700080f1710181f27202800000000",
            "0109020a1119121a2129222a00000000",
            "030b040c131b141c232b242c00000000",
            "050d060e151d161e252d262e00000000",
        ],
        48,
    ),
}


@pytest.mark.parametrize("dtype", GOLDEN, ids=str)
def test_the_packed_bytes_are_those_of_format_1(dtype, device):
    value_at, lanes, k = GOLDEN[dtype]
    q = value_at(torch.arange(k, device=device)).to(dtype)[:, None]
    weight, _, _ = pack_weight(q, torch.ones(1, 1, device=device))
    assert weight.flatten(2).shape == (1, 1, 64)
    assert bytes(weight.view(torch.uint8).flatten().tolist()).hex(" ", 16).split() == lanes


@pytest.mark.parametrize(("dtype", "bits"), [(torch.uint8, 4), (torch.int8, 8), (E4M3, 8)], ids=str)
def test_each_value_lies_where_the_manual_says(dtype, bits):
    per_half, block_k = 16 // bits, 512 // bits
    codes = torch.randint(1 << bits, (2 * block_k, 3), dtype=torch.uint8)
    words = pack_weight(codes.view(dtype), torch.ones(1, 3))[0].flatten(2).view(torch.int32)
    for c, w, p, e in product(range(4), range(4), range(per_half), range(2)):
        found = (words[..., 4 * c + w] >> (16 * e + bits * p)) & ((1 << bits) - 1)
        assert torch.equal(found.T, codes[8 * (per_half * w + p) + 2 * c + e :: block_k].int())


@pytest.mark.parametrize("n", [64, 77])
def test_packed_scales_and_zeros_have_the_layout_that_kernels_read(n):
    q = small(256, n, dtype=torch.uint8, low=0, high=15)
    scales = powers_of_two(n, 2, dtype=torch.bfloat16).T.requires_grad_()
    zeros = LAYOUTS["strided"](small(2, n, dtype=torch.int64, low=0, high=15))
    packed = pack_weight(q, scales, zeros)
    for ours, given in zip(packed[1:], (scales, zeros), strict=True):
        assert (ours.dtype, ours.requires_grad) == (torch.bfloat16, False)
        assert_exact(ours, wide(given))
        assert (ours.stride(), ours.data_ptr() % 4) == ((n, 1), 0)


def test_a_packed_weight_is_read_with_no_copy():
    (_, scales, zeros), _ = Weight(256, 64, zeros="whole").make("cpu")
    q = small(64, 256, dtype=torch.uint8, low=0, high=15).T
    packed = pack_weight(q, LAYOUTS["columns"](scales), LAYOUTS["unaligned"](zeros.float()))
    assert not explain("mixed_gemm", integers(8, 256), *packed, gpu="H100").copies
