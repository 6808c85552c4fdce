"""Views and modes that GEMM libraries have got wrong. tests/gpu has those that only CUDA has."""

from functools import partial
from itertools import product

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from tests.support.capabilities import this_gpu
from tests.support.cases import HALF_DTYPES, LAYOUTS, assert_exact, guarded, integers, wide
from tests.support.op_fixtures import each_op, op_fixture  # noqa: F401
from tests.support.op_table import GRAD
from tests.support.quantized_cases import BF16, laid_out
from torch_cutlass import gemm, gemm_
from torch_cutlass.runtime.options import current_options
from torch_cutlass.testing.cases import Size

MATRIX = (200, 200)
SMALL = Size(24, 48, 32)
everywhere = partial(each_op, devices=("cpu", "cuda"))


def views_of(name, x):
    """`gemm_` refuses an `out` whose elements overlap."""
    yield from (laid_out(x, each) for each in LAYOUTS if (name, each) != ("out", "expanded"))
    if x.is_complex():
        yield x.conj()
    if x.is_complex() or (x.is_floating_point() and x.itemsize > 1):
        yield torch._neg_view(x)


@everywhere()
def test_one_shape_with_each_tensor_in_each_view(op):
    """The shapes stay the same, so a cached plan that missed a difference would be reused."""
    tensors = op.tensors(Size(200, 208, 256) if op.device == "cuda" else SMALL)
    for name, x in tensors.items():
        for view in views_of(name, x):
            op.check(tensors | {name: view})


@everywhere(lambda op: op.trained)
def test_the_gradient_of_a_sum_is_expanded(op):
    tensors = op.tensors(SMALL)
    grad = tensors[GRAD]
    op.check(tensors | {GRAD: grad.new_ones(()).expand_as(grad)})


@everywhere()
def test_an_axis_of_one_with_an_odd_stride(op):
    def oddly(x):
        strides = [7 if size == 1 else x.stride(axis) for axis, size in enumerate(x.shape)]
        return x.as_strided(x.shape, strides)

    for sizes in [
        *(SMALL._replace(**{axis: 1}) for axis in "mnk"),
        *[SMALL._replace(batch=(1,))] * op.has_batches,
    ]:
        op.check({name: oddly(x) for name, x in op.tensors(sizes).items()})


@everywhere()
def test_an_empty_axis(op):
    for sizes in [
        *(SMALL._replace(**{axis: 0}) for axis in op.may_be_empty),
        *[SMALL._replace(batch=(0,))] * op.has_batches,
    ]:
        op.check(op.tensors(sizes))


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@everywhere(lambda op: op.trained and op.dtype == BF16 and op.follows_autocast)
def test_autocast_picks_the_dtype(op, dtype):
    tensors, first = op.tensors(SMALL), op.trained.split()[0]
    tensors[first] = tensors[first].float()
    is_cutlass_grouped = "grouped" in op.name and current_options().family == "cutlass"
    with torch.autocast(op.device, dtype):
        if is_cutlass_grouped and dtype == torch.float16 and this_gpu().arch == 90:
            # On Hopper that family has groups in bf16 only.
            with pytest.raises(RuntimeError, match="leave the family option unset"):
                op.run(tensors)
            return
        out, gradient, *others = op.run(tensors)
    assert (out.dtype, gradient.dtype) == (dtype, torch.float32)
    op.assert_right([out, gradient.to(dtype), *others], tensors)


@everywhere(lambda op: op.dtype == torch.float64)
def test_autocast_leaves_fp64_alone(op):
    tensors = op.operands(SMALL)
    with torch.autocast(op.device, BF16):
        results = op.run(tensors)
    assert results[0].dtype == torch.float64
    op.assert_right(results, tensors)


@everywhere()
def test_one_graph_serves_every_m(op):
    problems = [op.operands(SMALL._replace(m=m)) for m in (8, 17, 512)]
    for name, x in problems[0].items():
        for axis in (i for i, size in enumerate(problems[-1][name].shape) if size != x.shape[i]):
            torch._dynamo.mark_dynamic(x, axis)
    torch.compiler.reset()
    counter = CompileCounter()
    compiled = torch.compile(op.run, backend=counter, fullgraph=True)
    for tensors in problems:
        op.assert_right(compiled(tensors), tensors)
    assert counter.frame_count == 1


@pytest.mark.parametrize("layout", ["window", "unaligned", "strided"])
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_gemm_in_place_writes_nothing_but_its_view(layout, out_dtype, family_device):
    for (m, n), beta, is_transposed in product([MATRIX, (3, 77)], [0, 1], [False, True]):
        a, b = integers(m, 72, device=family_device), integers(72, n, device=family_device)
        start = integers(m, n, dtype=out_dtype, device=family_device)
        with guarded(start.T if is_transposed else start, layout) as window:
            out = gemm_(window.T if is_transposed else window, a, b, beta=beta)
            assert_exact(out, wide(a) @ wide(b) + beta * wide(start))


def test_nothing_is_read_when_beta_is_zero(family_device):
    a, b = integers(72, 40, device=family_device), integers(40, 56, device=family_device)
    nans = a.new_full((72, 56), torch.nan)
    assert gemm(a, b, c=nans).isnan().all()
    assert_exact(gemm(a, b, c=nans, beta=0), wide(a) @ wide(b))
    assert_exact(gemm_(nans, a, b, beta=0), wide(a) @ wide(b))


def test_scalars_are_read_at_each_call(family_device):
    a, b, c = (integers(40, 40, device=family_device) for _ in range(3))
    for alpha, beta in [(2, 3), (3, 2), (0.5, 0.25), (0.25, 0.5), (0, 1), (1, 0)]:
        expected = alpha * (wide(a) @ wide(b)) + beta * wide(c)
        assert_exact(gemm(a, b, c=c, alpha=alpha, beta=beta), expected)


@pytest.mark.parametrize("negated", range(3))
def test_gemm_in_place_takes_negated_views(negated, device):
    tensors = [integers(24, 24, dtype=torch.float32, device=device) for _ in range(3)]
    tensors[negated] = torch._neg_view(tensors[negated])
    out, a, b = map(wide, tensors)
    assert_exact(gemm_(*tensors, alpha=2, beta=3), 2 * (a @ b) + 3 * out)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_output_must_not_overlap(mode, device):
    with mode():
        buffer, w = integers(24, 48, device=device), integers(24, 24, device=device)
        left, middle, right = buffer[:, :24], buffer[:, 8:32], buffer[:, 24:]
        expected = wide(left) + wide(right) @ wide(w)
        assert_exact(gemm_(left, right, w), expected)
        for out, a, b in [(left, left, w), (left, w, middle), (w[:1].expand(24, 24), left, right)]:
            with pytest.raises((RuntimeError, ValueError), match=r"gemm_: .*overlap"):
                gemm_(out, a, b)


def test_autograd_sees_a_write_in_place(device):
    x, a = (integers(24, 24, device=device) for _ in range(2))
    weight = integers(24, 24, device=device).requires_grad_()
    loss = (x * weight).sum()
    gemm_(x, a, a)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autocast_leaves_an_fp32_accumulator_wide(device):
    a, b = (integers(24, 24, dtype=torch.float32, device=device) for _ in range(2))
    c = torch.full_like(a, 4097)
    expected = wide(a) @ wide(b) + 4097
    with torch.autocast(device, torch.bfloat16):
        assert_exact(gemm(a, b, c=c, out_dtype=torch.float32), expected)
        assert_exact(gemm_(c, a, b.bfloat16()), expected)
