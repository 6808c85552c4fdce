"""Blocks of projections, through our functions and in PyTorch's own ops."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from tests.support.float8_by_layer import recipe_linear
from torch_cutlass.ops.fused.projections import (
    Adapter,
    Precision,
    Projection,
    feed_forward,
    project,
    project_merged,
)

# The layers of each kind of block: f(irst), u(p) and d(own), with their outputs and inputs.
LAYERS = {
    "single": {"f": (24, 16)},
    "activated": {"f": (24, 16)},
    "merged": {"f": (24, 16), "u": (8, 16), "d": (8, 16)},
    "plain": {"f": (24, 16), "d": (16, 24)},
    "gated": {"f": (24, 16), "u": (24, 16), "d": (16, 24)},
    "gate": {"f": (24, 16), "u": (24, 16)},
    "gate_first": {"f": (48, 16), "d": (16, 24)},
    "up_first": {"f": (48, 16), "d": (16, 24)},
}


@dataclass(frozen=True)
class Block:
    kind: str
    # The layers that have one.
    biases: str = ""
    adapters: str = ""
    has_residual: bool = False
    dropout: float = 0.0
    # Whether the adapters' ranks and scales differ, and are unaligned.
    is_uneven: bool = False
    is_transposed: bool = False
    # Of FP8 training, which `theirs` then follows layer by layer.
    recipe: str | None = None

    def __str__(self):
        return "-".join(f"{k}={v}" if k != "kind" else v for k, v in vars(self).items() if v)

    def tensors(self, dtype=torch.float64, adapters=None, scale=1, leading=(2, 5), device="cpu"):
        """`scale` multiplies every size but the ranks."""
        generator = torch.Generator().manual_seed(1)

        def normal(*shape, dtype=dtype, gain=1.0):
            return (torch.randn(shape, generator=generator) * gain).to(device, dtype)

        leading = (*leading[:-1], leading[-1] * scale) if leading else ()
        made = {"x": normal(*leading, 16 * scale)}
        for index, (name, sizes) in enumerate(LAYERS[self.kind].items()):
            n, k = (size * scale for size in sizes)
            weight = normal(n, k, gain=k**-0.5)
            made[name] = weight.t().contiguous().t() if self.is_transposed else weight
            if name in self.biases:
                made[f"{name}_bias"] = normal(n)
            if name in self.adapters:
                rank = 3 + 5 * index if self.is_uneven else 8
                made[f"{name}_a"] = normal(rank, k, dtype=adapters or dtype, gain=k**-0.5)
                made[f"{name}_b"] = normal(n, rank, dtype=adapters or dtype, gain=0.1)
        if self.has_residual:
            made["residual"] = normal(*leading, n)
        return made

    def _projections(self, tensors):
        precision = self.recipe and Precision(self.recipe)
        for index, name in enumerate(LAYERS[self.kind]):
            adapter = None
            if name in self.adapters:
                scale = 1.5 + index * self.is_uneven
                adapter = Adapter(tensors[f"{name}_a"], tensors[f"{name}_b"], scale, self.dropout)
            yield name, Projection(tensors[name], tensors.get(f"{name}_bias"), adapter, precision)

    def ours(self, tensors):
        x, residual, layers = (
            tensors["x"],
            tensors.get("residual"),
            dict(self._projections(tensors)),
        )
        if self.kind == "merged":
            return project_merged(x, list(layers.values()))
        if self.kind in ("single", "activated"):
            activation = "silu" if self.kind == "activated" else None
            return project(x, layers["f"], activation=activation, residual=residual)
        halves = self.kind if self.kind.endswith("first") else None
        first, up, down = layers["f"], layers.get("u"), layers.get("d")
        return feed_forward(x, first, up, down, "silu", halves=halves, residual=residual)

    def theirs(self, tensors):
        x, layers = tensors["x"], dict(self._projections(tensors))
        if self.kind == "merged":
            return torch.cat([_as_peft(x, *layer) for layer in layers.values()], -1)
        out = _as_peft(x, *layers["f"])
        if self.kind.endswith("first"):
            gate, up = out.chunk(2, -1)[:: 1 if self.kind == "gate_first" else -1]
            out = F.silu(gate) * up
        elif self.kind != "single":
            out = F.silu(out) * _as_peft(x, *layers["u"]) if "u" in layers else F.silu(out)
        out = _as_peft(out, *layers["d"]) if "d" in layers else out
        return tensors["residual"] + out if self.has_residual else out


def _as_peft(x, weight, bias, adapter, precision):
    linear = partial(recipe_linear, recipe=precision.recipe) if precision else F.linear
    out = linear(x, weight, bias)
    if adapter is None:
        return out
    a, b, scale, dropout = adapter
    return (out + F.linear(F.linear(F.dropout(x.to(a.dtype), dropout), a), b) * scale).to(out.dtype)


BLOCKS = [
    Block("single", "f", has_residual=True),
    Block("single", "", "f"),
    Block("single", "f", "f", has_residual=True, is_transposed=True),
    Block("activated", "f", "f", has_residual=True),
    Block("merged"),
    Block("merged", "fd", "fd"),
    Block("merged", "", "fud", is_uneven=True, is_transposed=True),
    Block("merged", "", "fd", dropout=0.25),
    Block("plain", "fd", has_residual=True),
    Block("plain", "fd", "fd", is_transposed=True),
    Block("gated", has_residual=True),
    Block("gated", "", "fud", has_residual=True),
    Block("gated", "ud", "u"),
    Block("gated", "", "fud", dropout=0.25),
    Block("gate", "fu"),
    Block("gate_first", "", "fd"),
    Block("up_first", "fd"),
    Block("up_first", "f", "fd"),
]
# Nothing is rounded between their inputs and their adapters' gradients.
LONE_LAYERS = [
    Block("single", "f", "f", has_residual=True),
    Block("merged", "", "fud", is_uneven=True),
    Block("merged", "", "fd", dropout=0.25),
]


def results_and_gradients(function, tensors, trained=None):
    leaves = {
        name: x.detach().requires_grad_(trained is None or name in trained)
        for name, x in tensors.items()
    }
    torch.manual_seed(0)
    out = function(leaves)
    out.double().sin().sum().backward()
    return {"out": out.detach()} | {name: x.grad for name, x in leaves.items() if x.requires_grad}


def error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


def errors_of_adapters(block, ours, tensors):
    """Ours and PEFT's for each gradient, from a gradient of the result that bf16 holds exactly."""
    names = [name for name in tensors if name.endswith(("_a", "_b"))]

    def gradients(function, tensors):
        leaves = {name: tensors[name].detach().requires_grad_() for name in names}
        torch.manual_seed(0)
        out = function(tensors | leaves)
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).bfloat16()
        return torch.autograd.grad(out, [*leaves.values()], grad.to(out))

    exact = gradients(block.theirs, {name: x.double() for name, x in tensors.items()})
    errors = (map(error, gradients(f, tensors), exact) for f in (ours, block.theirs))
    return dict(zip(names, zip(*errors, strict=True), strict=True))
