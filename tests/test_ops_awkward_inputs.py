"""Views and modes that GEMM libraries have got wrong. tests/gpu has those that only CUDA has."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from cases import (
    HALF_DTYPES,
    LAYOUTS,
    assert_exact,
    assert_exact_with_gradients,
    guarded,
    integers,
    wide,
)

from torch_cutlass import gated_gemm, gemm, gemm_, linear

MATRIX = (200, 200)
# Each op, its reference, and the shapes of its tensors.
OPS = {
    "gemm": (gemm, lambda a, b, bias, c: a @ b + bias + c, [MATRIX, MATRIX, (200,), MATRIX]),
    "linear": (linear, F.linear, [MATRIX, MATRIX, (200,)]),
    "gated_gemm": (
        lambda *operands: gated_gemm(*operands, activation="relu"),
        lambda a, b_gate, b_up: F.relu(a @ b_gate) * (a @ b_up),
        [MATRIX] * 3,
    ),
}
VIEWS = {**LAYOUTS, "negated": torch._neg_view}


@pytest.mark.parametrize("op", OPS)
def test_one_shape_with_each_tensor_in_each_view(op, family_device):
    """The shapes stay the same, so a cached plan that missed a difference would be reused."""
    ours, reference, shapes = OPS[op]
    for view, index in product(VIEWS.values(), range(len(shapes))):
        inputs = [integers(*shape, device=family_device) for shape in shapes]
        inputs[index] = view(inputs[index])
        assert_exact(ours(*inputs), reference(*map(wide, inputs)))


@pytest.mark.parametrize("layout", ["window", "unaligned", "strided"])
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_gemm_in_place_writes_nothing_but_its_view(layout, out_dtype, family_device):
    for (m, n), beta, is_transposed in product([MATRIX, (3, 77)], [0, 1], [False, True]):
        a, b = integers(m, 72, device=family_device), integers(72, n, device=family_device)
        start = integers(m, n, dtype=out_dtype, device=family_device)
        with guarded(start.T if is_transposed else start, layout) as window:
            out = gemm_(window.T if is_transposed else window, a, b, beta=beta)
            assert_exact(out, wide(a) @ wide(b) + beta * wide(start))


@pytest.mark.parametrize("axis", "bmnk")
def test_the_stride_of_an_axis_of_one_means_nothing(axis, family_device):
    sizes = {"b": 3, "m": 24, "n": 40, "k": 16, axis: 1}

    def operand(axes):
        x = integers(*(sizes[name] for name in axes), device=family_device)
        strides = [7 if name == axis else x.stride(i) for i, name in enumerate(axes)]
        return x.as_strided(x.shape, strides)

    assert_exact_with_gradients(gemm, torch.matmul, [operand("bmk"), operand("bkn")])


@pytest.mark.parametrize("op", OPS)
def test_the_gradient_of_a_sum_is_expanded(op, family_device):
    ours, reference, shapes = OPS[op]
    inputs = [
        integers(*(24 for _ in shape), dtype=torch.float16, device=family_device).requires_grad_()
        for shape in shapes
    ]
    exact = [wide(x).requires_grad_() for x in inputs]
    ours(*inputs).sum().backward()
    reference(*exact).sum().backward()
    for x, expected in zip(inputs, exact, strict=True):
        assert_exact(x.grad, expected.grad)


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


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("op", OPS)
def test_autocast_picks_the_dtype(op, dtype, device):
    ours, reference, (x_shape, *shapes) = OPS[op]
    x = integers(*x_shape, dtype=torch.float32, device=device).requires_grad_()
    others = [integers(*shape, device=device) for shape in shapes]
    with torch.autocast(device, dtype):
        out = ours(x, *others)
        assert ours(*(t.double() for t in (x, *others))).dtype == torch.float64
    assert out.dtype == dtype
    assert_exact(out, reference(wide(x), *map(wide, others)))
    assert torch.autograd.grad(out.sum(), x)[0].dtype == torch.float32


def test_autocast_leaves_an_fp32_accumulator_wide(device):
    a, b = (integers(24, 24, dtype=torch.float32, device=device) for _ in range(2))
    c = torch.full_like(a, 4097)
    expected = wide(a) @ wide(b) + 4097
    with torch.autocast(device, torch.bfloat16):
        assert_exact(gemm(a, b, c=c, out_dtype=torch.float32), expected)
        assert_exact(gemm_(c, a, b.bfloat16()), expected)
