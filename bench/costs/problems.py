"""Draws the calls that the cost model is fitted to."""

import math
from collections.abc import Iterator
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_cutlass.catalog.quantized import SCALE_BLOCK
from torch_cutlass.cli.shapes import Shape
from torch_cutlass.planner.matrices import round_up
from torch_cutlass.testing.operands import random_matrix, random_tensor

from ..cases import BF16
from ..draws import MOST_MULTIPLIES
from ..experts import ends_of, uneven_sizes
from ..quantized import E4M3, int4_operands, scaled_operands

PLAIN_KINDS = (*8 * ["plain"], "bias", "gated", "grouped")
QUANTIZED_KINDS = ("row", "row", "fast", "block", "block", "int8", "int4", "int4")
# A layer of experts has up to so many, with about so many weights in all.
MOST_GROUPS, GROUPED_WEIGHTS = 128, 1 << 28


class Call(NamedTuple):
    op: str
    arguments: dict[str, Any]
    # Those of a plain product of the same size, for PyTorch.
    dense: tuple[Tensor, Tensor] | None = None


def random_shapes(seed: int) -> Iterator[Shape]:
    """Layers as models have them: any count of tokens, and widths that are round numbers."""
    rng = Random(seed)

    def spread(low: int, high: int) -> float:
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    def width(least: int, most: int) -> int:
        unit = rng.choice((8, 64, 64, 64, 128, 256, 256, 512, 1024))
        return max(least, round(spread(least, most) / unit) * unit)

    while True:
        layout, least = rng.choice(("rc", "rc", "rc", "rr", "cr")), rng.choice((128, 1024))
        tokens = round(spread(*rng.choice(((1, 32768), (16, 32768), (128, 4096)))))
        m = 1 << round(math.log2(tokens)) if rng.random() < 0.2 else tokens
        n, k = width(least, 32768), width(least, 16384)
        if m >= 4096 and rng.random() < 0.3:
            n, k = rng.sample((rng.choice((8, 16, 32, 64)), k), 2)
        if rng.random() < 0.04:
            m, (n, k) = round(spread(1 << 14, 1 << 20)), rng.choices((8, 16, 32, 64), k=2)
        if m * n * k <= MOST_MULTIPLIES:
            sizes = {"rc": (m, n, k), "rr": (m, k, n), "cr": (n, k, m)}[layout]
            yield Shape(*sizes, layout=layout)


def random_calls(seed: int, kinds: tuple[str, ...], device: torch.device) -> Iterator[Call]:
    rng = Random(seed)
    for shape in random_shapes(seed):
        kind = rng.choice(kinds)
        if shape.layout == "rc" or "plain" in kinds:
            yield call_of(kind if shape.layout == "rc" else "plain", shape, device)


def call_of(kind: str, shape: Shape, device: torch.device) -> Call:
    m, n, k = shape.m, shape.n, round_up(shape.k, 1 if kind in PLAIN_KINDS else SCALE_BLOCK)
    if kind == "int4":
        tensors, dense = int4_operands(m, n, k, device)
        arguments = dict(zip(("a", "weight", "scales", "zeros"), tensors, strict=True))
        return Call("mixed_gemm", arguments, (tensors[0], dense.T))
    if kind not in PLAIN_KINDS:
        dtype, recipe = (
            torch.int8 if kind == "int8" else E4M3,
            "block" if kind == "block" else "row",
        )
        tensors = scaled_operands(recipe, dtype, m, n, k, device)
        arguments = dict(zip(("a", "b", "scale_a", "scale_b"), tensors, strict=True))
        return Call("scaled_gemm", {**arguments, "fast_accum": kind == "fast"})
    a = random_matrix(m, k, shape.layout[0], BF16, device)
    if kind == "grouped":
        groups = max(2, min(MOST_GROUPS, GROUPED_WEIGHTS // (n * k)))
        b, offs = random_tensor((groups, n, k), BF16, device), uneven_sizes(groups, m)
        return Call("grouped_gemm", {"a": a, "b": b.mT, "offs": ends_of(offs, device)})
    if kind == "gated":
        gate, up = (random_matrix(k, n // 2, "c", BF16, device) for _ in range(2))
        return Call("gated_gemm", {"a": a, "b_gate": gate, "b_up": up})
    b = random_matrix(k, n, shape.layout[1], BF16, device)
    if kind == "bias":
        return Call("gemm", {"a": a, "b": b, "bias": random_tensor((n,), BF16, device)})
    return Call("gemm", {"a": a, "b": b}, (a, b))
