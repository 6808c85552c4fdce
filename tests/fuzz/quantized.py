"""scaled_gemm, mixed_gemm with pack_weight, and sparse_gemm with compress_2to4."""

from math import prod

import torch
from torch import Tensor

import torch_cutlass
from tests.support.quantized_cases import A_BLOCKS, B_BLOCKS, scale_shape
from torch_cutlass.testing.reference import dequantized, spread

from .bounds import Arithmetic, Keep
from .layouts import Shape, draw_layout
from .microscales import FORMATS, FP4, microscaled_factor
from .problems import FP8, HALVES, Builder, Problem, unit_of

RESULTS = (*HALVES, torch.float32)
BLOCK = 128
# The tensor cores keep a sum of FP8 products exact up to here.
FP8_SUMS = 4096


def blocks(size: int) -> int:
    return -(-size // BLOCK)


def bytes_of(build: Builder, name: str, shape: Shape, dtype: torch.dtype, most: int) -> Tensor:
    return build.integers(name, shape, 0 if dtype == torch.uint8 else -most, most)


def largest_factor(dtype: torch.dtype, k: int, fast_accum: bool) -> int:
    """So that sums are exact in the tensor cores, and in FP32 after scales of 1/4 to 4."""
    room = 2**19 // max(k, 1)
    if dtype in FP8:
        # e5m2 has each whole number up to 8.
        room = min(room, 8**2, FP8_SUMS // (max(k, 1) if fast_accum else BLOCK))
    return max(1, min(int(room**0.5), 127))


def scaled_gemm(build: Builder) -> Problem:
    draw = build.draw
    recipe = draw.pick("format", (None, *FORMATS), 0.2) if build.has_microscaling else None
    a_dtype = draw.pick("dtype", FP8 if recipe else (FP8[0], *FP8, torch.int8))
    b_dtype = draw.pick("b_dtype", FP8, 0.3) if a_dtype in FP8 else a_dtype
    result = draw.pick("out_dtype", (*RESULTS, *(FP8 if a_dtype in FP8 else [torch.int8])), 0.6)
    (m, n, k), activation = draw.mnk(), build.activation()
    fast_accum = draw.flag("fast_accum", 0.3) and k <= FP8_SUMS
    arithmetic = Arithmetic(a_dtype, result, k, k, activation)
    most = largest_factor(a_dtype, k, fast_accum)
    # Narrow results would mostly saturate.
    is_scaled_down = activation or result.itemsize == 1 or most > 8
    unit = unit_of(arithmetic) / 4 ** (most.bit_length() - 1) if is_scaled_down else 1
    if recipe:
        a = microscaled_factor(build, "a", m, k, a_dtype, recipe)
        b = microscaled_factor(build, "b", n, k, b_dtype, recipe).T
        if recipe == "nvfp4" and draw.flag("global_scale"):
            a = a * build.scales("global_scale", (), torch.float32)
    else:
        a = build.add("a", bytes_of(build, "a", (m, k), a_dtype, most), a_dtype)
        b = build.add("b", bytes_of(build, "b", (k, n), b_dtype, most), b_dtype, "columns")
        a = a * _scales(build, "scale_a", (m, k), A_BLOCKS, 1)
        b = b * _scales(build, "scale_b", (k, n), B_BLOCKS, unit)
    if draw.flag("bias", 0.4):
        build.addend("bias", (n,), draw.pick("bias.dtype", RESULTS))
    if result in RESULTS and draw.flag("c", 0.3):
        build.addend("c", (m, n), result)

    def call(a: Tensor, b: Tensor, **others: Tensor) -> Tensor:
        a, b = (x.view(FP4) if recipe and x.dtype == torch.uint8 else x for x in (a, b))
        return torch_cutlass.scaled_gemm(
            a, b, **others, activation=activation, out_dtype=result, fast_accum=fast_accum
        )

    def formula(_: Keep, left, right, bias=0, c=0, **_stored: Tensor) -> Tensor:
        return left @ right + bias + c

    return build.product(call, formula, arithmetic, (m, n), constants={"left": a, "right": b})


def _scales(build: Builder, name: str, shape: Shape, recipes: dict, unit: float) -> Tensor:
    block = recipes[build.draw.pick(name, tuple(recipes))]
    sizes = tuple(scale_shape(shape, block))
    if block == (None, None):
        sizes = sizes[: build.draw.pick(f"{name}.rank", (0, 1, 2))]
    return spread(build.scales(name, sizes, torch.float32, unit), shape)


def mixed_gemm(build: Builder) -> Problem:
    draw = build.draw
    dtype = draw.pick("dtype", HALVES)
    q_dtype = draw.pick("b_dtype", (torch.uint8, torch.uint8, torch.int8, *FP8))
    group = draw.pick("group", (None, 32, 64, 128))
    m, n, k = draw.mnk()
    k += -k % (group or 1)
    rows = () if draw.flag("vector", 0.05) else (*build.batches(m, n, k)[0], m)
    arithmetic = Arithmetic(dtype, dtype, k, max(k, n, prod(rows)))
    build.add("a", build.integers("a", (*rows, k), -1, 1), dtype)
    low, high = {torch.uint8: (0, 15), torch.int8: (-128, 127)}.get(q_dtype, (-8, 8))
    q = build.add("q", build.integers("q", (k, n), low, high), q_dtype)

    groups = (k // group if group else 1, n)
    scales_dtype = draw.pick("scales.dtype", (dtype, *RESULTS), 0.3)
    scales = build.scales("scales", groups, scales_dtype, 2.0 ** -(high.bit_length() - 1))
    zeros = 8 * (q_dtype == torch.uint8)
    if zeros_dtype := draw.pick("zeros", (None, scales_dtype, scales_dtype, torch.int32)):
        zeros = build.add("zeros", build.integers("zeros", groups, 0, 15), zeros_dtype)
    if draw.flag("bias", 0.4):
        build.addend("bias", (n,), dtype)
    packed_shape = (n, -(-k // (128 if q_dtype == torch.uint8 else 64)), 64)
    layout = draw.flag("moved", 0.3) and draw_layout(
        draw, "weight", packed_shape, q_dtype, may_repeat=False
    )

    def call(a, q, scales, zeros=None, bias=None) -> tuple[Tensor, Tensor]:
        weight, *others = torch_cutlass.pack_weight(q, scales, zeros)
        if layout:
            weight = layout.holding(weight.flatten(2)).unflatten(2, weight.shape[2:])
            others = [scales, zeros if zeros_dtype == scales_dtype else others[1]]
        out = torch_cutlass.mixed_gemm(a, weight, *others, bias)
        return out, torch_cutlass.unpack_weight(weight, k)

    def formula(_: Keep, a, weight, bias=0, **_stored: Tensor) -> Tensor:
        return a @ weight + bias

    weight = dequantized(q, scales, zeros)
    also = [build.same_as("q", "the unpacked weight")]
    return build.product(
        call, formula, arithmetic, (*rows, n), ("a", "bias"), {"weight": weight}, also
    )


def sparse_gemm(build: Builder) -> Problem:
    draw, integers = build.draw, (torch.int8, torch.uint8)
    # The pack lacks these types, which a GPU would only refuse.
    rare = 0.3 if build.is_reference else 0.02
    if draw.flag("rare_dtype", rare):
        dtype = draw.pick("dtype", (torch.float32, torch.uint8))
    else:
        dtype = draw.pick("dtype", (*HALVES, *HALVES, *FP8, torch.int8))
    if dtype in integers:
        b_dtype, result = draw.pick("b_dtype", integers, rare), torch.int32
    elif dtype in FP8:
        b_dtype, result = draw.pick("b_dtype", FP8), draw.pick("out_dtype", RESULTS, rare)
    else:
        b_dtype, result = dtype, draw.pick("out_dtype", (dtype, torch.float32), rare)
    m, n, k = draw.mnk()
    fast_accum = dtype in FP8 and draw.flag("fast_accum", 0.3) and k <= FP8_SUMS
    most = 127 if dtype in integers else largest_factor(FP8[0], k, fast_accum)
    is_kept = _two_of_four(build, m, k, dtype)
    build.add("a", bytes_of(build, "a", (m, k), dtype, most) * is_kept, dtype, may_repeat=False)
    build.add("b", bytes_of(build, "b", (k, n), b_dtype, most), b_dtype, "columns")
    if draw.flag("bias", 0.4):
        build.addend("bias", (m,), result)
    block_k, block_bytes = {1: (128, 1024), 2: (64, 512), 4: (32, 512)}[dtype.itemsize]
    columns = -(-k // 2) if dtype == torch.float32 else 2 * -(-k // 4)
    stored = {
        "values": ((m, columns), dtype),
        "meta": ((-(-k // block_k), -(-m // 64), block_bytes), torch.uint8),
    }
    layouts = [
        draw.flag(f"{name}.moved", 0.25) and draw_layout(draw, name, *form, may_repeat=False)
        for name, form in stored.items()
    ]

    def call(a: Tensor, **others: Tensor) -> tuple[Tensor, Tensor]:
        pairs = zip(layouts, torch_cutlass.compress_2to4(a), strict=True)
        compressed = [
            layout.holding(x.view(layout.shape)).view(x.shape) if layout else x
            for layout, x in pairs
        ]
        out = torch_cutlass.sparse_gemm(
            *compressed, **others, out_dtype=result, fast_accum=fast_accum
        )
        return out, torch_cutlass.decompress_2to4(*compressed, k)

    def formula(_: Keep, a, b, bias=None) -> Tensor:
        return a @ b if bias is None else a @ b + bias[:, None]

    arithmetic = Arithmetic(dtype, result, k, max(m, n, k))
    also = [build.same_as("a", "the decompressed matrix")]
    return build.product(call, formula, arithmetic, (m, n), ("b", "bias"), also=also)


def _two_of_four(build: Builder, m: int, k: int, dtype: torch.dtype) -> Tensor:
    """In FP32, one of each two."""
    places = torch.arange(2 if dtype == torch.float32 else 4)
    patterns = (torch.combinations(places, len(places) // 2)[..., None] == places).any(1)
    groups = build.integers("pattern", (m, -(-k // len(places))), 0, len(patterns) - 1)
    return patterns[groups.long()].flatten(1)[:, :k]
