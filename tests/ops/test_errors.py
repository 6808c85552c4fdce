"""Bad arguments get the same clear error from the fake, the reference and the CUDA path."""

import pytest
import torch

from torch_cutlass import gated_gemm, gemm, gemm_, linear

F16, F32, S8, S32 = torch.float16, torch.float32, torch.int8, torch.int32

# `t(*shape, dtype=torch.bfloat16)` makes a tensor.
BAD_CALLS = {
    r"gemm: a has shape \(2, 3\) and b has shape \(4, 5\), but .* one K": lambda t: gemm(
        t(2, 3), t(4, 5)
    ),
    "gemm: .* batch sizes must be equal or hold a 1": lambda t: gemm(t(2, 3, 3), t(4, 3, 3)),
    "gemm: b has no axes": lambda t: gemm(t(3), t()),
    "gemm: b is torch.float16 and a is torch.bfloat16": lambda t: gemm(t(3), t(3, dtype=F16)),
    "gemm: a is torch.int32, but must be .*int8": lambda t: gemm(*[t(3, dtype=S32)] * 2),
    "gemm: out_dtype is torch.float16, but .* give torch.bfloat16 or torch.float32": lambda t: gemm(
        t(3), t(3), out_dtype=F16
    ),
    r"gemm: bias has shape \(1,\), but .*\(5,\)": lambda t: gemm(t(2, 3), t(3, 5), t(1)),
    "gemm: bias needs b to be .* pass the bias as c": lambda t: gemm(t(2, 3), t(3), t(2)),
    "gemm: bias is torch.float32, but must be torch.bfloat16": lambda t: gemm(
        t(2, 3), t(3, 5), t(5, dtype=F32)
    ),
    r"gemm: c has shape \(3, 5\), but must broadcast": lambda t: gemm(t(2, 3), t(3, 5), c=t(3, 5)),
    r"gemm: c has shape \(1, 2, 5\)": lambda t: gemm(t(2, 3), t(3, 5), c=t(1, 2, 5)),
    "gemm: c is torch.int8, but must be torch.int32": lambda t: gemm(
        *[t(3, dtype=S8)] * 2, c=t(dtype=S8)
    ),
    "gemm: alpha is 0.5, .* whole number": lambda t: gemm(*[t(3, dtype=S8)] * 2, alpha=0.5),
    "gemm: beta is 2147483648.0, .* int32": lambda t: gemm(*[t(3, dtype=S8)] * 2, beta=2**31),
    "gemm: activation is 'tanh', but must be 'relu' or": lambda t: gemm(
        t(3), t(3), activation="tanh"
    ),
    "gemm: activation is 'relu', but torch.int8 operands take none": lambda t: gemm(
        *[t(3, dtype=S8)] * 2, activation="relu"
    ),
    r"gemm_: out has shape \(1, 2, 5\), but must have the product's, \(2, 5\)": lambda t: gemm_(
        t(1, 2, 5), t(2, 3), t(3, 5)
    ),
    "gemm_: out is torch.float16": lambda t: gemm_(t(2, 5, dtype=F16), t(2, 3), t(3, 5)),
    r"linear: x has shape \(2, 3\) and weight has shape \(3, 5\)": lambda t: linear(
        t(2, 3), t(3, 5)
    ),
    r"linear: .* weight has shape \(2, 5, 3\)": lambda t: linear(
        t(2, 3), t(2, 5, 3).requires_grad_(), activation="relu"
    ),
    r"linear: bias has shape \(4,\)": lambda t: linear(
        t(2, 3), t(5, 3).requires_grad_(), t(4), activation="relu"
    ),
    r"gated_gemm: b_up has shape \(3, 4\), but must have b_gate's": lambda t: gated_gemm(
        t(2, 3), t(3, 5), t(3, 4)
    ),
    "gated_gemm: activation is 'silu', but torch.int8": lambda t: gated_gemm(*[t(3, dtype=S8)] * 3),
}


@pytest.mark.parametrize("device", ["meta", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_named(message, device):
    def tensor(*shape, dtype=torch.bfloat16):
        return torch.zeros(shape, dtype=dtype, device=device)

    with pytest.raises(RuntimeError, match=message):
        BAD_CALLS[message](tensor)


@pytest.mark.parametrize("other", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_must_share_a_device(other):
    with pytest.raises((RuntimeError, ValueError), match=r"gemm: .* on cpu.* one device"):
        gemm(torch.ones(3, device=other), torch.ones(3))


def test_a_good_call_does_not_excuse_a_bad_scalar(device):
    a = torch.ones(16, 16, dtype=S8, device=device)
    assert (gemm(a, a, alpha=2) == 32).all()
    with pytest.raises(RuntimeError, match="whole number"):
        gemm(a, a, alpha=2.5)
