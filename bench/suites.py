"""What each suite compares."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_cutlass
from torch_cutlass.cli.shapes import Shape, read_shapes
from torch_cutlass.runtime.json_files import read_json
from torch_cutlass.runtime.user_files import ContentError
from torch_cutlass.testing.operands import random_matrix, random_tensor, torch_dtype
from torch_cutlass.testing.timing import Contender

from . import blas3, conv, deepgemm, draws, epilogues, experts, head, quantized, sparse
from . import complex as complex_cases
from .cases import BF16, Case, call_module, compiled, forward_and_backward
from .draws import Draw, Sizes

SHAPES_FILE = Path(__file__).with_name("shapes.json")


def _product(
    label: str,
    sizes: tuple[int, int, int],
    layout: str,
    device: torch.device,
    dtype: str = "bf16",
    theirs: Contender = torch.mm,
) -> Case:
    m, n, k = sizes
    a = random_matrix(m, k, layout[0], torch_dtype(dtype), device)
    b = random_matrix(k, n, layout[1], torch_dtype(dtype), device)
    return Case(label, (a, b), torch_cutlass.gemm, theirs, 2 * m * n * k, dtype)


def forward(m: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    yield _product("forward", (m, n, k), "rc", device)


def training(m: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    yield from forward(m, n, k, device)
    yield _product("input grad", (m, k, n), "rr", device)
    yield _product("weight grad", (n, k, m), "cr", device)


def batched(batch: int, m: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    a, b = (random_tensor((batch, *sizes), BF16, device) for sizes in ((m, k), (k, n)))
    yield Case("bmm", (a, b), torch_cutlass.gemm, torch.bmm, 2 * batch * m * n * k)


def int8(m: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    yield _product("int8", (m, n, k), "rc", device, "s8", torch._int_mm)


def precision(m: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    for dtype in ("f32", "tf32", "f64"):
        yield _product(dtype, (m, n, k), "rc", device, dtype)


def tf32(m: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    yield _product("forward", (m, n, k), "rc", device, "tf32")


def _linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias))


def _swiglu(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def _our_swiglu(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return torch_cutlass.gated_gemm(x, gate.T, up.T)


def _mlp(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor) -> Tensor:
    return F.linear(_linear_gelu(x, up, up_bias), down, down_bias)


def _gated_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(_swiglu(x, gate, up), down)


def fused(m: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    x, bias = random_tensor((m, k), BF16, device), random_tensor((n,), BF16, device)
    gate, up = (random_tensor((n, k), BF16, device) / k**0.5 for _ in range(2))
    ours = partial(torch_cutlass.linear, activation="gelu")
    yield Case("bias + GELU", (x, up, bias), ours, compiled(_linear_gelu), 2 * m * n * k)
    yield Case("SwiGLU", (x, gate, up), _our_swiglu, compiled(_swiglu), 4 * m * n * k)


def mlp(m: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    """The parameters are passed as operands, so that they too rotate through the copies."""
    x, grad = (random_tensor((m, k), BF16, device) for _ in range(2))
    for label, build, function, matrices in (
        ("GELU MLP", partial(torch_cutlass.nn.MLP, activation="gelu"), _mlp, 2),
        ("SwiGLU MLP", torch_cutlass.nn.GatedMLP, _gated_mlp, 3),
    ):
        module = build(k, n, device=device, dtype=BF16)
        yield Case(
            label,
            (grad, x, *(parameter.detach() for parameter in module.parameters())),
            partial(forward_and_backward, partial(call_module, module)),
            partial(forward_and_backward, compiled(function)),
            6 * matrices * m * n * k,
        )


@dataclass(frozen=True)
class Suite:
    # Its entry in shapes.json, unless all its shapes are drawn.
    entry: str | None
    # Takes the sizes, then the device.
    cases: Callable[..., Iterator[Case]]
    columns: str = "M N K"
    # Of the entry's shapes, it takes those whose first size is in this range.
    rows: range = range(1, 1 << 63)
    # The shapes that follow the entry's.
    draw: Draw | None = None
    # Each shape has only one in so many of its cases timed, and they take turns.
    one_in: int = 1


def _on_models(cases: Callable[..., Iterator[Case]], least: int, most: int) -> Suite:
    draw = Draw(partial(draws.model_layer, least, most), 100, on_models=True)
    return Suite(None, cases, draw=draw)


FRESH = {
    "random": Suite(None, training, draw=Draw(draws.any_layer, 450), one_in=3),
    "random_prefill": _on_models(forward, 129, 4096),
    "random_decode": _on_models(forward, 1, 128),
    "random_int4": _on_models(quantized.int4, 129, 2048),
    "thin": Suite("thin", training, draw=Draw(draws.thin_layer, 20)),
    "thin_tf32": Suite("thin", tf32, draw=Draw(draws.thin_layer, 20)),
    "tiny_batches": Suite("tiny_batches", batched, "batch M N K", draw=Draw(draws.tiny_batch, 25)),
}
_SCALED = {
    "fp8_tensor": partial(quantized.fp8, "tensor", False),
    "fp8_tensor_fast": partial(quantized.fp8, "tensor", True),
    "fp8_row": partial(quantized.fp8, "row", False),
    "fp8_row_fast": partial(quantized.fp8, "row", True),
    "fp8_block": partial(quantized.fp8, "block", False),
    "deepgemm": deepgemm.block_scales,
    "int8_row": quantized.int8,
}
_QUANTIZED = {
    **{
        f"{name}_{size}": Suite(f"quantized_{size}", cases)
        for name, cases in _SCALED.items()
        for size in ("large", "small")
    },
    "int4_decode": Suite("int4", quantized.int4, rows=range(1, 17)),
    "int4_batch": Suite("int4", quantized.int4, rows=range(17, 257)),
    "int4_prefill": Suite("int4", quantized.int4, rows=range(257, 1 << 63)),
    "float8_linear_row": Suite("float8_linear", partial(quantized.float8_linear, "row")),
    "float8_linear_block": Suite("float8_linear", partial(quantized.float8_linear, "block")),
    "quantize": Suite("quantize", partial(quantized.quantize, quantized.ONE_PASS), "M N"),
    "quantize_two_pass": Suite(
        "quantize", partial(quantized.quantize, quantized.TWO_PASSES), "M N"
    ),
    **{
        f"float8_operands_{recipe}": Suite(
            "float8_operands", partial(quantized.training_operands, recipe), "M N"
        )
        for recipe in ("row", "block")
    },
}
_GROUPED, _LAYER = "groups rows N K", "tokens experts top hidden intermediate"
_MOE = {
    "experts": Suite("experts", experts.training, _GROUPED),
    "experts_decode": Suite("experts_decode", experts.decode, _GROUPED),
    "experts_deepgemm": Suite("experts", deepgemm.grouped_block_scales, _GROUPED),
    "experts_rows": Suite("experts_layer", experts.rows, _LAYER),
    "experts_layer": Suite("experts_layer", partial(experts.layer, True), _LAYER),
    "experts_layer_indexed": Suite("experts_layer", partial(experts.layer, False), _LAYER),
    "experts_fp8": Suite("experts_fp8", partial(experts.float8_layer, False), _LAYER),
    "experts_fp8_ours": Suite("experts_fp8", partial(experts.float8_layer, True), _LAYER),
}
# These need `python -m bench.epilogues` first.
_EPILOGUES = {
    f"epilogues_{rival}": Suite("epilogues", partial(epilogues.cases, rival))
    for rival in epilogues.RIVALS
}
# These need the packs that are built on request.
_EXTRA = {
    "syrk": Suite("syrk", blas3.syrk, "M K"),
    "conv": Suite("conv", conv.training, conv.COLUMNS),
    "sparse": Suite("quantized_large", sparse.linear),
    "complex": Suite("precision", complex_cases.products),
}
SUITES = {
    "train": Suite("train", training),
    "prefill": Suite("prefill", forward),
    "decode": Suite("decode", forward),
    "batched": Suite("batched", batched, "batch M N K"),
    "unaligned": Suite("unaligned", training),
    "fused": Suite("fused", fused),
    "mlp": Suite("fused", mlp),
    "head": Suite("head", head.training, "tokens vocabulary hidden"),
    "int8": Suite("quantized_large", int8),
    "precision": Suite("precision", precision),
    "gemv": Suite("gemv", complex_cases.gemv, "batch rows columns"),
    **FRESH,
    **_QUANTIZED,
    **_MOE,
    **_EPILOGUES,
    **_EXTRA,
}
# Words that stand for several suites.
GROUPS = {
    "fresh": list(FRESH),
    "quantized": list(_QUANTIZED),
    "narrow": list(_QUANTIZED),
    "moe": list(_MOE),
    "epilogues": list(_EPILOGUES),
    "extra": list(_EXTRA),
    **{name: [f"{name}_large", f"{name}_small"] for name in _SCALED},
    **{
        entry: [name for name, suite in _QUANTIZED.items() if suite.entry == entry]
        for entry in (
            "quantized_large",
            "quantized_small",
            "int4",
            "float8_linear",
            "float8_operands",
        )
    },
}


def suite_shapes(name: str, path: Path, seed: int = 0, count: int | None = None) -> list[Sizes]:
    """A text file takes the place of a draw. A smaller `count` gives the start of the same draw."""
    suite, is_json = SUITES[name], path.suffix == ".json"
    rows = _json_rows(path, suite.entry) if is_json else _text_rows(path)
    shapes = [row for row in _checked(rows, suite.columns, name, path) if row[0] in suite.rows]
    if is_json and (draw := suite.draw):
        shape = draw.shape
        if draw.on_models:
            models = _checked(_json_rows(path, "models"), draws.MODEL_COLUMNS, "models", path)
            if not models:
                raise ValueError(f"{path} has no models for {name} to draw from")
            shape = partial(shape, models=models)
        # Its own generator, so that the draw does not depend on which other suites run.
        rng = Random(f"{name} {seed}")
        shapes += [shape(rng) for _ in range(draw.count)[:count]]
    return shapes


def _checked(rows: list[list[int]], columns: str, name: str, path: Path) -> list[Sizes]:
    for row in rows:
        is_sizes = isinstance(row, list) and all(type(size) is int and size > 0 for size in row)
        if not is_sizes or len(row) != len(columns.split()):
            raise ValueError(f"{path}: {name} takes `{columns}`, all positive, not {row}")
    return [tuple(row) for row in rows]


def _json_rows(path: Path, entry: str | None) -> list[list[int]]:
    try:
        return list(read_json(path).value[entry]["shapes"]) if entry else []
    except ContentError as error:
        raise ValueError(error.within(path)) from None
    except (KeyError, TypeError):
        raise ValueError(f'{path} has no {{"{entry}": {{"shapes": [...]}}}}') from None


def _text_rows(path: Path) -> list[list[int]]:
    shapes = read_shapes(path)
    if any(shape != Shape(shape.m, shape.n, shape.k) for shape in shapes):
        raise ValueError(f"{path} names a dtype or a layout, which each suite sets for itself")
    return [[shape.m, shape.n, shape.k] for shape in shapes]
