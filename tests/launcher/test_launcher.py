"""The compiled launcher, from the dispatcher's stack down to the kernels' arguments."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest
import torch
import torch.nn.functional as F

from tests.support.emulator.launcher import launcher_fixture  # noqa: F401
from tests.support.heap import heap_bytes
from torch_cutlass import compress_2to4, options
from torch_cutlass.planner.launcher.realignment import Realignment
from torch_cutlass.runtime import launcher as launcher_module
from torch_cutlass.runtime.dispatch import install, record_plans
from torch_cutlass.runtime.operators import Operator
from torch_cutlass.runtime.settings import forget_plans

# An exception in an emulated kernel cannot pass through C.
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


def integers(*shape, dtype=torch.bfloat16):
    return torch.randint(-2, 3, shape).to(dtype)


def assert_product(out, a, b):
    assert torch.equal(out.double(), a.double() @ b.double())


@pytest.fixture
def gemm(launcher):
    return launcher.twin("gemm")


@pytest.fixture
def gemm_(launcher):
    return launcher.twin("gemm_")


@pytest.fixture
def planned():
    with record_plans() as calls:
        yield calls


def test_passes_every_kind_of_argument(gemm):
    a, b, bias, c = integers(2, 9, 13), integers(13, 7), integers(7), integers(9, 1)
    out = gemm(a, b, bias, c, alpha=0.5, beta=-2, activation="relu", out_dtype=torch.float32)
    assert out.dtype == torch.float32
    assert out.is_contiguous()
    assert torch.equal(out.double(), F.relu(0.5 * a.double() @ b.double() + bias - 2 * c))


def test_returns_several_results(launcher):
    a, gate, up = integers(24, 16), integers(16, 8), integers(16, 8)
    out, *saved = launcher.twin("_gated_gemm_saving")(a, gate, up, activation="relu")
    assert_product(saved[0], a, gate)
    assert_product(saved[1], a, up)
    assert torch.equal(out, saved[0].relu() * saved[1])


def test_returns_strided_results(launcher):
    x = integers(5, 13)
    out = launcher.twin("_realign")(x)
    assert out.stride() == (16, 1)
    assert torch.equal(out, x)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty_axes(gemm, m, n, k):
    a, b = integers(m, k), integers(k, n)
    assert_product(gemm(a, b), a, b)


def test_a_repeat_reads_new_addresses_and_scalars(gemm, planned):
    for alpha, beta in ((0.5, 2), (-1.5, 3), (0.25, -4)):
        a, b, c = integers(8, 16), integers(16, 8), integers(8, 8)
        out = gemm(a, b, c=c, alpha=alpha, beta=beta)
        assert torch.equal(out.double(), alpha * a.double() @ b.double() + beta * c.double())
    assert [call.op for call in planned] == ["gemm"]


def test_each_layout_has_its_own_plan(gemm, planned):
    b = integers(16, 16)
    operands = [
        integers(16, 16),
        integers(16, 16).T,
        integers(16, 24)[:, :16],
        integers(257)[1:].view(16, 16),
        integers(1, 16, 16),
        integers(8, 16),
        integers(16, 16, dtype=torch.float16),
    ]
    for a in operands * 2:
        assert_product(gemm(a, b.to(a.dtype)), a, b)
    assert len(planned) == len(operands)


def test_each_kind_of_argument_is_in_the_key(gemm, planned):
    a, b, addend = integers(8, 8), integers(8, 8), integers(8)
    variants = [
        {},
        {"bias": addend},
        {"c": addend},
        *({"c": addend, "beta": beta} for beta in (0, 2, 0.5)),
        *({"activation": name} for name in ("relu", "gelu", "gelu_tanh")),
        *({"out_dtype": dtype} for dtype in (torch.bfloat16, torch.float32)),
    ]
    for keywords in variants * 2:
        torch.testing.assert_close(gemm(a, b, **keywords), torch.ops.cutlass.gemm(a, b, **keywords))
    assert len(planned) == len(variants)


def test_c_is_not_read_once_beta_is_zero(gemm):
    a, b, c = integers(8, 8), integers(8, 8), torch.full((8, 8), torch.nan).bfloat16()
    assert gemm(a, b, c=c, beta=2).isnan().all()
    assert_product(gemm(a, b, c=c, beta=0), a, b)


@pytest.mark.parametrize("alpha", [0.5, 2.0**31, float("nan")])
def test_a_cached_plan_does_not_hide_a_bad_scalar(gemm, alpha):
    a = integers(16, 16, dtype=torch.int8)
    assert_product(gemm(a, a, alpha=2), 2 * a, a)
    with pytest.raises(RuntimeError, match=f"alpha is {alpha}"):
        gemm(a, a, alpha=alpha)


def test_options_are_in_the_key(launcher, gemm, planned):
    a = integers(16, 16)
    for family in ("dsl", "cutlass") * 2:
        with options(family=family):
            assert_product(gemm(a, a), a, a)
        assert launcher.launched[-1].startswith(family)
    assert len(planned) == 2


def test_the_tf32_switch_counts_beside_tensors_of_other_types(launcher):
    """No FP32 sparse kernel ships. Without the switch, the error would ask for it."""
    values, meta = compress_2to4(torch.zeros(8, 32))
    torch.set_float32_matmul_precision("high")
    try:
        with pytest.raises(RuntimeError, match="torch-cutlass build"):
            launcher.twin("sparse_gemm")(values, meta, torch.zeros(32, 8))
    finally:
        torch.set_float32_matmul_precision("highest")


def test_every_tf32_switch_is_in_the_key(launcher, gemm):
    a, matmul = integers(256, 256, dtype=torch.float32), torch.backends.cuda.matmul

    def uses_tf32():
        launcher.reset()
        assert_product(gemm(a, a.T), a, a.T)
        return any("tf32" in name for name in launcher.launched)

    try:
        assert not uses_tf32()
        matmul.allow_tf32 = True
        assert uses_tf32()
        matmul.fp32_precision = "ieee"
        assert not uses_tf32()
        torch.set_float32_matmul_precision("high")
        assert uses_tf32()
        torch.set_float32_matmul_precision("highest")
        assert not uses_tf32()
        matmul.fp32_precision = "tf32"
        assert uses_tf32()
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_least_recently_used_plan_is_dropped(launcher, planned, monkeypatch):
    monkeypatch.setattr(launcher_module, "CACHED_PLANS", 3)
    realign = launcher.twin("_realign")
    for rows in (1, 2, 3, 1, 4, 1, 3, 2):
        realign(integers(rows, 5))
    assert [call.problem.source.shape[0] for call in planned] == [1, 2, 3, 4, 2]


def test_threads_share_a_cache_that_keeps_turning_over(launcher, monkeypatch):
    monkeypatch.setattr(launcher_module, "CACHED_PLANS", 2)
    realign = launcher.twin("_realign")

    def is_right(index):
        if index % 50 == 0:
            forget_plans()
        x = integers(1 + index % 3, 5)
        return torch.equal(realign(x), x)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_right, range(600)))


def test_tensors_of_high_rank_outgrow_the_stack(gemm):
    a, b = integers(*[1] * 60, 8, 8), integers(*[1] * 60, 8, 8)
    assert_product(gemm(a, b, c=torch.zeros_like(a)), a, b)


def test_bad_input_is_refused_each_time_before_any_launch(launcher, gemm):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"gemm: a has shape \(3, 5\) and b has shape"):
            gemm(integers(3, 5), integers(4, 2))
    with pytest.raises(RuntimeError, match=r"a is torch\.int16"):
        gemm(*[integers(2, 2, dtype=torch.int16)] * 2)
    with pytest.raises(RuntimeError, match="activation is 'ré'"):
        gemm(integers(2, 2), integers(2, 2), activation="ré")
    with options(kernel="absent"), pytest.raises(RuntimeError, match="no kernel named 'absent'"):
        gemm(integers(2, 2), integers(2, 2))
    assert launcher.launched == []


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (-1, "another release.*torch-cutlass build"),
        (-2, "refused its arguments"),
        (1, "cudaErrorInvalidValue"),
        (209, "cudaErrorNoKernelImageForDevice.*torch-cutlass build"),
    ],
)
def test_a_failed_entry_is_named(launcher, gemm, status, cause):
    launcher.status = status
    with pytest.raises(RuntimeError, match=rf"gemm: kernel \w+_sm90_gemm_\w+ failed: .*{cause}"):
        gemm(integers(16, 16), integers(16, 16))
    assert len(launcher.launched) == 1


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("large", ["result", "workspace"])
def test_a_failed_allocation_raises_what_pytorchs_own_does(launcher, gemm, large, mode):
    """The workspace is a copy of `a`, which has no unit stride."""
    side = 1 << 24
    n, k = (side, 8) if large == "result" else (8, side)
    with pytest.raises(RuntimeError) as pytorchs:
        torch.empty(side, side, dtype=torch.bfloat16)
    with mode(), pytest.raises(RuntimeError) as ours:
        gemm(integers(1, 1).expand(side, k), integers(1, 1).expand(k, n))
    assert ours.type is pytorchs.type
    assert str(ours.value).splitlines()[0] == str(pytorchs.value).splitlines()[0]
    assert launcher.launched == []
    a = integers(8, 8)
    assert_product(gemm(a, a), a, a)


@pytest.mark.parametrize("status", [None, 1])
def test_keeps_no_tensor_alive(launcher, gemm, status):
    tensors = [integers(8, 8), integers(8, 8), integers(8), integers(8, 8)]
    launcher.status = status
    if status:
        with pytest.raises(RuntimeError, match="failed"):
            gemm(*tensors)
    else:
        tensors.append(gemm(*tensors))
    storages = [weakref.ref(x.untyped_storage()) for x in tensors]
    del tensors
    gc.collect()
    assert [storage() for storage in storages] == [None] * len(storages)


def test_repeats_leave_the_heap_as_it_was(launcher, gemm):
    a, b, bias = integers(9, 13), integers(13, 7), integers(7)
    launcher.status = 0

    def bytes_after(calls):
        for _ in range(calls):
            gemm(a, b, bias, bias, activation="gelu_tanh", out_dtype=torch.float32)
            launcher.launched.clear()
        return heap_bytes()

    # The smallest block that could leak takes 32 bytes.
    calls, before = 5000, bytes_after(100)
    assert bytes_after(calls) - before < 8 * calls


def test_writes_in_place(gemm_):
    out, a, b = integers(8, 24, dtype=torch.float32), integers(8, 16), integers(16, 24)
    expected = 2 * a.double() @ b.double() - out
    assert gemm_(out, a, b, alpha=2, beta=-1) is None
    assert torch.equal(out.double(), expected)


def test_windows_of_one_buffer_may_interleave_but_not_overlap(launcher, gemm_):
    buffer, b = integers(16, 64), integers(16, 16)
    out = buffer[:, 16:32]
    for start in (0, 32, 40):
        a = buffer[:, start : start + 16]
        gemm_(out, a, b, beta=0)
        assert_product(out, a, b)
    launcher.reset()
    # These have the shape, strides and alignment of the calls above.
    for start in (8, 16, 24):
        with pytest.raises(RuntimeError, match="gemm_: out overlaps a in memory"):
            gemm_(out, buffer[:, start : start + 16], b, beta=0)
    with pytest.raises(RuntimeError, match="out overlaps b"):
        gemm_(b, out, b.T)
    assert launcher.launched == []


def test_an_output_may_not_overlap_itself(gemm_):
    with pytest.raises(RuntimeError, match="elements of out overlap"):
        gemm_(integers(64).as_strided((8, 8), (4, 1)), integers(8, 8), integers(8, 8))


def test_negated_operands_arrive_resolved(gemm):
    a, b = integers(8, 8), integers(8, 8)
    assert_product(gemm(a._neg_view(), b), -a, b)


def test_dynamo_leaves_the_planner_alone(launcher, planned):
    realign, graphs = launcher.twin("_realign"), []
    launcher.status = 0

    @torch.compiler.disable(recursive=False)
    def eagerly(x):
        return realign(x)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compile(lambda x: eagerly(x + 1), backend=backend)(torch.ones(3, 5))
    assert (len(graphs), len(planned)) == (1, 1)


def test_ints_and_bools_reach_the_planner_and_the_key(launcher):
    library, seen = torch.library.Library("whole_numbers", "DEF"), []
    library.define("f(Tensor x, int count, bool flag, int? extra=None) -> Tensor")
    op = torch.ops.whole_numbers.f.default

    def problem(x, **others):
        seen.append(tuple(others.values()))
        return Realignment(x)

    install(Operator(op._schema, lambda **arguments: None, problem), launcher, "CPU")
    calls = [(-1, True, None), (-1, False, None), (1 << 40, False, None), (-1, True, 0)]
    for arguments in calls * 2:
        op(torch.ones(2, 3), *arguments)
    assert repr([call for call, _ in groupby(seen)]) == repr(calls)
