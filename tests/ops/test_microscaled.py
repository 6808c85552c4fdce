"""`scaled_gemm` on MX and NVFP4: its reference, its checks, and PyTorch's machinery round it."""

import re

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

from tests.support.cases import assert_exact
from tests.support.emulator.launcher import launcher_fixture  # noqa: F401
from tests.support.microscaled_cases import (
    E8M0,
    FORMATS,
    FP4,
    MXFP8,
    NVFP4,
    MicroscaledProducts,
    MicroscaledVariants,
    swizzled,
)
from tests.support.quantized_cases import E4M3, Scaled
from torch_cutlass import scaled_gemm
from torch_cutlass.planner.plan import Buffer, Plan
from torch_cutlass.runtime.operators import Operator

FP32 = torch.float32
each_format = pytest.mark.parametrize("recipe", FORMATS, ids=str)


class TestProducts(MicroscaledProducts):
    device = "cpu"


class TestVariants(MicroscaledVariants):
    device = "cpu"


@pytest.mark.parametrize("shape", [(128, 4), (1, 1), (131, 7), (300, 18)], ids=str)
def test_these_tests_lay_scales_out_as_pytorch_does(shape):
    theirs = pytest.importorskip("torch.testing._internal.common_quantized")
    scales = torch.randint(256, shape).byte()
    assert torch.equal(swizzled(scales), theirs.to_blocked(scales))


# On CUDA, `_scaled_mm` leaves MXFP4 to its second interface.
@pytest.mark.parametrize("recipe", [MXFP8, NVFP4], ids=str)
def test_pytorch_takes_the_same_tensors(recipe):
    tensors = [x.to("meta") for x in recipe.problem(130, 48, 160)[0]]
    assert torch._scaled_mm(*tensors, out_dtype=FP32).shape == scaled_gemm(*tensors).shape


GOOD = {"a": (FP4, 8, 80), "b": (FP4, 80, 200), "scale_a": (E4M3, 1536), "scale_b": (E4M3, 3072)}
AS_FP8 = {"a": (E4M3, 8, 160), "b": (E4M3, 160, 200)}
AS_MX = {"scale_a": (E8M0, 128, 8), "scale_b": (E8M0, 256, 8)}
BAD = [
    ({"b": (E4M3, 80, 200)}, "both must be FP8 or both int8, or both FP4"),
    ({"b": (FP4, 160, 100)}, "with one K"),
    ({"scale_a": (E4M3, 8, 10)}, "NVFP4 operand of shape (8, 80) it must have 1536 elements"),
    ({**AS_MX, "scale_b": (E8M0, 1024)}, "MXFP4 operand of shape (80, 200) it must have 2048"),
    ({**AS_FP8, **AS_MX, "scale_a": (E8M0,)}, "quantize(x, torch.float8_e4m3fn, (1, 32)) makes"),
    (
        {"scale_a": (FP32,), "scale_b": (FP32,)},
        "both must be torch.float8_e8m0fnu (MXFP4) or torch.float8_e4m3fn (NVFP4)",
    ),
    ({"scale_b": (E8M0, 2048)}, "scale_a is torch.float8_e4m3fn and scale_b is torch.float8_e8m0"),
    (AS_FP8, "both must be torch.float32 or torch.float8_e8m0fnu (MXFP8)"),
    (
        {"a": (torch.int8, 8, 160), "b": (torch.int8, 160, 200), **AS_MX},
        "with torch.int8 operands both must be torch.float32",
    ),
    ({**AS_MX, "global_scale": (FP32,)}, "with MXFP4 scales it must be None"),
    ({"global_scale": (FP32, 2)}, "global_scale has shape (2,), but must be one value"),
    ({"global_scale": (torch.bfloat16,)}, "global_scale is torch.bfloat16, but must be"),
    ({"out_dtype": torch.int8}, "out_dtype is torch.int8, but torch.float4_e2m1fn_x2 operands"),
    ({"out_dtype": FP4}, "out_dtype is torch.float4_e2m1fn_x2, but"),
]


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_bad_input_is_refused_by_name(place):
    def make(x):
        return torch.empty(x[1:], dtype=x[0], device=place) if isinstance(x, tuple) else x

    for changes, message in BAD:
        with pytest.raises(RuntimeError, match=rf"cutlass\.scaled_gemm: .*{re.escape(message)}"):
            scaled_gemm(**{name: make(x) for name, x in (GOOD | changes).items()})


@each_format
def test_the_launcher_hands_the_planner_every_tensor_as_it_came(recipe, launcher, monkeypatch):
    problems = []

    def note(_operator, problem, *_):
        problems.append(problem)
        return Plan((Buffer("out", problem.out_dtype, (8, 40), (40, 1)),), (), ())

    monkeypatch.setattr(Operator, "plan", note)
    a, b, scale_a, scale_b = recipe.problem(8, 40, 64)[0]
    factor = torch.ones(()) if recipe is NVFP4 else None
    op = launcher.twin("scaled_gemm")
    out = op(a, b, scale_a.view(16, 32).T, scale_b, None, factor, out_dtype=E4M3, fast_accum=True)
    problem, scales = problems[-1], problems[-1].scales
    assert out.dtype == E4M3
    assert (problem.a.shape, problem.b.strides) == (a.shape, b.stride())
    assert problem.a.dtype.name == ("e2m1x2" if recipe.dtype == FP4 else "e4m3")
    assert (scales.a.shape, scales.a.strides, scales.b.shape) == ((32, 16), (1, 32), (512,))
    assert (scales.block_k, problem.fast_accum) == (recipe.block, False)
    assert scales.scale_type == ("e4m3" if recipe is NVFP4 else "e8m0")
    assert (scales.global_scale is None) == (factor is None)


@each_format
def test_flops_count_values_not_bytes(recipe):
    tensors, _ = recipe.problem(8, 40, 64)
    with FlopCounterMode(display=False) as counter:
        scaled_gemm(*tensors[:3], tensors[3].view(128, 4))
    assert counter.get_total_flops() == 2 * 8 * 40 * 64


def test_vmap_maps_operands_scales_and_the_global_scale():
    samples, products = zip(*(NVFP4.problem(8, 40, 64) for _ in range(2)), strict=True)
    stacked = [torch.stack(each) for each in zip(*samples, strict=True)]
    factors = torch.tensor([2, 0.5])
    out = torch.vmap(lambda *xs: scaled_gemm(*xs[:4], None, xs[4]))(*stacked, factors)
    assert_exact(out, torch.stack(products) * factors[:, None, None])


def test_the_global_scale_has_no_gradient():
    out = scaled_gemm(*NVFP4.problem(8, 40, 64)[0], None, torch.ones((), requires_grad=True))
    with pytest.raises(RuntimeError, match="scaled_gemm: global_scale has no gradient"):
        out.sum().backward()


@each_format
def test_one_graph_serves_every_m(recipe):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(scaled_gemm, backend=counter, fullgraph=True)
    for m in (8, 17, 300):
        tensors, expected = recipe.problem(m, 40, 96)
        for x in tensors[::2]:
            torch._dynamo.maybe_mark_dynamic(x, 0)
        assert_exact(compiled(*tensors), expected)
    assert counter.frame_count == 1


@each_format
def test_a_layer_exports_and_goes_through_inductor(recipe):
    class Layer(torch.nn.Module):
        def forward(self, x, weight):
            (a, scale_a), (b, scale_b) = recipe.quantize(x), recipe.quantize(weight)
            return scaled_gemm(a, b.T, scale_a, scale_b)

    torch.compiler.reset()
    x, weight = torch.randn(300, 96), torch.randn(40, 96)
    shapes = ({0: torch.export.Dim.DYNAMIC}, None)
    exported = torch.export.export(Layer(), (x[:9], weight), dynamic_shapes=shapes)
    expected = Layer()(x, weight)
    assert torch.equal(exported.run_decompositions().module()(x, weight), expected)
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        assert torch.equal(torch.compile(Layer(), fullgraph=True)(x, weight), expected)


@pytest.fixture
def mesh():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield torch.distributed.init_device_mesh("cpu", (2,))
    torch.distributed.destroy_process_group()


def test_dtensor_splits_neither_swizzled_scales_nor_a_sum_that_saturates(mesh):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    def placement(tensors, *placements, **keywords):
        pairs = zip(tensors, placements, strict=True)
        shards = (DTensor.from_local(x, mesh, [each]) for x, each in pairs)
        return scaled_gemm(*shards, **keywords).placements[0]

    whole = Replicate()
    assert placement(MXFP8.problem(64, 8, 32)[0], Shard(0), whole, whole, whole) == whole
    tensors = Scaled(8, 8, 32, ("tensor", "tensor")).tensors("cpu")
    assert placement(tensors, Shard(1), Shard(0), whole, whole) == Partial()
    assert placement(tensors, Shard(1), Shard(0), whole, whole, out_dtype=E4M3) != Partial()
