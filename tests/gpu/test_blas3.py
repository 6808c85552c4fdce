"""BLAS 3 at sizes where its own kernels run. test_ops_blas3.py has the small and odd calls."""

import pytest
import torch

import torch_cutlass
from tests.support.blas3_cases import DTYPES, HALVES, Case, by_definition, integers, variants
from tests.support.capabilities import built_kernels
from torch_cutlass.catalog.manifest import PACKS
from torch_cutlass.ops import blas3


@pytest.fixture(autouse=True)
def _pack():
    if not any(spec.op in PACKS["blas3"] for spec in built_kernels()):
        pytest.skip("needs the blas3 pack, which is not built")


def triangles(dtype="bf16"):
    specs = [s for s in built_kernels() if (s.op, s.dtype_a) == ("triangular_gemm", dtype)]
    return specs or pytest.skip("needs our triangular kernel, which only Hopper has")


def check(case, dtype, strides="rows"):
    """The sums are integers that FP32 holds, so PyTorch's own product on the GPU is exact."""
    tensors = case.tensors(dtype, strides, "cuda")
    wide = {name: x.float() if x.itemsize == 2 else x for name, x in tensors.items()}
    expected = by_definition(case.op, **wide, **case.keywords).to(dtype)
    assert torch.equal(getattr(blas3, case.op)(**tensors, **case.keywords), expected), case


@pytest.mark.parametrize("strides", ["rows", "columns", "window"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_large_ragged_calls_are_exact(dtype, strides):
    for case in variants(2312, 2056):
        check(case, dtype, strides)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_count_of_tiles_along_the_side(dtype):
    for spec in triangles("bf16" if dtype == torch.bfloat16 else "f16"):
        side = spec.tile[0] * spec.cluster[0]
        with torch_cutlass.options(kernel=spec.name):
            for n in (1, 8, *(tiles * side - 8 for tiles in range(1, 19))):
                case = Case("syrk", {"a": (2, n, 136)})
                check(case, dtype, "rows" if spec.layout == "rc" else "columns")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_more_batches_than_a_grid_holds(dtype):
    for case in variants(8, 8, ((70000,), (70000,)))[::5]:
        check(case, dtype)


def test_a_result_of_more_than_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free memory")
    for n in (46400, 46401):
        a = integers((n, 16), torch.bfloat16, "cuda")
        out, wide = blas3.syrk(a), a.float()
        assert torch.equal(out[-3:].float(), wide[-3:] @ wide.T)
        assert torch.equal(out[:, -3:].float(), wide @ wide[-3:].T)


@pytest.mark.parametrize("shape", [(4096, 4096), (264, 8192), (1001, 520)])
def test_random_data_gives_the_same_bits_in_both_halves_and_in_a_graph(shape):
    a = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    for spec in triangles():
        graph = torch.cuda.CUDAGraph()
        with torch_cutlass.options(kernel=spec.name):
            with torch.cuda.graph(graph):
                captured = blas3.syrk(a)
            a.normal_()
            graph.replay()
            assert torch.equal(captured, blas3.syrk(a)), spec.name
        assert torch.equal(captured, captured.T), spec.name
        exact = a.double() @ a.double().T
        assert (captured - exact).norm() <= 2 * (a @ a.T - exact).norm(), spec.name
