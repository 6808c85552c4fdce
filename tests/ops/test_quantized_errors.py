"""What the quantized ops say of bad input, with real tensors and with fake ones."""

import re

import pytest
import torch

from tests.support.quantized_cases import E4M3
from torch_cutlass import mixed_gemm, pack_weight, scaled_gemm, unpack_weight

BF16, FP32, INT8, UINT8 = torch.bfloat16, torch.float32, torch.int8, torch.uint8

# The dtype and the shape of each tensor in a good call.
GOOD = {
    scaled_gemm: {
        "a": (E4M3, 8, 300),
        "b": (E4M3, 300, 200),
        "scale_a": (FP32, 8, 1),
        "scale_b": (FP32, 1, 200),
    },
    mixed_gemm: {"a": (BF16, 8, 192), "weight": (UINT8, 24, 2, 64), "scales": (BF16, 3, 24)},
    pack_weight: {"q": (UINT8, 192, 24), "scales": (BF16, 3, 24)},
}
BAD = {
    scaled_gemm: [
        ({"a": (BF16, 8, 300)}, "a is torch.bfloat16, but must be torch.float8_e4m3fn or"),
        ({"b": (INT8, 300, 200)}, "both must be FP8 or both int8"),
        ({"b": (torch.float8_e4m3fnuz, 300, 200)}, "fnuz FP8 is not supported"),
        ({"a": (torch.float4_e2m1fn_x2, 8, 150)}, "both int8, or both FP4"),
        ({"scale_a": (torch.float8_e8m0fnu, 128, 12)}, "and scale_b is torch.float32, but with"),
        ({"scale_b": (E4M3, 256, 20)}, "must be torch.float32 or torch.float8_e8m0fnu (MXFP8)"),
        ({"global_scale": (FP32,)}, "global_scale belongs to NVFP4"),
        ({"a": (E4M3, 2, 8, 300)}, "a has shape (2, 8, 300), but must be a matrix, (M, K)"),
        ({"b": (E4M3, 200, 300)}, "with one K"),
        ({"scale_a": (BF16, 8, 1)}, "scale_a is torch.bfloat16, but must be torch.float32"),
        ({"scale_a": (FP32, 8)}, "one value, or (8, 1) for each row or (8, 3) for each 1x128"),
        ({"scale_a": (FP32, 8, 2)}, "scale_a has shape (8, 2)"),
        (
            {"scale_b": (FP32, 2, 3)},
            "(1, 200) for each column or (3, 2) for each 128x128 block or (3, 200) for each",
        ),
        ({"bias": (BF16, 8)}, "bias has shape (8,), but must have one value for each column"),
        ({"bias": (torch.int32, 200)}, "bias is torch.int32, but must be torch.bfloat16 or"),
        ({"out_dtype": INT8}, "out_dtype is torch.int8, but torch.float8_e4m3fn operands give"),
        (
            {"a": (INT8, 8, 300), "b": (INT8, 300, 200), "out_dtype": E4M3},
            "operands give torch.bfloat16 or torch.float16 or torch.float32 or torch.int8",
        ),
        ({"activation": "tanh"}, "activation is 'tanh', but must be 'relu'"),
    ],
    mixed_gemm: [
        ({"a": (FP32, 8, 192)}, "a is torch.float32, but must be torch.bfloat16 or torch.float16"),
        ({"a": (BF16,)}, "a has no axes"),
        ({"weight": (UINT8, 192, 24)}, "call pack_weight(q, scales, zeros) first"),
        ({"weight": (torch.int32, 24, 2, 64)}, "weight is torch.int32, but must be torch.uint8"),
        ({"a": (BF16, 8, 384)}, "the shape that pack_weight gives for K = 384, (24, 3, 64)"),
        (
            {"scales": (BF16, 2, 24)},
            "(6, 24) for groups of 32 or (3, 24) for groups of 64 or (1, 24) for one group",
        ),
        ({"scales": (BF16, 24, 3)}, "scales has shape (24, 3)"),
        ({"scales": (BF16,)}, "scales has shape ()"),
        ({"zeros": (BF16, 1, 24)}, "zeros has shape (1, 24), but must have that of scales"),
        ({"zeros": (UINT8, 3, 24)}, "zeros is torch.uint8, but must be torch.bfloat16"),
        ({"bias": (FP32, 24)}, "bias is torch.float32, but must be torch.bfloat16"),
        ({"bias": (BF16, 1, 24)}, "bias has shape (1, 24)"),
    ],
    pack_weight: [
        ({"q": (torch.int32, 192, 24)}, "q is torch.int32, but must be torch.uint8 or torch.int8"),
        ({"q": (UINT8, 24, 2, 64)}, "q has shape (24, 2, 64), but must be a matrix, (K, N)"),
        ({"scales": (BF16, 12, 24)}, "scales has shape (12, 24), but for K = 192 and N = 24"),
        ({"scales": (INT8, 3, 24)}, "scales is torch.int8, but must be torch.bfloat16"),
        ({"zeros": (INT8, 24)}, "zeros has shape (24,)"),
        ({"zeros": (torch.bool, 3, 24)}, "zeros is torch.bool, but must hold integers or floats"),
    ],
}


def call(op, changes, device):
    def make(x):
        return torch.empty(x[1:], dtype=x[0], device=device) if isinstance(x, tuple) else x

    return op(**{name: make(x) for name, x in (GOOD[op] | changes).items()})


@pytest.mark.parametrize("op", BAD, ids=lambda op: op.__name__)
def test_bad_input_is_refused_by_name(op, device):
    for changes, message in BAD[op]:
        for place in (device, "meta"):
            with pytest.raises(
                RuntimeError, match=rf"cutlass\.{op.__name__}: .*{re.escape(message)}"
            ):
                call(op, changes, place)


def test_four_bits_hold_at_most_15(device):
    q = torch.zeros(64, 8, dtype=UINT8, device=device)
    q[63, 7] = 16
    with pytest.raises(RuntimeError, match="uint8 and holds 16, but must hold one 4-bit"):
        pack_weight(q, torch.ones(1, 8, device=device))


def test_unpacking_needs_the_k_of_the_weight():
    with pytest.raises(RuntimeError, match=r"unpack_weight: weight has shape .* for K = 128"):
        unpack_weight(torch.zeros(8, 2, 64, dtype=UINT8), 128)


def test_tensors_share_a_device():
    with pytest.raises(RuntimeError, match="q is on cpu, scales is on meta"):
        pack_weight(torch.zeros(64, 8, dtype=UINT8), torch.ones(1, 8, device="meta"))
