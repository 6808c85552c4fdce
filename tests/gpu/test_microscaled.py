"""MX and NVFP4: products on Blackwell, errors before it, and `quantize`'s kernel on any GPU."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.cases import assert_exact, wide
from tests.support.microscaled_cases import (
    FORMATS,
    MXFP4,
    NVFP4,
    RECIPES,
    MicroscaledProducts,
    MicroscaledVariants,
    as_bytes,
)
from tests.support.quantized_kernels import uneven
from torch_cutlass import scaled_gemm
from torch_cutlass.planner.launcher import quantizing
from torch_cutlass.runtime.settings import forget_plans

each_format = pytest.mark.parametrize("recipe", FORMATS, ids=str)


@pytest.fixture
def on_blackwell():
    if torch.cuda.get_device_capability() != (10, 0):
        pytest.skip("needs sm_100")


@pytest.fixture
def before_blackwell():
    if torch.cuda.get_device_capability() >= (10, 0):
        pytest.skip("needs a GPU before sm_100")


@pytest.fixture
def on_any_gpu(monkeypatch):
    """The kernel of `quantize` is portable: only the planner keeps it from other GPUs."""
    monkeypatch.setattr(quantizing, "FIRST_ARCH", 0)
    yield
    forget_plans()


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.stride()) == (wanted.dtype, wanted.stride())
        assert torch.equal(as_bytes(result), as_bytes(wanted))


def pytorchs(recipe, a, b, scale_a, scale_b):
    if recipe is not MXFP4:
        return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.bfloat16)
    # On CUDA only the second interface takes MXFP4.
    kind, swizzle = F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4
    try:
        return F.scaled_mm(a, b, scale_a, kind, scale_b, kind, swizzle, swizzle)
    except NotImplementedError as error:
        pytest.skip(f"this PyTorch has no MXFP4 kernel: {error}")


@pytest.mark.usefixtures("on_blackwell")
class TestProducts(MicroscaledProducts):
    device = "cuda"

    def test_many_waves_are_exact(self, recipe):
        tensors, expected = recipe.problem(2200, 4104, 1056, "cuda")
        assert_exact(scaled_gemm(*tensors, out_dtype=torch.float32), expected)

    def test_equals_pytorch_on_small_integers(self, recipe):
        tensors, _ = recipe.problem(384, 256, 512, "cuda")
        assert torch.equal(scaled_gemm(*tensors), pytorchs(recipe, *tensors))

    def test_errs_at_most_twice_as_much_as_pytorch(self, recipe):
        x, weight = (torch.randn(rows, 2048, device="cuda") for rows in (384, 256))
        (a, scale_a), (b, scale_b) = recipe.quantize(x), recipe.quantize(weight)
        exact = recipe.meaning(a, scale_a) @ recipe.meaning(b, scale_b).T
        tensors = a, b.T, scale_a, scale_b
        ours, theirs = (
            (wide(out) - exact).norm()
            for out in (scaled_gemm(*tensors), pytorchs(recipe, *tensors))
        )
        assert ours <= 2 * theirs
        assert theirs < exact.norm() * 2**-8  # So PyTorch reads our scales as we mean them.


@pytest.mark.usefixtures("on_blackwell")
class TestVariants(MicroscaledVariants):
    device = "cuda"

    def test_a_graph_captures_the_first_call_and_follows_every_scale(self):
        (tensors, _), factor = NVFP4.problem(200, 264, 352, "cuda"), torch.ones((), device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = scaled_gemm(*tensors, None, factor)
        fresh, expected = NVFP4.problem(200, 264, 352, "cuda")
        for old, new in zip(tensors, fresh, strict=True):
            old.view(torch.uint8).copy_(new.view(torch.uint8))
        factor.fill_(0.5)
        graph.replay()
        assert_exact(out, expected / 2)


@pytest.mark.usefixtures("before_blackwell")
@each_format
def test_earlier_gpus_name_the_recipes_that_they_run(recipe):
    with pytest.raises(RuntimeError, match=r"scaled_gemm: .*128"):
        scaled_gemm(*recipe.problem(256, 256, 256, "cuda")[0])
    with pytest.raises(RuntimeError, match=rf"quantize: .*{recipe}.*\(128, 128\)"):
        recipe.quantize(torch.ones(256, 256, device="cuda"))


@pytest.mark.usefixtures("on_any_gpu")
class TestQuantize:
    @pytest.mark.parametrize("recipe", RECIPES, ids=str)
    def test_many_waves_match_the_reference(self, recipe):
        x = uneven(2176, 4104, torch.bfloat16)
        expected = recipe.quantize(x, True)
        assert_same(recipe.quantize(x.cuda(), True), expected)
        assert_same(recipe.quantize(x.cuda()), expected[:2])
        assert_same(recipe.quantize(x.cuda().T), expected[2:])

    def test_a_graph_captures_the_first_call_and_follows_its_global_scale(self):
        x, factor = torch.ones(301, 517, device="cuda"), torch.ones((), device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = NVFP4.quantize(x, True, factor)
        for size in (1000, 1):
            values = uneven(*x.shape, x.dtype) * size
            wanted = values.abs().amax() / (448 * 6)
            x.copy_(values)
            factor.copy_(wanted)
            graph.replay()
            assert_same(results, NVFP4.quantize(values, True, wanted))

    @pytest.mark.exclusive
    @each_format
    def test_quantizes_past_two_to_the_32(self, recipe):
        x = torch.empty(66_048, 65_536, dtype=torch.bfloat16, device="cuda").normal_()
        expected = (*recipe.quantize(x[-128:].cpu()), *recipe.quantize(x[:, -128:].T.cpu()))
        results = zip(recipe.quantize(x, True), expected, strict=True)
        assert_same([result[-len(wanted) :] for result, wanted in results], expected)
