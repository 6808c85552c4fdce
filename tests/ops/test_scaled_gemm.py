"""The values of `scaled_gemm`."""

from itertools import cycle, product

import pytest
import torch

from tests.support.cases import LAYOUTS, assert_exact, integers, wide
from tests.support.quantized_cases import (
    A_BLOCKS,
    B_BLOCKS,
    E4M3,
    E5M2,
    PAIRINGS,
    RESULT_DTYPES,
    Scaled,
)
from tests.support.reference import ACTIVATIONS
from tests.support.support_kernels import saturated
from torch_cutlass import scaled_gemm
from torch_cutlass.catalog.quantized import MAX_INTEGER_K

RECIPES = list(product(A_BLOCKS, B_BLOCKS))
COMMON_RECIPES = [("tensor", "tensor"), ("row", "row"), ("block", "block"), ("block", "group")]
INT8 = (torch.int8, torch.int8)


def assert_right(case, device, bias=None, **keywords):
    tensors = case.tensors(device)
    out = scaled_gemm(*tensors, bias, **keywords)
    assert out.is_contiguous()
    assert out.dtype == keywords.get("out_dtype", torch.bfloat16)
    assert_exact(out, case.product(*tensors) + (0 if bias is None else wide(bias)))


@pytest.mark.parametrize("dtypes", PAIRINGS, ids=str)
@pytest.mark.parametrize("m", [5, 200], ids=["decode", "large"])
def test_every_recipe_is_exact_in_every_pairing(m, dtypes, device):
    for recipes, out_dtype in zip(RECIPES, cycle(RESULT_DTYPES), strict=False):
        assert_right(Scaled(m, 264, 336, recipes, dtypes), device, out_dtype=out_dtype)


@pytest.mark.parametrize("dtypes", [(E4M3, E4M3), INT8], ids=str)
@pytest.mark.parametrize("recipes", COMMON_RECIPES, ids="-".join)
@pytest.mark.parametrize("m", [16, 136], ids=["decode", "large"])
def test_every_result_takes_every_bias(m, recipes, dtypes, device):
    for out_dtype, bias_dtype in product(RESULT_DTYPES, repeat=2):
        bias = integers(136, dtype=bias_dtype, device=device)
        assert_right(Scaled(m, 136, 256, recipes, dtypes), device, bias, out_dtype=out_dtype)


@pytest.mark.parametrize("recipes", COMMON_RECIPES, ids="-".join)
@pytest.mark.parametrize("m", [16, 136], ids=["decode", "large"])
def test_c_is_added_before_the_result_is_rounded(m, recipes, device):
    case, bias = Scaled(m, 136, 256, recipes), integers(136, device=device)
    tensors = case.tensors(device)
    for dtype in RESULT_DTYPES:
        c = integers(m, 136, dtype=dtype, device=device) / 4
        out = scaled_gemm(*tensors, bias, c=c, out_dtype=dtype)
        assert torch.equal(out.cpu(), (case.product(*tensors) + wide(bias) + wide(c)).to(dtype))
    with pytest.raises(RuntimeError, match="must have the result's dtype"):
        scaled_gemm(*tensors, c=c.half())
    with pytest.raises(RuntimeError, match="that of the result"):
        scaled_gemm(*tensors, c=c[:1].bfloat16())


SIZES = [
    (1, 1, 1),
    (1, 300, 129),
    (70, 1, 260),
    (131, 93, 67),
    (33, 129, 127),
    (257, 385, 401),
    (1000, 144, 272),
    (0, 136, 256),
    (8, 0, 256),
    (8, 136, 0),
]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_ragged_and_empty_sizes(sizes, device):
    bias = integers(sizes[1], device=device)
    for recipes, dtypes in product(COMMON_RECIPES, [(E4M3, E4M3), INT8]):
        assert_right(Scaled(*sizes, recipes, dtypes), device, bias)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("m", [9, 150], ids=["decode", "large"])
def test_each_tensor_may_have_any_layout(m, layout, device):
    for recipes in COMMON_RECIPES[1:]:
        for index in range(4):
            layouts = list(Scaled.layouts)
            layouts[index] = layout
            assert_right(Scaled(m, 200, 272, recipes, layouts=tuple(layouts)), device)
        bias = LAYOUTS[layout](integers(200, device=device))
        assert_right(Scaled(m, 200, 272, recipes, (E5M2, E4M3), 4 * (layout,)), device, bias)


BYTE_RESULTS = [((E4M3, E4M3), E4M3), ((E5M2, E4M3), E5M2), (INT8, torch.int8)]


@pytest.mark.parametrize(("dtypes", "out_dtype"), BYTE_RESULTS, ids=str)
@pytest.mark.parametrize("sizes", [(7, 136, 256), (200, 131, 272), (8, 136, 0)], ids=str)
def test_an_8_bit_result_is_rounded_once(sizes, dtypes, out_dtype, device):
    bias = integers(sizes[1], device=device)
    for recipes in COMMON_RECIPES:
        case = Scaled(*sizes, recipes, dtypes)
        a, b, scale_a, scale_b = case.tensors(device)
        tensors = a, b, scale_a * 9, scale_b
        out = scaled_gemm(*tensors, bias, activation="relu", out_dtype=out_dtype)
        assert (out.dtype, out.is_contiguous()) == (out_dtype, True)
        expected = saturated((case.product(*tensors) + wide(bias)).relu(), out_dtype)
        assert torch.equal(out.cpu().double(), expected)


@pytest.mark.parametrize(("dtypes", "out_dtype"), BYTE_RESULTS, ids=str)
def test_an_8_bit_result_saturates_and_ties_go_to_even(dtypes, out_dtype, device):
    values = [torch.inf, -torch.inf, 1e9, -1e9, torch.nan, 2.5, 3.5, 17, 19, 18, 22]
    expected = {
        E4M3: [448, -448, 448, -448, torch.nan, 2.5, 3.5, 16, 20, 18, 22],
        E5M2: [57344, -57344, 57344, -57344, torch.nan, 2.5, 3.5, 16, 20, 16, 24],
        torch.int8: [127, -128, 127, -128, 0, 2, 4, 17, 19, 18, 22],
    }[out_dtype]
    a, b = (
        torch.zeros(x, device=device).to(t)
        for x, t in zip([(1, 16), (16, 11)], dtypes, strict=True)
    )
    one, bias = torch.ones((), device=device), torch.tensor(values, device=device)
    out = scaled_gemm(a, b, one, one, bias, out_dtype=out_dtype).cpu().float()
    torch.testing.assert_close(
        out, torch.tensor([expected]).float(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (1, 1, 1)], ids=str)
def test_one_value_may_have_any_rank_and_address(shape, device):
    case = Scaled(24, 40, 48, ("tensor", "tensor"))
    a, b, *_ = case.tensors(device)
    _, scale_a, scale_b = torch.tensor([torch.nan, 0.5, -4], device=device)
    out = scaled_gemm(a, b, scale_a.view(shape), scale_b.view(shape))
    assert_exact(out, -2 * wide(a) @ wide(b))


@pytest.mark.parametrize("recipes", COMMON_RECIPES, ids="-".join)
@pytest.mark.parametrize("m", [7, 264], ids=["decode", "large"])
def test_fast_accumulation_is_exact_on_small_integers(m, recipes, device):
    for dtypes in PAIRINGS:
        assert_right(Scaled(m, 136, 400, recipes, dtypes), device, fast_accum=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("m", [7, 136], ids=["decode", "large"])
def test_the_activation_follows_the_scales_and_the_bias(m, activation, device):
    for recipes, dtypes, out_dtype in [
        (("row", "row"), INT8, torch.bfloat16),
        (("tensor", "tensor"), (E4M3, E4M3), torch.float16),
        (("block", "block"), (E4M3, E4M3), torch.float32),
    ]:
        case, bias = Scaled(m, 136, 144, recipes, dtypes), integers(136, device=device)
        a, b, scale_a, scale_b = case.tensors(device)
        tensors = a, b, scale_a / 8, scale_b
        out = scaled_gemm(*tensors, bias, activation=activation, out_dtype=out_dtype)
        expected = ACTIVATIONS[activation](case.product(*tensors) + wide(bias))
        # A 16-bit result is rounded before its activation too.
        tolerance = max(2 * torch.finfo(out_dtype).eps, 1e-5)
        torch.testing.assert_close(wide(out), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtypes", PAIRINGS, ids=str)
def test_every_finite_value_is_read_as_its_type_says(dtypes, device):
    for side in (0, 1):
        values = torch.arange(256, dtype=torch.uint8).view(dtypes[side]).float()
        values = values.nan_to_num(0, 0, 0).view(16, 16)
        operands = (values, torch.eye(16))[:: 1 - 2 * side]
        a, b = (x.to(dtype).to(device) for x, dtype in zip(operands, dtypes, strict=True))
        one = torch.ones((), device=device)
        assert_exact(scaled_gemm(a, b, one, one, out_dtype=torch.float32), values)


@pytest.mark.parametrize("m", [2, 72], ids=["decode", "large"])
def test_a_nan_stays_in_its_row_or_block(m, device):
    case = Scaled(m, 264, 300, ("block", "block"))
    a, b, scale_a, scale_b = case.tensors(device)
    expected = case.product(a, b, scale_a, scale_b)
    scale_a[1, 2] = scale_b[0, 1] = expected[1] = expected[:, 128:256] = torch.nan
    out = scaled_gemm(a, b, scale_a, scale_b, out_dtype=torch.float32)
    torch.testing.assert_close(wide(out), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("k", [MAX_INTEGER_K - 127, MAX_INTEGER_K + 1, 3 * (MAX_INTEGER_K + 1)])
@pytest.mark.parametrize(
    ("m", "device"),
    [(2, "cpu"), *(pytest.param(m, "cuda", marks=pytest.mark.gpu) for m in (2, 264))],
)
def test_a_long_integer_sum_does_not_wrap(m, k, device):
    a, weight = (torch.full((rows, k), -128, dtype=torch.int8, device=device) for rows in (m, 8))
    scale = torch.ones((), device=device)
    out = scaled_gemm(a, weight.T, scale, scale, out_dtype=torch.float32)
    assert_exact(out, torch.full((m, 8), 128.0 * 128 * k))


def test_one_shape_follows_each_change_of_recipe_and_dtype(device):
    for recipes, dtypes in 2 * list(product(COMMON_RECIPES, PAIRINGS[::2])):
        assert_right(Scaled(72, 256, 256, recipes, dtypes), device)
