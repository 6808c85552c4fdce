"""What `grouped_gemm` says of bad input, with real tensors and with fake ones."""

import re

import pytest
import torch

from tests.support.quantized_cases import E4M3
from torch_cutlass import explain, grouped_gemm

BF16, FP16, FP32, INT32 = torch.bfloat16, torch.float16, torch.float32, torch.int32

# The dtype and the shape of each tensor, in a good call and then in changes to it.
GOOD = {"a": (BF16, 8, 16), "b": (BF16, 3, 16, 24), "offs": (INT32, 3)}
RAGGED_N = {"a": (BF16, 3, 8, 16), "b": (BF16, 16, 24)}
RAGGED_K = {"b": (BF16, 16, 24)}
FP8 = {"a": (E4M3, 8, 16), "b": (E4M3, 3, 16, 24), "scale_a": (FP32, 8), "scale_b": (FP32, 3, 24)}
BAD = [
    ({"a": (BF16, 16)}, "a has shape (16,) and b has shape (3, 16, 24), but they must have one K"),
    ({"a": (BF16, 8, 17)}, "must have one K and be a ragged M, (M, K) x (G, K, N); or"),
    ({"a": (FP16, 8, 16)}, "b is torch.bfloat16 and a is torch.float16; cast them"),
    ({"a": (torch.int8, 8, 16)}, "a is torch.int8, but must be torch.bfloat16 or"),
    ({"offs": (torch.int64, 3)}, "offs is torch.int64, but must be torch.int32; make it with"),
    ({"offs": (INT32, 4)}, "offs has shape (4,), but must have an end for each matrix of b, (3,)"),
    ({"offs": (INT32, 1, 3)}, "offs has shape (1, 3), but must be a vector"),
    ({"offs": None}, "offs is None, but a ragged M"),
    (RAGGED_K | {"offs": (INT32, 1025)}, "offs has 1025 groups, but one call takes at most 1024"),
    ({"a": (BF16, 3, 8, 16)}, "offs is given, but plain batches"),
    ({"a": (BF16, 1, 8, 16), "offs": None}, "must have a matrix for each of a's, (1, 16, 24)"),
    ({"bias": (BF16, 24)}, "bias has shape (24,), but must have a row for each group, (3, 24)"),
    ({"bias": (FP32, 3, 24)}, "bias is torch.float32, but must be torch.bfloat16"),
    (RAGGED_N | {"bias": (BF16, 3, 24)}, "bias is given with a ragged N"),
    ({"index": (FP32, 5)}, "index is torch.float32, but must be torch.int32 or torch.int64"),
    ({"index": (INT32, 5, 1)}, "index has shape (5, 1), but must be a vector"),
    (RAGGED_K | {"index": (INT32, 5)}, "index is given with a ragged K"),
    ({"b_up": (BF16, 3, 16, 8)}, "b_up has shape (3, 16, 8), but must have b's, (3, 16, 24)"),
    ({"b_up": GOOD["b"], "bias": (BF16, 3, 24)}, "with a bias, but can have no bias of its"),
    (RAGGED_K | {"b_up": RAGGED_K["b"]}, "b_up is given with a ragged K"),
    ({"activation": "swish"}, "activation is 'swish', but must be 'relu' or"),
    ({"out_dtype": FP16}, "out_dtype is torch.float16, but torch.bfloat16 operands give"),
    ({"scale_a": (FP32, 8)}, "a is torch.bfloat16, but scales go with two FP8 operands"),
    (FP8 | {"scale_b": None}, "scale_b is None, but FP8 operands need scale_a and scale_b"),
    (FP8 | {"scale_a": (FP32, 7)}, "scale_a has shape (7,), but for an operand of shape (8, 16)"),
    (FP8 | {"scale_b": (FP32, 1, 24)}, "(3, 24) for each column"),
    (FP8 | {"scale_b": (BF16, 3, 24)}, "scale_b is torch.bfloat16, but must be torch.float32"),
    (FP8 | {"b": (E4M3, 16, 24)}, "FP8 is given with a ragged K"),
    (FP8 | {"b_up": FP8["b"]}, "b_up is given with FP8 operands, but can have no scales of its"),
]


def test_bad_input_is_refused_by_name(device):
    for changes, message in BAD:
        for place in (device, "meta"):
            arguments = {
                name: torch.empty(x[1:], dtype=x[0], device=place) if isinstance(x, tuple) else x
                for name, x in (GOOD | changes).items()
            }
            with pytest.raises(RuntimeError, match=f"cutlass.grouped_gemm: .*{re.escape(message)}"):
                grouped_gemm(**arguments)


def test_only_the_cpu_takes_ragged_fp32():
    a, b, offs = torch.ones(8, 16), torch.ones(1, 16, 24), torch.tensor([8], dtype=INT32)
    assert torch.equal(grouped_gemm(a, b, offs), a @ b[0])
    with pytest.raises(RuntimeError, match="float32, but on a GPU ragged operands must be"):
        explain("grouped_gemm", a, b, offs, gpu="H100")


def test_offs_are_on_the_operands_device():
    a, b = torch.empty(8, 16, device="meta"), torch.empty(3, 16, 24, device="meta")
    with pytest.raises(RuntimeError, match="b is on meta, offs is on cpu"):
        grouped_gemm(a, b, torch.zeros(3, dtype=INT32))
