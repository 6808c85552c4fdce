"""Finds the feed-forward patterns in a block's methods."""

import inspect
import operator
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import fx, nn

from ..nn.converted.interception import genuine
from ..nn.converted.wrappers import has_instance_forward
from .activations import (
    NOT_A_CHAIN,
    Activation,
    UnprovedError,
    attribute_activation,
    has_usual_call,
    identify_activation,
    trace_calls,
)
from .fusion import Call, Chain, Fusion, is_plain_layer

# What may stand between an activation and the next layer, and often does nothing.
_PASSIVE = (nn.Dropout, nn.Identity)


def prove(block: nn.Module, block_class: type[nn.Module]) -> dict[str, Chain | str]:
    """For each method that names a converted child: its steps, or why it cannot be fused."""
    layers = {name for name, child in block._modules.items() if is_plain_layer(child)}
    outcomes: dict[str, Chain | str] = {}
    for name, method in _methods(block_class).items() if layers else ():
        if method is nn.Sequential.forward or layers & set(method.__code__.co_names):
            try:
                outcomes[name] = _chain(block, name, method)
            except UnprovedError as error:
                outcomes[name] = str(error)
    return outcomes


def _methods(block_class: type[nn.Module]) -> dict[str, FunctionType]:
    """More than `forward`, which may hand chunks of its input to another method."""
    names = sorted(set(dir(block_class)) - set(dir(nn.Module)) | {"forward"})
    members = {name: inspect.getattr_static(block_class, name) for name in names}
    return {name: member for name, member in members.items() if isinstance(member, FunctionType)}


def _chain(block: nn.Module, name: str, method: FunctionType) -> Chain:
    if has_instance_forward(block) if name == "forward" else name in vars(block):
        raise UnprovedError("is replaced on the instance")
    iterate = getattr(type(block), "__iter__", None)
    if method is genuine(nn.Sequential, "forward") and iterate is nn.Sequential.__iter__:
        children = tuple(block._modules)
        chain = Chain(_steps(block, _in_sequence(children)), method, children)
    else:
        chain = Chain(_steps(block, trace_calls(method)), method)
    if all(isinstance(step, Call) for step in chain.steps):
        raise UnprovedError("has no plain layer followed by an activation of ours")
    return chain


def _in_sequence(names: tuple[str, ...]) -> fx.Graph:
    graph = fx.Graph()
    node = graph.placeholder("x")
    for name in names:
        node = graph.create_node("call_module", name, (node,))
    graph.output(node)
    return graph


def _steps(block: nn.Module, graph: fx.Graph) -> tuple[Call | Fusion, ...]:
    """Walks from the result to the input. With no dead node, that accounts for every node."""
    *nodes, output = graph.nodes
    if not all(node.users for node in nodes):
        raise UnprovedError(NOT_A_CHAIN)
    node: Any = output.args[0]
    steps: list[Call | Fusion] = []
    while node.op != "placeholder":
        if match := _match_with_down(block, node) or _match_hidden(block, node):
            fusion, node = match
            steps.append(fusion)
        elif _is_call(node):
            steps.append(Call(node.target))
            node = node.args[0]
        else:
            raise UnprovedError(NOT_A_CHAIN)
    return tuple(reversed(steps))


def _match_with_down(block: nn.Module, node: Any) -> tuple[Fusion, fx.Node] | None:
    if not _is_layer(block, node):
        return None
    between: tuple[str, ...] = ()
    hidden = node.args[0]
    while _is_call(hidden) and type(getattr(block, hidden.target, None)) in _PASSIVE:
        between, hidden = (hidden.target, *between), hidden.args[0]
    match = _match_hidden(block, hidden)
    if match is None or (match[0].has_up and not _is_layer(block, node, bias=False)):
        return None
    layers = (*match[0].layers, node.target)
    return replace(match[0], layers=layers, has_down=True, between=between), match[1]


def _match_hidden(block: nn.Module, node: Any) -> tuple[Fusion, fx.Node] | None:
    """Matches `activation(first(x))` or `activation(first(x)) * up(x)`, and gives `x` too."""
    if node.target not in (operator.mul, torch.mul):
        return _match_activated(block, node)
    for activated, up in (node.args, node.args[::-1]) if len(node.args) == 2 else ():
        if _is_layer(block, up, bias=False) and (match := _match_activated(block, activated)):
            fusion, source = match
            gate = activated.args[0]
            if source is up.args[0] and gate is not up and _is_layer(block, gate, bias=False):
                return replace(fusion, layers=(gate.target, up.target), has_up=True), source
    return None


def _match_activated(block: nn.Module, node: Any) -> tuple[Fusion, fx.Node] | None:
    if not isinstance(node, fx.Node) or node.all_input_nodes != list(node.args[:1]):
        return None
    first: Any = next(iter(node.args), None)
    if _is_layer(block, first) and (activation := _activation(block, node)):
        return Fusion(activation, (first.target,)), first.args[0]
    return None


def _activation(block: nn.Module, node: Any) -> Activation | None:
    if node.op == "call_module":
        return attribute_activation(block, node.target) if _is_call(node) else None
    function = vars(torch).get(node.target) if node.op == "call_method" else node.target
    if function is None or len(node.args) > 1:
        return None
    return identify_activation(partial(function, **node.kwargs))


def _is_call(node: Any) -> bool:
    """Whether `node` is `self.name(value)` of one traced value."""
    return (
        isinstance(node, fx.Node)
        and node.op == "call_module"
        and [type(argument) for argument in node.args] == [fx.Node]
        and not node.kwargs
    )


def _is_layer(block: nn.Module, node: Any, *, bias: bool = True) -> bool:
    """`bias` allows one."""
    layer: Any = getattr(block, node.target, None) if _is_call(node) else None
    is_child = is_plain_layer(layer) and layer is block._modules.get(node.target)
    return is_child and has_usual_call(layer) and (bias or layer.bias is None)
