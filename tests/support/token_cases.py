"""A call of each op of the default build, as a function of its number of tokens."""

import torch

BF16, F32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
GROUPS = 8


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def blocks(size):
    return -(-size // 128)


def token_cases(n, k):
    """By name: the op, its keywords, and its arguments for `t` tokens. Nothing is initialised."""
    w, up, bias = empty(n, k), empty(n, k), empty(n)
    w32, w16, w8 = empty(n, k, dtype=F32), empty(n, k, dtype=torch.float16), empty(n, k, dtype=E4M3)
    packed, scales = empty(n, k // 128, 64, dtype=torch.uint8), empty(k // 128, n)
    experts, offs = empty(GROUPS, n, k).mT, empty(GROUPS, dtype=torch.int32)
    experts8 = empty(GROUPS, n, k, dtype=E4M3).mT
    silu = {"activation": "silu"}
    clamped = {"alpha": 1.7, "limit": 7.0, "offset": 1.0, "is_interleaved": True}

    norm, gain = (1e-6, False, 0.0, 1.0), empty(64)

    def heads(t):
        return empty(t % 3 + 1, t, 12, 64).transpose(1, 2).split((8, 2, 2), 1)

    def rope(t):
        return *empty(2, 1, 1, t, 64), *norm[:3], *norm[:3], False, False

    def wide(*shape):
        return empty(*shape, dtype=F32)

    def fp8(*shape):
        return empty(*shape, dtype=E4M3)

    def index(*shape):
        return empty(*shape, dtype=torch.int32)

    def terms(t):
        return empty(t, k), w.T, wide(t), wide(1), index(t), index(n)

    return {
        "linear": ("linear", {}, lambda t: (empty(t, k), w, bias)),
        "linear, gelu": ("linear", {"activation": "gelu"}, lambda t: (empty(1, t, k), w, bias)),
        "fp16": ("linear", {}, lambda t: (empty(t, k, dtype=torch.float16), w16)),
        "fp32": ("linear", {}, lambda t: (wide(t, k), w32)),
        "residual": ("gemm", {}, lambda t: (empty(t, k), w.T, None, empty(t, n))),
        "saving": ("_gemm_saving", silu, lambda t: (empty(t, k), w.T)),
        "input gradient": ("gemm", {}, lambda t: (empty(t, n), w)),
        "weight gradient": ("gemm", {}, lambda t: (empty(t, n).T, empty(t, k))),
        "accumulation": ("gemm_", {}, lambda t: (w32, empty(t, n).T, empty(t, k))),
        "gate": ("gated_gemm", {}, lambda t: (empty(t, k), w.T, up.T)),
        "gate, biases": ("gated_gemm", {}, lambda t: (empty(t, k), w.T, up.T, bias, bias)),
        "gate, saving": ("_gated_gemm_saving", {}, lambda t: (empty(t, k), w.T, up.T)),
        "gate gradient": ("_gate_grad", silu, lambda t: (empty(t, n), w, empty(t, k), empty(t, k))),
        "gate gradient, hidden values": (
            "_recomputing_gate_grad",
            silu | {"halves": "gate_first"},
            lambda t: (empty(t, n), w, empty(t, 2 * k)),
        ),
        "bias gradient": ("_activation_bias_grad", silu, lambda t: (empty(t, n), w, empty(t, k))),
        "adapter": (
            "_extended_gemm",
            {},
            lambda t: (empty(t, k), w.T, empty(t, 16), empty(n, 16).T, bias, wide(t, n)),
        ),
        "adapter, thin terms": ("_split_thin", {}, lambda t: (wide(t, 96), True, 16, 8)),
        "adapter, halves": (
            "_hidden",
            silu | {"halves": "up_first"},
            lambda t: (empty(t, k), w.T, None, bias, empty(t, 32), empty(n, 32).T),
        ),
        "adapter, gate gradient": (
            "_hidden_grad",
            silu | {"halves": "gate_first"},
            lambda t: (empty(t, n), w, empty(t, 2 * k), empty(t, 16), empty(16, k)),
        ),
        "fp8 tensor": ("scaled_gemm", {}, lambda t: (fp8(t, k), w8.T, wide(), wide())),
        "fp8 rows": ("scaled_gemm", {}, lambda t: (fp8(t, k), w8.T, wide(t, 1), wide(1, n))),
        "fp8 residual": (
            "scaled_gemm",
            {},
            lambda t: (fp8(t, k), w8.T, wide(t, 1), wide(1, n), None, None, empty(t, n)),
        ),
        "fp8 fast": (
            "scaled_gemm",
            {"fast_accum": True},
            lambda t: (fp8(t, k), w8.T, wide(t, 1), wide(1, n)),
        ),
        "fp8 blocks": (
            "scaled_gemm",
            {},
            lambda t: (fp8(t, k), w8.T, wide(blocks(k), t).T, wide(blocks(n), blocks(k)).T),
        ),
        "fp8 weight gradient": (
            "scaled_gemm",
            {},
            lambda t: (fp8(n, t), fp8(k, t).T, wide(n, 1), wide(1, k)),
        ),
        "int4": ("mixed_gemm", {}, lambda t: (empty(t, k), packed, scales)),
        "int4 gradient": ("_mixed_grad", {}, lambda t: (empty(t, n), packed, scales, None, k)),
        "quantize rows": ("_quantize", {}, lambda t: (empty(t, k), E4M3, 1, -1)),
        "quantize both": ("_quantize_both", {}, lambda t: (empty(t, k), E4M3, 1, 128)),
        "fp8 tokens": ("_quantize_tokens", {}, lambda t: (empty(t, k), "row", 3)),
        "fp8 hidden values": (
            "_quantize_hidden",
            {},
            lambda t: (empty(t, 2 * n), "silu", "up_first", "row", 1),
        ),
        "fp8 gate gradient": (
            "_quantize_pre_gradient",
            {},
            lambda t: (empty(t, n), empty(t, 2 * n), "silu", "gate_first", "row", 3, True),
        ),
        "fp8 gate gradient, blocks": (
            "_quantize_pre_gradient",
            {},
            lambda t: (empty(t, n + 8), empty(t, 2 * n + 16), "gelu", "up_first", "block", 3, True),
        ),
        "realign": ("_realign", {}, lambda t: (empty(t, n + 1),)),
        "experts": ("grouped_gemm", {}, lambda t: (empty(t, k), experts, offs)),
        "gathered gate": (
            "_grouped_gated_gemm_saving",
            {},
            lambda t: (empty(t + 1, k), experts, offs, None, index(t), None, None, experts),
        ),
        "fp8 experts": (
            "grouped_gemm",
            {},
            lambda t: (fp8(t, k), experts8, offs, None, None, wide(t), wide(GROUPS, n)),
        ),
        "experts' gradient": ("grouped_gemm", {}, lambda t: (empty(t, n).T, empty(t, k), offs)),
        "experts' gate gradient": (
            "_grouped_gate_grad",
            silu,
            lambda t: (empty(t, k), experts, offs, empty(t, n), empty(t, n), wide(t)),
        ),
        "fp8 experts' sums": (
            "_grouped_scaled_sums",
            {},
            lambda t: (
                *(empty(x, 128 * t, dtype=E4M3) for x in (n, k)),
                offs,
                *(empty(t, x, dtype=torch.float32).T for x in (n, k)),
            ),
        ),
        "fp8 choices": (
            "_quantize_choices",
            {"has_blocks": False, "straight": False},
            lambda t: (empty(t + 1, k), empty(t, dtype=torch.int32), offs),
        ),
        "fp8 experts' gate": (
            "_quantize_gate",
            {"activation": "silu", "has_blocks": True},
            lambda t: (empty(t, 2 * k),),
        ),
        "fp8 experts' gate gradient": (
            "_quantize_gate_grad",
            {"activation": "silu", "has_blocks": False}
            | dict.fromkeys(("straight", "transposed", "hidden"), True),
            lambda t: (empty(t, 32), empty(t, 64), empty(t + 1), index(t), offs),
        ),
        "clamped gate": ("_clamped_gate", clamped, lambda t: (empty(t, n),)),
        "clamped gate gradient": (
            "_clamped_gate_grad",
            clamped,
            lambda t: (empty(t, n), empty(t, 2 * n), wide(t)),
        ),
        "take": ("_take_rows", {}, lambda t: (empty(t + 1, k), index(2 * t))),
        "combine": ("_combine_rows", {}, lambda t: (empty(2 * t, k), index(t, 2), wide(t, 2))),
        "norm": (
            "_normalize",
            {},
            lambda t: (
                wide(t % 3 + 1, t, k),
                empty(t % 3 + 1, t, k),
                None,
                wide(k),
                None,
                *norm,
                BF16,
            ),
        ),
        "fp8 norm": (
            "_normalize_quantized",
            {},
            lambda t: (*empty(2, t % 3 + 1, t, k), wide(k), None, *norm, BF16, "block", False),
        ),
        "fp8 norm, transposed": (
            "_quantize_normed",
            {},
            lambda t: (empty(t, k), wide(2 * (k + t)), BF16, "row"),
        ),
        "norm's gradient": (
            "_normalize_grad",
            {},
            lambda t: (*empty(3, 2, t, n), bias, *norm, BF16, None, BF16, None),
        ),
        "heads": (
            "_prepare_heads",
            {},
            lambda t: (*heads(t), *(gain, None) * 2, *rope(t), False, BF16, BF16, BF16),
        ),
        "q, k and v": (
            "_heads_gemm",
            {},
            lambda t: (
                *(empty(2, t, k), *[empty(2 * gain.numel(), k)] * 3, *[None] * 3, gain, gain),
                *(*rope(t)[:2], 1e-6, 0.0, 1e-6, 1.0, gain.numel(), False, True),
            ),
        ),
        "heads' gradient": (
            "_prepare_heads_grad",
            {},
            lambda t: (*heads(t), *heads(t)[:2], gain, gain, *rope(t), BF16, *(BF16, None) * 2),
        ),
        "softmax terms": (
            "_softmax_terms",
            {},
            lambda t: (*terms(t), None, None, index(1), empty(t, n + 64)),
        ),
        "softmax moments": (
            "_softmax_moments",
            {},
            lambda t: (*terms(t), bias, wide(1), index(1), None),
        ),
        "limited rows": (
            "_limited_gemm_",
            {"axis": "m"},
            lambda t: (empty(t, k), empty(t, n + 64)[:, :n], w, None, index(1)),
        ),
        "limited sums": (
            "_limited_gemm_",
            {"axis": "k", "beta": 1.0},
            lambda t: (w32, empty(t, n + 64)[:, :n].T, empty(t, k), None, index(1)),
        ),
        "softmax statistics": (
            "_softmax_statistics",
            {},
            lambda t: (empty(t, n + 64)[:, :n], index(t), wide(1), None, None, index(1)),
        ),
        "ordered rows": (
            "_order_rows",
            {"ignore_index": -100, "classes": n, "first_class": 0, "own_classes": n},
            lambda t: (index(t).long(), None),
        ),
        "raised shifts": ("_raise_shifts", {}, lambda t: (wide(t), wide(t), wide(1), index(1))),
        # These two take a chunk of a longer call.
        "started terms": (
            "_start_terms",
            {},
            lambda t: (
                *(empty(t + 9, k), empty(n, k), bias, index(t).long(), index(t)),
                *(wide(1), None, empty(t, n + 64)),
            ),
        ),
        "row losses": (
            "_row_losses_",
            {"scale": 2.0, "z_loss": 0.1, "is_capped": True},
            lambda t: (
                *(index(t).long(), index(t), *(wide(t) for _ in range(6)), *[wide(t + 9)] * 2),
                *(*(wide(t + 10) for _ in range(3)), empty(t, n + 64), empty(t, k)),
            ),
        ),
        "scaled rows": ("_scale_rows_", {}, lambda t: (empty(t, k), wide(t))),
        "scores": ("gemm", {}, lambda t: (empty(4, t, 64), empty(4, t, 64).mT)),
        "attention": ("gemm", {}, lambda t: (empty(4, t, t), empty(4, t, 64))),
        "cached scores": ("gemm", {}, lambda t: (empty(4, 1, 64), empty(4, t, 64).mT)),
    }
