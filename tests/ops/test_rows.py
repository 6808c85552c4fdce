"""The ops that move rows by index, beside products with one-hot matrices in FP64."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import gradcheck, gradgradcheck

import torch_cutlass
from tests.support.row_kernels import indices, small_integers

OPS = torch.ops.cutlass


def one_hot(index, rows):
    return (index[..., None] == torch.arange(rows, device=index.device)).double()


def every_result(x, grad, index, positions, weights):
    flat = weights.flatten()
    return [
        OPS._take_rows(grad, index),
        OPS._take_rows(grad, index, flat),
        OPS._sum_rows(x, index, grad.shape[0]),
        OPS._combine_rows(x, positions),
        OPS._combine_rows(x, positions, weights),
        *OPS._combine_rows_grad(grad, x, index, flat),
    ]


def arguments(tokens, width, dtype, index_dtype=torch.int64):
    """Each token has three rows."""
    return [
        small_integers(3 * tokens, width, dtype=dtype),
        small_integers(tokens, width, dtype=dtype),
        indices(tokens, 3 * tokens, dtype=index_dtype),
        indices(3 * tokens, tokens, 3, dtype=index_dtype),
        small_integers(tokens, 3, dtype=torch.promote_types(dtype, torch.float32)) / 4,
    ]


@pytest.mark.parametrize(
    ("dtype", "index_dtype", "width"),
    [
        (torch.bfloat16, torch.int64, 2048),
        (torch.float16, torch.int32, 77),
        (torch.float32, torch.int32, 520),
    ],
    ids=str,
)
def test_values(device, dtype, index_dtype, width):
    given = arguments(150, width, dtype, index_dtype)
    x, grad, index, positions, weights = given
    x, grad, taking, combining = (
        x.double(),
        grad.double(),
        one_hot(index, 150),
        one_hot(positions, 450),
    )
    weighted = taking @ grad * weights.view(-1, 1)
    rows = [
        taking @ grad,
        weighted,
        taking.T @ x,
        combining.sum(1) @ x,
        (combining * weights[..., None]).sum(1) @ x,
        weighted,
    ]
    expected = [*(each.to(dtype) for each in rows), (taking @ grad * x).sum(1).float()]
    actual = [each.cpu() for each in every_result(*(each.to(device) for each in given))]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_takes_fp8_rows(device):
    x = small_integers(5, 48, dtype=torch.float8_e4m3fn)
    index = indices(5, 9)
    taken = OPS._take_rows(x.to(device), index.to(device)).cpu()
    assert torch.equal(taken.double(), one_hot(index, 5) @ x.double())


def test_first_and_second_derivatives():
    x, grad, index, positions, weights = arguments(3, 2, torch.float64)

    def function(x, grad, weights):
        return tuple(each**2 for each in every_result(x, grad, index, positions, weights))

    leaves = [each.requires_grad_() for each in (x, grad, weights)]
    assert gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_one_graph_serves_every_row_count(requires_grad):
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(every_result, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (5, 17):
        given = arguments(tokens, 8, torch.float32)
        leaves = [each.requires_grad_(requires_grad) for each in given[:2]]
        sides = [function(*given) for function in (compiled, every_result)]
        if requires_grad:
            sides = [
                [*side, *torch.autograd.grad(sum(map(torch.sum, side)), leaves)] for side in sides
            ]
        torch.testing.assert_close(*sides)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x, i: OPS._take_rows(x[0], i), r"_take_rows: x has shape \(4,\), but must be 2-D"),
        (lambda x, i: OPS._take_rows(x, i.float()), "index is torch.float32, but must be"),
        (lambda x, i: OPS._take_rows(x, i, x[0]), r"weights has shape \(4,\), but must have"),
        (lambda x, i: OPS._take_rows(x, i, i.half()), "weights is torch.float16, but must be"),
        (lambda x, i: OPS._combine_rows(x.int(), i[None]), "x is torch.int32, but must be"),
        (lambda x, i: OPS._combine_rows_grad(x, x[1:], i, i.float()), r"x has shape \(2, 4\)"),
        (lambda x, i: OPS._sum_rows(x, i[1:], 3), r"index has shape \(2,\), but must have"),
        (lambda x, i: OPS._sum_rows(x, i, -1), "rows is -1, but must be at least 0"),
    ],
)
def test_errors(device, call, cause):
    with pytest.raises(RuntimeError, match=cause):
        call(torch.ones(3, 4, device=device), torch.arange(3, device=device))


def test_a_gpu_sums_no_fp64():
    x, positions = torch.ones(3, 4, dtype=torch.float64), torch.zeros(2, 2, dtype=torch.int64)
    with pytest.raises(RuntimeError, match="x is float64"):
        torch_cutlass.explain("_combine_rows", x.to("meta"), positions.to("meta"), gpu="H100")
