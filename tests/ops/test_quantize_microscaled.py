"""What `quantize` promises of MX and NVFP4.

tests/support/microscaled_kernels.py tests their kernel."""

import re
from math import ceil

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.emulator.launcher import launcher_fixture  # noqa: F401
from tests.support.microscaled_cases import (
    FORMATS,
    FP4,
    MXFP4,
    MXFP8,
    MXFP8_E5M2,
    NVFP4,
    RECIPES,
    as_bytes,
    decoded,
)
from tests.support.quantized_cases import E4M3
from tests.support.quantized_kernels import uneven
from torch_cutlass import explain, quantize, scaled_gemm
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.launcher import quantizing
from torch_cutlass.planner.plan import PlanError
from torch_cutlass.runtime.calls import Operand
from torch_cutlass.runtime.operators import OPERATORS
from torch_cutlass.testing.cases.microscaled import FP4_VALUES

each_format = pytest.mark.parametrize("recipe", FORMATS, ids=str)


def finite_values(dtype):
    if dtype == FP4:
        return FP4_VALUES
    values = torch.arange(256).byte().view(dtype).double()
    return values[values.isfinite()]


def assert_nearest(actual, exact, dtype, slack=0.0):
    least = (exact[..., None] - finite_values(dtype)).abs().amin(-1)
    assert ((actual - exact).abs() <= least + exact.abs() * slack).all()


def maxima(x, block):
    return F.pad(x.double().abs(), (0, -x.shape[1] % block)).unflatten(1, (-1, block)).amax(2)


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.stride()) == (wanted.dtype, wanted.stride())
        assert torch.equal(as_bytes(result), as_bytes(wanted))


@pytest.mark.parametrize("recipe", [MXFP8, MXFP8_E5M2, MXFP4], ids=str)
def test_an_mx_scale_is_the_least_that_fits_and_each_value_the_nearest(recipe):
    x, largest = uneven(131, 70, torch.float32), finite_values(recipe.dtype).max()
    x[:2] = 0
    x[0, 0], x[1, 0] = largest, largest.float().nextafter(torch.tensor(torch.inf))
    x[:2, 32:] = 1
    q, flat = recipe.quantize(x)
    scales = recipe.scales(flat, 131, 70)
    assert scales[:2, 0].tolist() == [1, 2]
    ratios = maxima(x, 32) / scales
    assert ((largest / 2 < ratios) & (ratios <= largest)).all()
    assert_nearest(decoded(q), x / scales.repeat_interleave(32, 1)[:, :70], recipe.dtype)


@pytest.mark.parametrize("factor", [None, 0.0137, 50.0])
def test_nvfp4_scales_and_values_are_the_nearest(factor):
    x, given = uneven(131, 70, torch.bfloat16), factor and torch.tensor([[factor]])
    q, flat = NVFP4.quantize(x, global_scale=given)
    scales, common = NVFP4.scales(flat, 131, 70), given.item() if factor else 1
    wanted = (maxima(x, 16) / 6 / common).clamp(min=2**-9)
    assert torch.equal(scales.isnan(), wanted > 464)
    values = x / (scales * common).repeat_interleave(16, 1)[:, :70]
    # Each takes up to three roundings in FP32, which can move a near tie.
    assert_nearest(scales[wanted <= 464], wanted[wanted <= 464], E4M3, 2**-21)
    assert_nearest(decoded(q), values.nan_to_num(0), FP4, 2**-21)


@pytest.mark.parametrize("factor", [None, 2.0**-10])
def test_a_block_past_the_largest_nvfp4_scale_gives_nan(factor):
    given, unit = factor and torch.tensor(factor), factor or 1
    x = unit * torch.tensor([[6 * 448.0], [6 * 464], [6 * 465], [30000]]).expand(4, 32)
    (q, scale), (ones, its_scale) = NVFP4.quantize(x, False, given), NVFP4.quantize(x[:1] * 0 + 6)
    out = scaled_gemm(q, ones.T, scale, its_scale, None, given, out_dtype=torch.float32)
    assert out[:2].eq(unit * 6 * 448 * 6 * 32).all()
    assert out[2:].isnan().all()


@pytest.mark.parametrize("transposed", [False, True])
def test_a_matrix_below_the_least_nvfp4_scales_gives_nan_without_a_global_scale(transposed):
    x = torch.full((16, 16), 6 * 2.0**-16)
    assert NVFP4.meaning(*NVFP4.quantize(x, transposed)[-2:]).isnan().all()
    scaled = NVFP4.quantize(x, transposed, torch.tensor(2.0**-16))[-2:]
    assert NVFP4.meaning(*scaled).eq(6).all()
    x[0, 0] = 6  # Beside which the others count for nothing.
    assert NVFP4.meaning(*NVFP4.quantize(x, transposed)[-2:]).sum() == 6


def test_fp4_ties_go_to_the_even_code_and_the_first_value_is_the_low_half():
    q, _ = MXFP4.quantize(torch.tensor([[0.25, 0.75, 1.25, -1.75, 2.5, 3.5, -5, 6, -0.1]]))
    assert as_bytes(q).tolist() == [[0x20, 0xC2, 0x64, 0x7E, 0x08]]


@each_format
@pytest.mark.parametrize("shape", [(128, 128), (1, 1), (131, 263), (0, 40), (9, 0)], ids=str)
def test_scales_are_laid_out_and_padded_as_pytorchs(recipe, shape):
    theirs = pytest.importorskip("torch.testing._internal.common_quantized")
    (m, n), x = shape, uneven(*shape, torch.float32)
    q, flat = recipe.quantize(x)
    assert (q.dtype, flat.dtype, q.is_contiguous()) == (recipe.dtype, recipe.scale_dtype, True)
    assert q.shape == (m, ceil(n / 2) if recipe.dtype == FP4 else n)
    if not x.numel():
        assert flat.shape == (0,)
        return
    # Alone in its matrix's row, a block has its scale in the first column of an atom.
    blocks = F.pad(x, (0, -n % recipe.block)).view(-1, recipe.block)
    alone = torch.cat([as_bytes(recipe.quantize(part)[1])[::16] for part in blocks.split(32)])
    assert torch.equal(as_bytes(flat), theirs.to_blocked(alone[: len(blocks)].view(m, -1)))


def test_fp4_is_packed_as_pytorch_packs_it():
    theirs = pytest.importorskip("torch.testing._internal.common_quantized")
    x = torch.randn(40, 32).mul(3).clamp(-6, 6).bfloat16()
    x[:, 0] = 6
    assert_same(MXFP4.quantize(x)[:1], [theirs._bfloat16_to_float4_e2m1fn_x2(x)])


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_zero_and_non_finite_blocks(recipe):
    x = torch.zeros(4, 2 * recipe.block)
    x[1:, 0], x[1:, 1] = 1, torch.tensor([torch.inf, -torch.inf, torch.nan])
    q, flat = recipe.quantize(x)
    values, scales = decoded(q), recipe.scales(flat, *x.shape)
    least = 2.0**-9 if recipe is NVFP4 else 2.0**-127
    assert scales[0, 0] == least
    assert scales[:, 1].eq(least).all()
    assert scales[1:, 0].isnan().all()
    lost = torch.zeros_like(values)
    lost[1:, : recipe.block] = 0 if recipe.dtype == FP4 else torch.nan
    torch.testing.assert_close(values, lost, rtol=0, atol=0, equal_nan=True)


def test_a_global_scale_may_be_zero_but_not_negative_or_infinite():
    x = torch.zeros(2, 16)
    assert not NVFP4.meaning(*NVFP4.quantize(x, global_scale=x.amax() / 2688)).any()
    for factor in torch.tensor([-1, torch.inf, torch.nan]):
        assert NVFP4.meaning(*NVFP4.quantize(x + 1, global_scale=factor)).isnan().all()


@each_format
def test_the_second_pair_is_the_transposes(recipe):
    x, factor = uneven(131, 263, torch.float16), torch.tensor(0.3) if recipe is NVFP4 else None
    expected = (*recipe.quantize(x, False, factor), *recipe.quantize(x.T, False, factor))
    assert_same(recipe.quantize(x, True, factor), expected)


@each_format
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0)])
def test_values_keep_their_leading_axes(recipe, leading):
    x = torch.randn(*leading, 200)
    q, scale = recipe.quantize(x.view(-1, 200))
    assert_same(recipe.quantize(x), (q.view(*leading, q.shape[1]), scale))


@each_format
def test_one_graph_serves_every_m(recipe):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(quantize, backend=counter, fullgraph=True)
    for m in (8, 17, 512):
        arguments = torch.randn(m, 200), recipe.dtype, (1, recipe.block), True
        torch._dynamo.mark_dynamic(arguments[0], 0)
        assert_same(compiled(*arguments), quantize(*arguments))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("dtype", "block", "factor", "cause"),
    [
        (torch.int8, (1, 32), None, "with block (1, 32) it must be torch.float8_e4m3fn or"),
        (E4M3, (1, 16), None, "with block (1, 16) it must be torch.float4_e2m1fn_x2"),
        (FP4, (1, 128), None, "it must be (1, 32) for MXFP4 or (1, 16) for NVFP4"),
        (FP4, (32, 1), None, "block is (32, 1), but must be None or"),
        (FP4, (1, 32), torch.ones(1), "with MXFP4 scales it must be None"),
        (E4M3, None, torch.ones(1), "with FP32 scales it must be None"),
        (FP4, (1, 16), torch.ones(2), "global_scale has shape (2,), but must be one value"),
        (FP4, (1, 16), torch.ones(1).half(), "global_scale is torch.float16, but must be"),
    ],
)
def test_bad_input_is_named(dtype, block, factor, cause):
    with pytest.raises(RuntimeError, match=f"cutlass.quantize: .*{re.escape(cause)}"):
        quantize(torch.ones(4, 32), dtype, block, global_scale=factor)


@each_format
def test_only_blackwell_may_make_them(recipe):
    def problem(dtype, block):
        x = Operand.of(torch.empty(4, 32))
        arguments = {"dtype": dtype, "block": block, "transposed": False, "global_scale": None}
        return OPERATORS["quantize"].pose({"x": x, **arguments})

    microscaled = problem(recipe.dtype, (1, recipe.block))
    quantizing.check_architecture(microscaled, GPUS["B200"])
    quantizing.check_architecture(problem(E4M3, (1, 128)), GPUS["H100"])
    with pytest.raises(PlanError, match=rf"{recipe}, .* H100 is sm_90.* \(1, -1\).* \(128, 128\)"):
        quantizing.check_architecture(microscaled, GPUS["H100"])


def test_both_pairs_take_one_launch():
    x, factor = torch.empty(8192, 8192, device="meta"), torch.empty((), device="meta")
    plan = explain("quantize", x, FP4, (1, 16), True, factor, gpu="B200")
    assert [step.entry for step in plan.steps] == ["quantize"]
    assert "global_scale" in str(plan)


@each_format
def test_the_launcher_allocates_as_the_reference_does_in_deterministic_mode(
    recipe, launcher, monkeypatch
):
    monkeypatch.setattr(quantizing, "FIRST_ARCH", 0)
    launcher.status = 0
    arguments = torch.ones(131, 263), recipe.dtype, 1, recipe.block
    torch.use_deterministic_algorithms(True)
    try:
        ops = launcher.twin("_quantize_both"), torch.ops.cutlass._quantize_both
        planned, expected = ([(x.dtype, x.shape, x.stride()) for x in op(*arguments)] for op in ops)
    finally:
        torch.use_deterministic_algorithms(False)
    assert planned == expected
    assert launcher.launched == ["quantize"]
