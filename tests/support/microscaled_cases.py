"""MX and NVFP4 data, and the tests of their products for a subclass to run on a device."""

from dataclasses import dataclass
from itertools import product
from math import ceil

import pytest
import torch

from tests.support.cases import LAYOUTS, assert_exact, integers, wide
from tests.support.quantized_cases import E4M3, E5M2, RESULT_DTYPES, powers_of_two, small
from tests.support.reference import ACTIVATIONS
from torch_cutlass import quantize, scaled_gemm
from torch_cutlass.testing.cases.microscaled import FP4_VALUES, encoded

FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
# The code of NaN in both types of scale, and in both of FP8.
NAN = 0xFF


def as_bytes(x):
    return x.view(torch.uint8).cpu()


def decoded(q):
    """In FP64, with a column for each value."""
    if q.dtype != FP4:
        return wide(q.cpu())
    pairs = as_bytes(q).long().repeat_interleave(2, 1)
    return FP4_VALUES[pairs >> torch.arange(pairs.shape[1]) % 2 * 4 & 15]


def places(rows, blocks):
    """Where the scale of each row and block lies."""
    row, block = torch.arange(rows)[:, None], torch.arange(blocks)
    atom = row // 128 * ceil(blocks / 4) + block // 4
    return atom * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4


def swizzled(scales, padding=0):
    """Of scales of one byte, `padding` is a code."""
    (rows, blocks), plain = scales.shape, as_bytes(scales) if scales.itemsize == 1 else scales
    flat = plain.new_full((ceil(rows / 128) * ceil(blocks / 4) * 512,), padding)
    flat[places(rows, blocks)] = plain
    return flat.view(scales.dtype)


def laid_out(x, layout):
    """As `LAYOUTS`, for any 8-bit type. What lies round the tensor is NaN, or FP4's least value."""
    window = LAYOUTS[layout](x.view(torch.uint8).float())
    whole = torch.empty(0, device=x.device).set_(window.untyped_storage()).nan_to_num(NAN).byte()
    return whole.view(x.dtype).as_strided(window.shape, window.stride(), window.storage_offset())


@dataclass(frozen=True)
class Recipe:
    name: str
    dtype: torch.dtype
    scale_dtype: torch.dtype = E8M0
    block: int = 32

    def __str__(self):
        return self.name

    def quantize(self, x, transposed=False, global_scale=None):
        return quantize(x, self.dtype, (1, self.block), transposed, global_scale)

    def scales(self, flat, rows, k):
        """In FP64, with a row for each of the operand's."""
        return moved(flat, "cpu").double().flatten()[places(rows, ceil(k / self.block))]

    def meaning(self, q, flat):
        values = decoded(q)
        spread = self.scales(flat, *values.shape).repeat_interleave(self.block, 1)
        return values * spread[:, : values.shape[1]]

    def operand(self, rows, k, padding=0):
        """Small integers, and scales that are powers of two."""
        scales = powers_of_two(rows, ceil(k / self.block)).to(self.scale_dtype)
        return encoded(small(rows, k, dtype=torch.float32), self.dtype), swizzled(scales, padding)

    def problem(self, m, n, k, device="cpu", other=None, padding=0):
        """The first four arguments of `scaled_gemm`, and their product."""
        a, scale_a = self.operand(m, k, padding)
        weight, scale_b = (other or self).operand(n, k, padding)
        tensors = [moved(x, device) for x in (a, weight.T, scale_a, scale_b)]
        return tensors, self.meaning(a, scale_a) @ self.meaning(weight, scale_b).T


def moved(x, device):
    return x.view(torch.uint8).to(device).view(x.dtype)


MXFP8, MXFP8_E5M2 = Recipe("MXFP8", E4M3), Recipe("MXFP8-e5m2", E5M2)
MXFP4, NVFP4 = Recipe("MXFP4", FP4), Recipe("NVFP4", FP4, E4M3, 16)
FORMATS = (MXFP8, MXFP4, NVFP4)
RECIPES = (*FORMATS, MXFP8_E5M2)
SIZES = [
    (128, 128, 128),
    (256, 384, 512),
    (1, 1, 2),
    (5, 264, 336),
    (131, 93, 70),
    (257, 200, 418),
    (0, 136, 256),
    (8, 0, 256),
    (8, 136, 0),
]


@pytest.mark.parametrize("recipe", FORMATS, ids=str)
class MicroscaledProducts:
    """A subclass sets `device`."""

    @pytest.mark.parametrize("sizes", SIZES, ids=str)
    def test_is_exact_at_any_size(self, recipe, sizes):
        tensors, expected = recipe.problem(*sizes, self.device)
        bias = integers(sizes[1], device=self.device)
        out = scaled_gemm(*tensors, bias)
        assert (out.dtype, out.is_contiguous()) == (torch.bfloat16, True)
        assert_exact(out, expected + wide(bias))

    def test_every_result_takes_every_bias(self, recipe):
        tensors, expected = recipe.problem(136, 144, 160, self.device)
        for out_dtype, bias_dtype in product((*RESULT_DTYPES, E4M3, E5M2), RESULT_DTYPES):
            bias = integers(144, dtype=bias_dtype, device=self.device)
            out = scaled_gemm(*tensors, bias, out_dtype=out_dtype, fast_accum=True)
            assert out.dtype == out_dtype
            assert torch.equal(wide(out.cpu()), (expected + wide(bias)).to(out_dtype).double())

    @pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "expanded"])
    def test_each_tensor_may_have_any_layout(self, recipe, layout):
        tensors, expected = recipe.problem(150, 200, 288, self.device)
        tensors[2:] = (x.view(-1, 32) for x in tensors[2:])
        for index, x in enumerate(tensors):
            changed = laid_out(x.view(torch.uint8).contiguous().view(x.dtype), layout)
            assert_exact(scaled_gemm(*tensors[:index], changed, *tensors[index + 1 :]), expected)

    def test_scales_may_have_any_shape_and_repeat(self, recipe):
        (a, b, scale_a, scale_b), _ = recipe.problem(130, 40, 160, self.device)
        repeated = scale_b[:1].expand(scale_b.shape)
        expected = recipe.meaning(a, scale_a) @ recipe.meaning(b.T, repeated).T
        for shape in ((256, -1), (-1, 32, 4, 4)):
            assert_exact(scaled_gemm(a, b, scale_a.view(shape), repeated), expected)

    @pytest.mark.parametrize("padding", [0x7E, NAN])
    def test_padding_is_ignored(self, recipe, padding):
        tensors, expected = recipe.problem(9, 72, 40, self.device, padding=padding)
        assert_exact(scaled_gemm(*tensors), expected)

    def test_every_finite_value_and_many_scales_are_read_as_their_types_say(self, recipe):
        codes = torch.arange(256).byte().view(recipe.dtype).view(2, 128)
        a = encoded(decoded(codes).nan_to_num(0), recipe.dtype)
        k = decoded(a).shape[1]
        scale_a = torch.randint(1, 127, (2, k // recipe.block)).byte()
        scale_a = swizzled((scale_a + 64 * (recipe.scale_dtype == E8M0)).view(recipe.scale_dtype))
        ones = swizzled(torch.ones(k, k // recipe.block).to(recipe.scale_dtype))
        eye = encoded(torch.eye(k), recipe.dtype)
        a, eye, scale_a, ones = (moved(x, self.device) for x in (a, eye, scale_a, ones))
        expected = recipe.meaning(a, scale_a)
        assert_exact(scaled_gemm(a, eye.T, scale_a, ones, out_dtype=torch.float32), expected)
        assert_exact(scaled_gemm(eye, a.T, ones, scale_a, out_dtype=torch.float32), expected.T)

    def test_a_nan_scale_stays_in_its_row_or_column(self, recipe):
        tensors, expected = recipe.problem(140, 136, 256, self.device)
        tensors[2].view(torch.uint8)[places(140, 256 // recipe.block)[133, 5]] = NAN
        tensors[3].view(torch.uint8)[places(136, 256 // recipe.block)[37, 0]] = NAN
        expected[133] = expected[:, 37] = torch.nan
        out = scaled_gemm(*tensors, out_dtype=torch.float32)
        torch.testing.assert_close(wide(out), expected, rtol=0, atol=0, equal_nan=True)

    @pytest.mark.parametrize("activation", ACTIVATIONS)
    def test_the_activation_follows_the_scales_and_the_bias(self, recipe, activation):
        tensors, expected = recipe.problem(136, 136, 64, self.device)
        bias = integers(136, device=self.device)
        out = scaled_gemm(*tensors, bias, activation=activation, out_dtype=torch.float32)
        expected = ACTIVATIONS[activation](expected + wide(bias))
        torch.testing.assert_close(wide(out), expected, rtol=1e-5, atol=1e-5)

    def test_multiplies_what_quantize_makes(self, recipe):
        x, weight = (torch.randn(rows, 331, device=self.device) for rows in (130, 72))
        (a, scale_a), (*_, b, scale_b) = recipe.quantize(x), recipe.quantize(weight.T, True)
        out = wide(scaled_gemm(a, b.T, scale_a, scale_b, out_dtype=torch.float32))
        left, right = recipe.meaning(a, scale_a), recipe.meaning(b, scale_b).T
        # What FP32 can lose in a sum of K terms, even if it truncates.
        assert ((out - left @ right).abs() <= 331 * 2**-23 * (left.abs() @ right.abs())).all()
        exact = wide(x) @ wide(weight).T
        assert (out - exact).norm() < exact.norm() * (0.2 if recipe.dtype == FP4 else 0.05)


class MicroscaledVariants:
    """What only one format has. A subclass sets `device`."""

    def test_mxfp8_takes_any_pairing(self):
        for left, right in product((MXFP8, MXFP8_E5M2), repeat=2):
            tensors, expected = left.problem(72, 136, 161, self.device, right)
            assert_exact(scaled_gemm(*tensors), expected)

    @pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1)], ids=str)
    def test_the_global_scale_comes_before_the_bias(self, shape):
        tensors, expected = NVFP4.problem(72, 136, 160, self.device)
        bias = integers(136, device=self.device)
        for factor in torch.tensor([0.25, -3], device=self.device):
            out = scaled_gemm(
                *tensors, bias, factor.view(shape), activation="relu", out_dtype=torch.float32
            )
            assert_exact(out, (factor.item() * expected + wide(bias)).relu())
