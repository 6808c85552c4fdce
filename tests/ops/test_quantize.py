"""What `quantize` promises.

tests/support/quantized_kernels.py holds the kernels to the reference's bits."""

from math import ceil

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.emulator.launcher import launcher_fixture  # noqa: F401
from tests.support.quantized_kernels import SOURCES, TARGETS, bits, uneven
from torch_cutlass import explain, quantize
from torch_cutlass.ops.quantized.rounding import LARGEST
from torch_cutlass.runtime.dispatch import record_plans

E4M3 = torch.float8_e4m3fn
BLOCKS = [None, (1, -1), (-1, 1), (1, 128), (128, 1), (128, 128)]
FLT_MIN = 2.0**-126


def extents(block, shape):
    return [size if e == -1 else e for e, size in zip(block or (-1, -1), shape, strict=True)]


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize(("source", "dtype"), list(zip(SOURCES, TARGETS, strict=True)), ids=str)
def test_each_value_is_the_nearest_at_its_blocks_scale(device, block, source, dtype):
    x = uneven(131, 263, source)
    q, scale = (each.cpu() for each in quantize(x.to(device), dtype, block))
    rows, columns = extents(block, x.shape)
    assert (q.dtype, q.shape, q.is_contiguous()) == (dtype, x.shape, True)
    assert scale.shape == (ceil(131 / rows), ceil(263 / columns))
    assert scale.stride() == ((1, 131) if block == (1, 128) else (scale.shape[1], 1))
    bands = x.double().abs().split(rows)
    maxima = [[part.max().item() for part in band.split(columns, 1)] for band in bands]
    assert torch.equal(scale, (torch.tensor(maxima, dtype=torch.float64) / LARGEST[dtype]).float())

    spread = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:131, :263]
    exact = x.double() / spread
    grid = torch.arange(256).byte().view(dtype).double().nan_to_num(0).sort().values
    above = torch.searchsorted(grid, exact).clamp(1, 255)
    least = torch.minimum((grid[above] - exact).abs(), (grid[above - 1] - exact).abs())
    # The reciprocal and the product each round once in FP32, which can move a near tie.
    assert ((q.double() - exact).abs() <= least + exact.abs() * 2**-22).all()


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_the_second_pair_is_the_transposes(device, block):
    x = uneven(131, 263, torch.bfloat16).to(device)
    expected = (*quantize(x, E4M3, block), *quantize(x.T, E4M3, block))
    for result, wanted in zip(quantize(x, E4M3, block, True), expected, strict=True):
        assert result.stride() == wanted.stride()
        assert torch.equal(bits(result), bits(wanted))


@pytest.mark.parametrize("dtype", TARGETS, ids=str)
def test_zero_tiny_and_non_finite_blocks(device, dtype):
    rows = [[0, 0], [3 * FLT_MIN, 2.0**-149], [1, torch.inf], [-torch.inf, 1], [1, torch.nan]]
    q, scale = quantize(torch.tensor([*rows, [LARGEST[dtype], -1]], device=device), dtype, (1, -1))
    q, scale = q.cpu().float(), scale.cpu()
    assert scale[[0, 1, 5], 0].tolist() == [FLT_MIN, FLT_MIN, 1]
    assert q[[0, 1, 5]].tolist() == [[0, 0], [3, 0], [LARGEST[dtype], -1]]
    assert scale[2:5].isnan().all()
    assert q[2:5].isnan().all() if dtype.is_floating_point else not q[2:5].any()


def test_an_empty_axis_has_the_scale_of_zeros(device):
    results = quantize(torch.empty(3, 0, device=device), E4M3, (1, -1), True)
    assert [tuple(each.shape) for each in results] == [(3, 0), (3, 1), (0, 3), (0, 1)]
    assert results[1].eq(FLT_MIN).all()


@pytest.mark.parametrize("block", [(1, -1), (1, 128)], ids=str)
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0)])
def test_rows_may_have_any_leading_axes(device, block, leading):
    x = torch.randn(*leading, 200, device=device)
    flat = quantize(x.view(-1, 200), E4M3, block)
    for result, wanted in zip(quantize(x, E4M3, block), flat, strict=True):
        assert torch.equal(bits(result), bits(wanted).view(*leading, wanted.shape[1]))


def test_has_no_gradient_and_ignores_autocast(device):
    x = torch.randn(4, 8, device=device, requires_grad=True)
    with torch.autocast(device):
        q, scale = torch.ops.cutlass.quantize(x, E4M3, None)
    assert not q.requires_grad
    assert not scale.requires_grad
    assert scale.item() == (x.double().abs().max() / 448).float().item()


@pytest.mark.parametrize(
    ("block", "transposed", "sizes"),
    [((1, -1), True, (8, 17, 512)), ((1, 128), False, (8, 17, 512)), ((1, 128), True, (129, 512))],
)
def test_one_graph_serves_every_m(device, block, transposed, sizes):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(quantize, backend=counter, fullgraph=True)
    for m in sizes:
        x = torch.randn(m, 200, device=device)
        torch._dynamo.mark_dynamic(x, 0)
        results = (f(x, E4M3, block, transposed) for f in (compiled, quantize))
        fakes = quantize(x.to("meta"), E4M3, block, transposed)
        for result, wanted, fake in zip(*results, fakes, strict=True):
            assert result.stride() == wanted.stride() == fake.stride()
            assert torch.equal(bits(result), bits(wanted))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("shape", "source", "dtype", "block", "transposed", "cause"),
    [
        ((4, 4), torch.float64, E4M3, None, False, "x is torch.float64, but must be"),
        ((4, 4), torch.float32, torch.uint8, None, False, "dtype is torch.uint8, but must be"),
        ((4, 4), torch.float32, E4M3, (1, 64), False, r"block is \(1, 64\), but must be None or"),
        ((4, 4), torch.float32, E4M3, (128,), False, r"block is \(128,\)"),
        ((), torch.float32, E4M3, (1, -1), False, "must be a matrix"),
        ((2, 4, 4), torch.float32, E4M3, (128, 128), False, "need a block of one row"),
        ((2, 4, 4), torch.float32, E4M3, (1, -1), True, "and transposed=False"),
    ],
)
def test_bad_input_is_named(device, shape, source, dtype, block, transposed, cause):
    with pytest.raises(RuntimeError, match=f"cutlass.quantize: .*{cause}"):
        quantize(torch.ones(shape, dtype=source, device=device), dtype, block, transposed)


@pytest.mark.parametrize(
    ("shape", "block", "transposed", "takes_two_passes"),
    [
        ((2, 4096, 8192), (1, -1), False, False),
        ((8192, 8192), (1, 128), True, False),
        ((8192, 8192), (128, 128), True, False),
        ((8, 4096), None, False, False),
        ((128, 4096), (-1, 1), False, False),
        ((8192, 8192), (1, -1), True, True),
        ((8192, 8192), None, False, True),
    ],
)
def test_explain_shows_a_second_pass(shape, block, transposed, takes_two_passes):
    x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    plan = explain("quantize", x, E4M3, block, transposed, gpu="H100")
    assert [step.entry for step in plan.steps] == ["clear"] * takes_two_passes + ["quantize"]
    assert ("maxima" in str(plan)) == takes_two_passes


def test_the_launcher_plans_for_each_block_and_dtype(launcher):
    op, x = launcher.twin("_quantize"), torch.ones(200, 300)
    launcher.status = 0
    calls = [(E4M3, 1, -1), (E4M3, -1, 1), (torch.float8_e5m2, 1, 128), (E4M3, 1, -1)]
    with record_plans() as records:
        results = [op(x, *arguments) for arguments in calls]
    assert [record.problem.block for record in records] == [(1, -1), (-1, 1), (1, 128)]
    assert [q.dtype for q, _ in results] == [dtype for dtype, _, _ in calls]
    assert [scale.stride() for _, scale in results] == [(1, 1), (300, 1), (1, 200), (1, 1)]
    assert launcher.launched == ["quantize", "clear", "quantize", "quantize", "quantize"]


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0)])
def test_one_scale_serves_a_tensor_of_any_shape(device, leading):
    x = torch.randn(*leading, 200, device=device)
    (q, scale), (flat, wanted) = quantize(x, E4M3, None), quantize(x.view(-1, 200), E4M3, None)
    assert torch.equal(bits(q), bits(flat).view(x.shape))
    assert torch.equal(scale, wanted)
