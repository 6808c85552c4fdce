"""Norms, and the heads' norms and RoPE. Their data are small, and add up exactly in any dtype."""

from collections.abc import Callable

import torch
from torch import Tensor

from tests.support.rowwise_reference import plain_norm, plain_rope
from torch_cutlass.catalog.epilogues.definitions.heads import HEAD_DIMS
from torch_cutlass.ops.fused.heads_gemm import HEADS_GEMM
from torch_cutlass.ops.rowwise.heads import MAX_HEAD_DIM, Packed, prepare_heads
from torch_cutlass.ops.rowwise.norm import MAX_WIDTH, Norm, normalize

from .bounds import Ball, Expected
from .layouts import Shape
from .problems import GRAD, HALVES, Builder, Problem

DTYPES = (*HALVES, torch.float32)
# FP32's errors, as a share of a tensor's largest value. A large eps keeps them this small.
NOISE, EPS = 2.0**-16, 0.25
# The spans of the rows and the columns.
REGIMES = {((1, 40), (1, 300)): 5, ((1, 9), (300, MAX_WIDTH)): 3, ((500, 9000), (1, 130)): 1}


def norm(build: Builder) -> Problem:
    draw = build.draw
    m, n = map(draw.size, "mn", draw.span(REGIMES), (0, 1))
    n = min(n, MAX_WIDTH)
    shape, dtype = (*build.batches(m, n, 1)[0], m, n), draw.pick("dtype", DTYPES)
    stream_dtype = _add(build, "x", shape, dtype)
    if draw.flag("adds"):
        stream_dtype = torch.promote_types(stream_dtype, _add(build, "addend", shape, dtype))
    if draw.flag("adds_after", 0.3):
        _add(build, "residual", shape, dtype)
    own_norm, scale = _draw_norm(build, "", n, dtype), draw.pick("scale", (1, 0.5, -2), 0.3)
    out_dtype = draw.pick("out_dtype", (dtype, *DTYPES), 0.3)
    uses_stream = out_dtype == stream_dtype and draw.flag("uses_stream")

    def call(x: Tensor, **others: Tensor) -> Tensor:
        added = {name: others.get(name) for name in ("addend", "residual")}
        both = normalize(x, own_norm(others), out_dtype, addend_scale=scale, **added)
        return torch.stack(both) if uses_stream else both[0]

    def formula(x: Tensor, **others: Tensor) -> Tensor:
        stream = x + scale * others.get("addend", 0)
        y = plain_norm(stream, own_norm(others)) + others.get("residual", 0)
        return torch.stack([y, stream]) if uses_stream else y

    return _problem(build, call, formula, (2,) * uses_stream + shape, out_dtype)


def heads(build: Builder) -> Problem:
    draw = build.draw
    batch, tokens = draw.size("batch", (1, 3), 0, False), draw.size("m", (1, 70))
    width = min(draw.size("head_dim", (1, MAX_HEAD_DIM), 1), MAX_HEAD_DIM)
    is_packed, dtype = draw.flag("packed"), draw.pick("dtype", DTYPES)
    parts = draw.pick("parts", ("q", "qk", "qkv")[: 2 + is_packed])
    counts = tuple(draw.size(f"{part}_heads", (1, 9), 1, False) for part in parts)
    if is_packed:
        _add(build, "packed", (batch, tokens, sum(counts) * width), dtype)
    else:
        for part, count in zip(parts, counts, strict=True):
            _add(build, part, (batch, count, tokens, width), dtype, 0)
    makers = [
        _draw_norm(build, f"{part}_", width, dtype) if draw.flag(f"{part}_norm") else lambda _: None
        for part in parts[:2]
    ]
    options = {name: draw.flag(name, 0.3) for name in ("interleaved", "half_tables")}
    if width > 1 and draw.flag("turns", 0.8):
        pairs = min(draw.size("pairs", (1, 64), 1), width // 2) if draw.flag("part") else width // 2
        table = (
            *build.broadcast("table", (batch, 1, tokens)),
            pairs * (2 - options["half_tables"]),
        )
        for name in ("cos", "sin"):
            _add(build, name, table, dtype)
    out_dtype = draw.pick("out_dtype", (dtype, *DTYPES), 0.3)
    form = {"heads_first": draw.flag("heads_first", 0.3), "out_dtypes": [out_dtype] * len(parts)}

    def call(cos: Tensor | None = None, sin: Tensor | None = None, **others: Tensor) -> Tensor:
        sources = Packed(others["packed"], counts) if is_packed else [others[x] for x in parts]
        norms = [make(others) for make in makers]
        return torch.cat(prepare_heads(sources, width, norms, cos, sin, **form, **options), 1)

    def formula(cos: Tensor | None = None, sin: Tensor | None = None, **others: Tensor) -> Tensor:
        if is_packed:
            sources = others["packed"].unflatten(2, (-1, width)).transpose(1, 2).split(counts, 1)
        else:
            sources = [others[x] for x in parts]
        normed = map(plain_norm, sources, (make(others) for make in makers))
        return torch.cat([*(plain_rope(x, cos, sin, **options) for x in normed), *sources[2:]], 1)

    return _problem(build, call, formula, (batch, sum(counts), tokens, width), out_dtype)


def heads_gemm(build: Builder) -> Problem:
    draw = build.draw
    dim, dtype = draw.pick("head_dim", HEAD_DIMS), draw.pick("dtype", HALVES)
    batch, tokens = draw.size("batch", (1, 3), 1, False), draw.size("m", (1, 300), 1)
    k, counts = (
        draw.size("k", (1, 600), 1),
        [draw.size(f"{x}_heads", (1, 6), 1, False) for x in "qkv"],
    )
    _add(build, "x", (batch, tokens, k), dtype, 0)
    for part, count in zip("qkv", counts, strict=True):
        _add_layer(build, part, (count * dim, k), dtype)
    settings = {"head_dim": dim, "heads_first": draw.flag("heads_first"), "saves": True}
    for part in "qk":
        settings[f"{part}_eps"] = EPS if draw.flag(f"{part}_norm") else None
        settings[f"{part}_offset"] = float(draw.flag(f"{part}_offset"))
        if settings[f"{part}_eps"] and draw.flag(f"has_{part}_weight", 0.9):
            _add(build, f"{part}_weight", (dim,), dtype, 0)
    is_half = draw.flag("half_tables", 0.3)
    if draw.flag("turns", 0.8):
        table = (*build.broadcast("table", (batch, 1, tokens)), dim // (1 + is_half))
        for name in ("cos", "sin"):
            _add(build, name, table, dtype, 0)
    normed = [part for part in "qk" if settings[f"{part}_eps"]]

    def call(**given: Tensor) -> Tensor:
        absent = dict.fromkeys(("q_bias", "k_bias", "v_bias", "q_weight", "k_weight", "cos", "sin"))
        return torch.cat([x for x in HEADS_GEMM(**absent | given, **settings) if x.dim() > 1], 1)

    def expect() -> list[Expected]:
        x, results, sources = {name: each.values for name, each in build.operands.items()}, [], {}
        for part in "qkv":
            y = x["x"] @ x[part].T + x.get(f"{part}_bias", 0)
            y = sources[part] = y.unflatten(2, (-1, dim)).transpose(1, 2)
            if part in normed:
                offset = settings[f"{part}_offset"]
                y = plain_norm(y, Norm(x.get(f"{part}_weight"), None, EPS, offset=offset))
            tables = x.get("cos") if part != "v" else None, x.get("sin")
            results.append(plain_rope(y, *tables, half_tables=is_half))
        exact = torch.cat([*results, *map(sources.get, normed)], 1)
        return [Expected("the result", Ball(exact, NOISE * exact.abs().amax(-1, True)), dtype)]

    return Problem(build.operands, call, expect)


def _add_layer(build: Builder, name: str, shape: Shape, dtype: torch.dtype) -> None:
    _add(build, name, shape, dtype, 0)
    if build.draw.flag(f"has_{name}_bias"):
        _add(build, f"{name}_bias", shape[:1], dtype, 0)


def _add(
    build: Builder, name: str, shape: Shape, usual: torch.dtype, chance: float = 0.2
) -> torch.dtype:
    dtype = build.draw.pick(f"{name}.dtype", (usual, *DTYPES), chance)
    build.add(name, build.integers(name, shape, -16, 16) / 8, dtype)
    return dtype


def _draw_norm(
    build: Builder, prefix: str, width: int, dtype: torch.dtype
) -> Callable[[dict[str, Tensor]], Norm]:
    """Returns a function of the operands."""
    for name, chance in (("weight", 0.9), ("bias", 0.3)):
        if build.draw.flag(f"has_{prefix}{name}", chance):
            _add(build, prefix + name, (width,), dtype)
    centers, offset = (build.draw.flag(prefix + name, 0.3) for name in ("centers", "offset"))
    return lambda tensors: Norm(
        tensors.get(f"{prefix}weight"), tensors.get(f"{prefix}bias"), EPS, centers, float(offset)
    )


def _problem(
    build: Builder,
    call: Callable[..., Tensor],
    formula: Callable[..., Tensor],
    shape: Shape,
    dtype: torch.dtype,
) -> Problem:
    inputs = {name: operand.values.clone() for name, operand in build.operands.items()}
    leaves = build.leaves([name for name in inputs if name not in ("cos", "sin")])
    grad = build.add(GRAD, build.integers(GRAD, shape, -2, 2), dtype) if leaves else None

    def near(name: str, x: Tensor, dtype: torch.dtype) -> Expected:
        largest = x.detach().abs().max() if x.numel() else 0
        return Expected(name, Ball(x.detach(), NOISE * (1 + largest)), dtype)

    def expect() -> list[Expected]:
        sources = [inputs[name].requires_grad_() for name in leaves]
        result = formula(**inputs)
        gradients = torch.autograd.grad(result, sources, grad) if leaves else ()
        return [near("the result", result, dtype)] + [
            near(f"the gradient of {name}", x, build.operands[name].layout.dtype)
            for name, x in zip(leaves, gradients, strict=True)
        ]

    return Problem(build.operands, call, expect, leaves)
