"""The quantized ops where only a GPU can go wrong: accumulation, bits and memory."""

from functools import partial

import pytest
import torch
from torch.autograd import DeviceType

from bench.cases import refusal_of
from tests.support.capabilities import needs_kernel
from tests.support.cases import normal, wide
from tests.support.quantized_cases import E4M3, Scaled, scale_shape, small
from torch_cutlass import explain, mixed_gemm, options, pack_weight, scaled_gemm

INT8 = (torch.int8, torch.int8)
RECIPES = [("tensor", "tensor"), ("row", "row"), ("block", "block")]


def random_tensors(case):
    """Block scales are column-major, as `torch._scaled_mm` wants them."""
    size = 30 if case.dtypes == INT8 else 1
    a, weight = (
        normal(rows, case.k, dtype=torch.float32, device="cuda", scale=size).clamp(-127, 127).to(x)
        for rows, x in zip((case.m, case.n), case.dtypes, strict=True)
    )
    scales = [
        torch.rand(scale_shape(x.shape, block), device="cuda") + 0.5
        for x, block in zip((a, weight.T), case.blocks, strict=True)
    ]
    return a, weight.T, *(x.T.contiguous().T for x in scales)


def random_weight(k, n, dtype=torch.uint8):
    q = small(n, k, dtype=dtype, device="cuda", low=0, high=15).T
    scales = normal(k // 128, n, device="cuda", scale=0.01)
    return pack_weight(q, scales, small(*scales.shape, dtype=torch.int8, device="cuda") + 8)


def kernels_of(function):
    with torch.profiler.profile() as profile:
        function()
        torch.cuda.synchronize()
    return {event.name for event in profile.events() if event.device_type == DeviceType.CUDA}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("recipes", RECIPES, ids="-".join)
@pytest.mark.parametrize("m", [16, 512])
def test_the_error_of_a_long_sum_is_at_most_twice_pytorchs(m, recipes, dtype, has_run):
    case = Scaled(m, 512, 16384, recipes)
    tensors = random_tensors(case)
    theirs = partial(torch._scaled_mm, out_dtype=dtype)
    if not has_run and (refusal := refusal_of("PyTorch", theirs, *tensors)):
        pytest.skip(refusal)
    exact = case.product(*tensors)
    error = (wide(scaled_gemm(*tensors, out_dtype=dtype)) - exact).norm()
    assert error <= 2 * (wide(theirs(*tensors)) - exact).norm()


def test_one_shape_follows_each_change_of_fast_accum():
    needs_kernel("a kernel that sums FP8 in a second way", fast_accum=True)
    tensors = random_tensors(Scaled(2048, 2048, 4096))
    results, kernels = [], []
    for fast_accum in (False, True, False):
        keywords = {"out_dtype": torch.float32, "fast_accum": fast_accum}
        run = partial(scaled_gemm, *tensors, **keywords)
        kernels.append(explain("scaled_gemm", *tensors, **keywords).kernel)
        assert any(kernels[-1] in name for name in kernels_of(run))
        results.append(run())
    assert kernels[0] != kernels[1]
    assert torch.equal(results[0], results[2])
    assert not torch.equal(results[0], results[1])


def layers(m, n, k):
    """Each op on random data, as a function of a range of rows."""

    def scaled(a, b, scale_a, scale_b, rows, **keywords):
        scales = scale_a if scale_a.numel() == 1 else scale_a[rows]
        return scaled_gemm(a[rows], b, scales, scale_b, bias, **keywords)

    x, bias = normal(m, k, device="cuda"), normal(n, device="cuda")
    for case in (*(Scaled(m, n, k, x) for x in RECIPES), Scaled(m, n, k, dtypes=INT8)):
        yield str(case), partial(scaled, *random_tensors(case), out_dtype=torch.float32)
    fused = {"fast_accum": True, "activation": "gelu"}
    yield "fused", partial(scaled, *random_tensors(Scaled(m, n, k)), **fused)
    for dtype in (torch.uint8, E4M3):
        packed = random_weight(k, n, dtype)
        yield str(dtype), lambda rows, packed=packed: mixed_gemm(x[rows], *packed, bias)


@pytest.mark.parametrize(("n", "k"), [(1024, 6144), (203, 1152)], ids=["split", "ragged"])
def test_a_row_depends_on_neither_m_nor_its_position(n, k):
    with options(batch_invariant=True):
        for name, layer in layers(2048, n, k):
            whole = layer(slice(None))
            for m in (1, 8, 17, 65, 129, 257, 1000):
                for start in (0, 2048 - m):
                    rows = slice(start, start + m)
                    assert torch.equal(layer(rows), whole[rows]), (name, m, start)


def peak_bytes(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = function()
    return result, torch.cuda.max_memory_allocated() - before


def test_few_rows_never_expand_the_whole_weight():
    needs_kernel("a kernel that reads packed weights", op="mixed_gemm")
    k, n = 8192, 14336
    packed, expanded_bytes = random_weight(k, n), 2 * k * n
    for m in (1, 64, 256):
        x = normal(m, k, device="cuda").requires_grad_()
        out, forward = peak_bytes(partial(mixed_gemm, x, *packed))
        _, backward = peak_bytes(partial(torch.autograd.grad, out, x, out.detach()))
        assert forward < expanded_bytes / 8
        assert backward < expanded_bytes / 2


def test_packing_needs_little_more_than_its_result():
    q = small(8192, 14336, dtype=torch.uint8, device="cuda", low=0, high=15)
    (weight, _, _), peak = peak_bytes(lambda: pack_weight(q, torch.ones(1, 14336, device="cuda")))
    assert peak < weight.nbytes + (48 << 20)
