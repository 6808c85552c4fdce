"""Activations, gates, the layers on both sides of them, and the residual after a layer."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...nn.converted.choice import autocast_dtype, is_dense, multiplied_as
from ...nn.converted.projections import projections
from ...ops.dispatch.activations import ACTIVATIONS
from ...ops.fused.projections import Halves, Projection, feed_forward, project
from ..operations import ACTIVATING, ARITHMETIC, argument, name_of
from .formulas import agree, parts_after
from .graphs import Settings, Step, collapse, only_user, operands, step_of

_NAMES = (ARITHMETIC - {"sqrt", "rsqrt"}) | ACTIVATING
# CUDA's autocast runs these in FP32.
_UPCASTING = {"pow", "square"}

# A dropout's rate, and whether it is on.
Dropout = tuple[Any, Any]


@dataclass(frozen=True, eq=False)
class LayersStep(Step):
    """`residual + down(activation(first(x)) * up(x))`, or a part of that which has `first`.

    It gets those layers that it has, and the dropouts on the way, which must be off.
    """

    activation: str | None = None
    has_up: bool = False
    halves: Halves | None = None
    has_down: bool = False
    upcasts: bool = False

    def __call__(
        self,
        inputs: tuple[Any, ...],
        x: Tensor,
        layers: tuple[Any, ...],
        dropouts: tuple[Dropout, ...] = (),
        residual: Tensor | None = None,
    ) -> Any:
        for rate, is_on in dropouts:
            if is_on and rate != 0:
                return self.unfused(*inputs)
        found = projections(layers, x) if isinstance(x, Tensor) else None
        if found is None or not self.fits(found):
            return self.unfused(*inputs)
        if residual is not None and not _can_add(residual, x, found[-1]):
            return self.unfused(*inputs)
        if self.activation is None:
            return project(x, found[0], residual=residual)
        up, down = found[1] if self.has_up else None, found[-1] if self.has_down else None
        out = feed_forward(
            x, found[0], up, down, self.activation, halves=self.halves, residual=residual
        )
        if self.upcasts and not self.has_down and out.is_cuda and autocast_dtype(out):
            return out if out.dtype is torch.float64 else out.float()
        return out

    def fits(self, found: list[Projection]) -> bool:
        """With other sizes, the gate's product would broadcast."""
        outputs = found[0].weight.shape[0]
        if self.halves:
            return outputs % 2 == 0
        return not self.has_up or outputs == found[1].weight.shape[0]

    def formula(self, *arguments: Any) -> str:
        layers, has_residual = arguments[1], len(arguments) > 3
        first = layers[0]
        gate = f"{first}[{int(self.halves == 'up_first')}]" if self.halves else first
        text = f"{self.activation}({gate})" if self.activation else first
        if self.halves:
            text += f" * {first}[{int(self.halves == 'gate_first')}]"
        text += f" * {layers[1]}" if self.has_up else ""
        return (f"{layers[-1]}({text})" if self.has_down else text) + " + residual" * has_residual


def _can_add(residual: Any, x: Tensor, last: Projection) -> bool:
    return (
        isinstance(residual, Tensor)
        and is_dense(residual)
        and type(residual) is type(x)
        and residual.shape == (*x.shape[:-1], last.weight.shape[0])
        and residual.device == x.device
        and residual.dtype in (dtype := multiplied_as(x), torch.promote_types(dtype, torch.float32))
    )


def is_layer(node: Any) -> bool:
    return name_of(node) == "call_layer" and isinstance(node.args[1], Node)


def is_layer_of(user: Node, x: Node) -> bool:
    """Whether `user` does nothing with `x` but give it to linear layers."""
    return is_layer(user) or bool(step_of(user, LayersStep) and x not in user.args[4:])


def fuse_feed_forward(graph: Graph, settings: Settings) -> None:
    for node in graph.nodes:
        if is_layer(node):
            fuse_after(node, settings)


def fuse_after(layer: Node, settings: Settings) -> None:
    """Its gate or its activation, and the layer after that."""
    hidden = _gate(layer) if settings.allows("gate") else None
    hidden = hidden or (_activation(layer) if settings.allows("activation") else None)
    if hidden and settings.allows("gradient"):
        _with_down(hidden[0])


def _activation_of(x: Node) -> tuple[list[Node], dict[str, Any]] | None:
    """Its nodes, and the fields of its step. The probes reach across FP32's range."""
    near = torch.linspace(0, 16, 257, dtype=torch.float64, device="cpu")
    far = torch.logspace(-8, 39, 189, dtype=torch.float64, device="cpu")
    points = torch.cat([near, -near, far, -far])
    for part in parts_after(x, _NAMES):
        if not part.leaves and set(part.nodes).issuperset(x.users):
            values = part.formula(x).probe(points.clone())
            for name, activation in ACTIVATIONS.items():
                if name and agree(values, activation.forward(points)):
                    upcasts = not _UPCASTING.isdisjoint(part.names)
                    return part.nodes, {"activation": name, "upcasts": upcasts}
    return None


def _activation(layer: Any) -> list[Node] | None:
    if (found := _activation_of(layer)) is None:
        return None
    nodes, step = found[0], partial(LayersStep, **found[1])
    return collapse([layer, *nodes], nodes[-1:], step, layer.args[1], layer.args[:1])


def _gate(layer: Any) -> list[Node] | None:
    """`layer` makes the gate, or the other factor, or both as its halves."""
    x, (splitting, halves) = layer.args[1], _halves(layer)
    factors = halves or [user for user in x.users if is_layer(user)]
    for gate in factors:
        if (found := _activation_of(gate)) is None:
            continue
        nodes, fields = found
        product = only_user(nodes[-1])
        up: Any = next((y for own, y in operands(product, "mul") if own is nodes[-1]), None)
        if up in factors and (halves or layer in (gate, up)):
            if halves:
                fields["halves"] = "up_first" if gate.args[1] else "gate_first"
            layers = layer.args[:1] if halves else (gate.args[0], up.args[0])
            step = partial(LayersStep, has_up=not halves, **fields)
            return collapse(
                [layer, gate, up, product, *nodes, *splitting], [product], step, x, layers
            )
    return None


def _halves(layer: Node) -> tuple[list[Node], list[Any]]:
    """The nodes that cut the layer's output in two, and the halves."""
    chunk = only_user(layer)
    if name_of(chunk) != "chunk" or (argument(chunk, 1, "chunks"), argument(chunk, 2, "dim")) != (
        2,
        -1,
    ):
        return [], []
    pair = only_user(chunk)
    cutting = [chunk, pair] if name_of(pair) == "unpack" and pair.args[1] == 2 else [chunk]
    halves = list(cutting[-1].users)
    indices = [x.args[1:] for x in halves if name_of(x) == "getitem"]
    return (
        (cutting, halves)
        if len(halves) == 2 and indices in ([(0,), (1,)], [(1,), (0,)])
        else ([], [])
    )


def _past_dropouts(node: Node) -> tuple[list[Node], tuple[Dropout, ...]]:
    """`node`, and the dropouts that follow it and may be off."""
    chain, dropouts = [node], []
    while name_of(user := only_user(chain[-1])) == "dropout" and user.args[0] is chain[-1]:
        rate, is_on = argument(user, 1, "p", 0.5), argument(user, 2, "training", True)
        if is_on is True and not isinstance(rate, Node) and rate != 0:
            break
        chain.append(user)
        dropouts.append((rate, is_on))
    return chain, tuple(dropouts)


def _with_down(hidden: Any) -> None:
    chain, dropouts = _past_dropouts(hidden)
    if is_layer(down := only_user(chain[-1])):
        _, x, layers = hidden.args
        step = replace(hidden.target, has_down=True).with_fallback
        collapse([*chain, down], [down], step, x, (*layers, down.args[0]), dropouts)


def fuse_residuals(graph: Graph) -> None:
    for node in graph.nodes:
        step = step_of(node, LayersStep)
        if is_layer(node):
            step, arguments = LayersStep(node.target), (node.args[1], node.args[:1], ())
        elif step and step.has_down and len(node.args) == 4:
            arguments = node.args[1:]
        else:
            continue
        chain, dropouts = _past_dropouts(node)
        for y, other in operands(total := only_user(chain[-1]), "add"):
            is_residual = isinstance(other, Node) and "parameter" not in other.meta
            if y is chain[-1] and other is not y and is_residual:
                x, layers, earlier = arguments
                collapse(
                    [*chain, total],
                    [total],
                    step.with_fallback,
                    x,
                    layers,
                    earlier + dropouts,
                    other,
                )
                break
