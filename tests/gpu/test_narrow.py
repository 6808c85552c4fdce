"""The quantized ops where only a GPU can go wrong: accumulation, ordering, memory and size."""

import re
from functools import partial

import pytest
import torch
from capabilities import OURS, needs_kernel
from cases import assert_exact, integers, normal, wide
from narrow_cases import E4M3, Scaled, Weight, powers_of_two, scale_shape, small, times_scale
from torch.autograd import DeviceType

from bench.cases import refusal_of
from torch_cutlass import explain, gemm_, mixed_gemm, options, pack_weight, scaled_gemm

INT8 = (torch.int8, torch.int8)
RECIPES = [("tensor", "tensor"), ("row", "row"), ("block", "block")]
# M, N and K of a decode step, of a few tiles with a long K, and of a problem that needs copies.
SIZES = [(8, 512, 1024), (264, 256, 4096), (131, 93, 67)]
PAST_32_BITS = (1 << 21) + 72  # Times 1,024.


def stall():
    """Keeps the stream busy for tens of milliseconds, so that launches queue up behind it."""
    torch.cuda._sleep(50_000_000)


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


class EveryOp:
    """Exact calls of each op, whose scales can be changed in place."""

    def __init__(self, m, n, k):
        self.cases = [Scaled(m, n, k, x) for x in RECIPES] + [Scaled(m, n, k, dtypes=INT8)]
        self.tensors = [case.tensors("cuda") for case in self.cases]
        self.packed, self.dense = Weight(k, n, None if k % 128 else 128).make("cuda")
        self.x, self.grad = integers(m, k, device="cuda"), integers(m, n, device="cuda")

    def run(self):
        return [
            *(scaled_gemm(*tensors) for tensors in self.tensors),
            mixed_gemm(self.x, *self.packed),
            torch.ops.cutlass._mixed_grad(self.grad, *self.packed, len(self.dense)),
        ]

    def change_scales(self):
        for _, _, scale_a, scale_b in self.tensors:
            scale_a.mul_(-1)
            scale_b.mul_(2)
        self.packed[1].mul_(-2)
        self.dense *= -2

    def assert_right(self, results):
        expected = [case.product(*xs) for case, xs in zip(self.cases, self.tensors, strict=True)]
        expected += [wide(self.x.double() @ self.dense), wide(self.grad.double() @ self.dense.T)]
        for pair in zip(results, expected, strict=True):
            assert_exact(*pair)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_ops_wait_their_turn_on_a_side_stream(sizes):
    ops = EveryOp(*sizes)
    ops.change_scales()
    ops.run()  # Planning and loading would outlast the stall.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        ops.change_scales()
        ops.assert_right(ops.run())


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_a_replayed_graph_reads_new_scales_and_harms_nothing(sizes):
    # Other sizes than any other test's, so that the capture plans them.
    ops, graph = EveryOp(sizes[0] + 1, *sizes[1:]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = ops.run()
    larger = EveryOp(*(2 * size for size in sizes))
    larger_results = larger.run()
    for _ in range(2):
        ops.change_scales()
        graph.replay()
        ops.assert_right(results)
    larger.assert_right(larger_results)


def test_only_our_gemms_run():
    problems = [EveryOp(*sizes) for sizes in SIZES]
    names = kernels_of(lambda: [ops.run() for ops in problems])
    gemms = [x for x in names if re.search("gemm|gemv|cublas|nvjet|xmma|splitk", x, re.IGNORECASE)]
    assert gemms
    assert [name for name in gemms if not OURS.search(name)] == []


@pytest.mark.parametrize("m", [8, 264])
def test_a_launch_sees_the_scales_that_the_one_before_wrote(m):
    block, row = (
        random_tensors(Scaled(m, 1024, 1024, x)) for x in (("block", "group"), RECIPES[1])
    )
    x, packed = normal(m, 1024, device="cuda"), random_weight(1024, 1024)
    calls = [
        *((partial(scaled_gemm, *xs), scale) for xs in (block, row) for scale in xs[2:]),
        *((partial(mixed_gemm, x, *packed), scale) for scale in packed[1:]),
    ]
    factors = normal(5, 1024, 64, device="cuda", scale=0.3)

    def chain(after_each_call):
        results = []
        for step in range(204):
            run, scale = calls[step // 34]
            rows, columns = scale.shape
            gemm_(scale, factors[step % 4, :rows], factors[4, :columns].T, beta=0)
            after_each_call()
            results.append(run())
            after_each_call()
        return torch.stack(results)

    originals = [scale.clone() for _, scale in calls]
    expected = chain(torch.cuda.synchronize)
    for (_, scale), original in zip(calls, originals, strict=True):
        scale.copy_(original)
    stall()
    assert torch.equal(chain(lambda: None), expected)
    assert not torch.equal(expected[0], expected[1])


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


@pytest.mark.parametrize("sizes", [(96, 1024, 8192), (1, 512, 8192), (2176, 2048, 4096)], ids=str)
def test_a_hundred_runs_agree(sizes):
    for name, layer in layers(*sizes):
        first = layer(slice(None))
        assert all(torch.equal(layer(slice(None)), first) for _ in range(100)), name


@pytest.mark.parametrize(("n", "k"), [(1024, 4096), (203, 1152)], ids=["aligned", "ragged"])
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


def ends(x, axis=0):
    """The first and last 128 along this axis, in FP64."""
    return torch.cat([x.narrow(axis, start, 128).double() for start in (0, -128)], axis)


@pytest.mark.exclusive
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(PAST_32_BITS, 136, 1024), (136, PAST_32_BITS, 1024), (PAST_32_BITS, 1024, 16)],
    ids=["a", "b", "out"],
)
def test_a_tensor_past_32_bits(m, n, k):
    def assert_corners_are(out, left, right):
        assert_exact(ends(ends(out), 1).to(out.dtype), wide(left @ right))

    a, weight = (small(rows, k, dtype=torch.int8, device="cuda") for rows in (m, n))
    blocks = -(-k // 128)
    scale_a, scale_b = (
        powers_of_two(*shape, device="cuda") for shape in ((m, blocks), (blocks, n))
    )
    left = times_scale(ends(a), ends(scale_a), (1, 128))
    right = times_scale(ends(weight).T, ends(scale_b, 1), (128, 1))
    assert_corners_are(scaled_gemm(a.to(E4M3), weight.to(E4M3).T, scale_a, scale_b), left, right)
    packed, x = pack_weight(weight.T, scale_b.bfloat16()), a.bfloat16()
    assert_corners_are(mixed_gemm(x, *packed), ends(a), right)
