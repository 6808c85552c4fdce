"""What each suite compares."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_cutlass
from torch_cutlass.cli.operands import random_matrix, random_tensor, torch_dtype
from torch_cutlass.cli.shapes import Shape, read_shapes
from torch_cutlass.cli.timing import Contender

SHAPES_FILE = Path(__file__).with_name("shapes.json")
BF16 = torch.bfloat16


@dataclass(frozen=True)
class Case:
    label: str
    operands: Sequence[Tensor]
    ours: Contender
    theirs: Contender
    flops: int
    dtype: str = "bf16"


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


def _compiled(function: Contender) -> Contender:
    # Past its limit of shapes for one function, Dynamo would stop compiling.
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def fused(m: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    x, bias = random_tensor((m, k), BF16, device), random_tensor((n,), BF16, device)
    gate, up = (random_tensor((n, k), BF16, device) / k**0.5 for _ in range(2))
    ours = partial(torch_cutlass.linear, activation="gelu")
    yield Case("bias + GELU", (x, up, bias), ours, _compiled(_linear_gelu), 2 * m * n * k)
    yield Case("SwiGLU", (x, gate, up), _our_swiglu, _compiled(_swiglu), 4 * m * n * k)


def _call_module(module: torch.nn.Module, x: Tensor, *parameters: Tensor) -> Tensor:
    names = [name for name, _ in module.named_parameters()]
    return torch.func.functional_call(module, dict(zip(names, parameters, strict=True)), (x,))


def _forward_and_backward(layer: Contender, grad: Tensor, *inputs: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = layer(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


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
            partial(_forward_and_backward, partial(_call_module, module)),
            partial(_forward_and_backward, _compiled(function)),
            6 * matrices * m * n * k,
        )


@dataclass(frozen=True)
class Suite:
    # Its entry in shapes.json.
    entry: str
    # Takes the sizes, then the device.
    cases: Callable[..., Iterator[Case]]
    columns: str = "M N K"


SUITES = {
    "train": Suite("train", training),
    "prefill": Suite("prefill", forward),
    "decode": Suite("decode", forward),
    "batched": Suite("batched", batched, "batch M N K"),
    "unaligned": Suite("unaligned", training),
    "fused": Suite("fused", fused),
    "mlp": Suite("fused", mlp),
    "int8": Suite("quantized_large", int8),
    "precision": Suite("precision", precision),
}


def suite_shapes(name: str, path: Path) -> list[tuple[int, ...]]:
    suite = SUITES[name]
    rows = _json_rows(path, suite.entry) if path.suffix == ".json" else _text_rows(path)
    for row in rows:
        is_sizes = isinstance(row, list) and all(type(size) is int and size > 0 for size in row)
        if not is_sizes or len(row) != len(suite.columns.split()):
            raise ValueError(f"{path}: {name} takes `{suite.columns}`, all positive, not {row}")
    return [tuple(row) for row in rows]


def _json_rows(path: Path, entry: str) -> list[list[int]]:
    try:
        return list(json.loads(path.read_bytes())[entry]["shapes"])
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    except (KeyError, TypeError):
        raise ValueError(f'{path} has no {{"{entry}": {{"shapes": [...]}}}}') from None


def _text_rows(path: Path) -> list[list[int]]:
    shapes = read_shapes(path)
    if any(shape != Shape(shape.m, shape.n, shape.k) for shape in shapes):
        raise ValueError(f"{path} names a dtype or a layout, which each suite sets for itself")
    return [[shape.m, shape.n, shape.k] for shape in shapes]
