"""The elementwise work that follows a node, as formulas."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import permutations
from typing import NamedTuple

import torch
from torch.fx import Node

from . import algebra
from .algebra import NoNormalFormError, Polynomial, activations, call, reciprocal
from .nodes import (
    CONSTANTS,
    CONVERT,
    RESHAPES,
    aten,
    equal,
    insert,
    is_contiguous,
    is_tensor,
    value,
)

_RULES: dict[object, Callable[..., Polynomial]] = {
    aten.add.Tensor: lambda x, y, alpha=1: x + y * alpha,
    aten.add.Scalar: lambda x, y, alpha=1: x + y * alpha,
    aten.sub.Tensor: lambda x, y, alpha=1: x + -y * alpha,
    aten.mul.Tensor: lambda x, y: x * y,
    aten.mul.Scalar: lambda x, y: x * y,
    aten.div.Tensor: lambda x, y: x * reciprocal(y),
    aten.neg.default: lambda x: -x,
    aten.pow.Tensor_Scalar: algebra.power,
    aten.reciprocal.default: reciprocal,
    aten.sigmoid.default: algebra.sigmoid,
    aten.erf.default: lambda x: call("erf", x),
    aten.exp.default: lambda x: call("exp", x),
    aten.relu.default: lambda x: call("relu", x),
    aten.tanh.default: lambda x: call("tanh", x),
}
# The longest formula sought is a gate's gradient. Anything beyond it counts as a variable.
_MOST_VARIABLES, _DEEPEST = 3, 40
ROOT = 0


class Match(NamedTuple):
    """`node` is `activation(of)`, or its derivative, times each of `factors`."""

    node: Node
    activation: str
    of: Node
    factors: tuple[Node, ...]


class Subgraph:
    """All of its tensors have as many elements as the root, and pair up in row-major order.

    Like Inductor, it disregards roundings to the root's dtype and conversions to wider ones.
    """

    def __init__(self, root: Node) -> None:
        self._root = root
        self._dtypes = (value(root).dtype, torch.float32, torch.float64)
        # The nodes that the variables stand for.
        self._leaves = [root]
        self._formulas = {root: algebra.variable(ROOT)}
        self._members = [root]
        for member in self._members:
            for user in member.users:
                is_new = user not in self._members and is_tensor(user)
                if is_new and ROOT in self._formula(user).variables:
                    self._members.append(user)

    def matches(self, factors: int, *, derivative: bool = False) -> Iterator[Match]:
        """Earliest first. Each node has the root's dtype and is contiguous, like our results."""
        for node in self._members:
            formula, tensor = self._formulas[node], value(node)
            if len(formula.variables) != 1 + factors or tensor.dtype != self._dtypes[0]:
                continue
            for numbers in permutations(formula.variables):
                activation = activations(*numbers, derivative=derivative).get(formula)
                if activation and is_contiguous(tensor):
                    of, *others = (self._leaves[number] for number in numbers)
                    yield Match(node, activation, of, tuple(others))

    def escaping(self, results: Sequence[Node], products: Sequence[Node]) -> list[Node]:
        """The nodes on the way from `products` to `results` that something else reads too."""
        numbers = {self._leaves.index(product) for product in products}
        way = list(results)
        for node in way:
            if node not in self._leaves:
                way += [x for x in self._inputs(node, numbers) if x not in way]
        return [node for node in way[len(results) :] if any(user not in way for user in node.users)]

    def is_variable(self, node: Node) -> bool:
        """Whether it merely reshapes or widens one tensor."""
        formula = self._formulas[node]
        return any(formula == algebra.variable(number) for number in formula.variables)

    def shaped_like(self, member: Node, result: Node) -> Node:
        """`result`, which has the root's shape, in the shape of `member`."""
        origin = member
        while origin is not self._root and origin.target not in RESHAPES:
            origin = self._inputs(origin, {ROOT})[0]
        if origin is self._root:
            return result
        return insert(member, aten.reshape.default, result, origin.args[1])

    def _inputs(self, node: Node, numbers: set[int]) -> list[Node]:
        """The inputs that depend on one of these variables."""
        formulas = self._formulas
        return [
            x for x in node.all_input_nodes if x in formulas and numbers & formulas[x].variables
        ]

    def _formula(self, node: Node, depth: int = 0) -> Polynomial:
        if node not in self._formulas:
            formula = None
            with suppress(NoNormalFormError):
                formula = self._expand(node, depth + 1)
            if formula is None or len(formula.variables) > _MOST_VARIABLES:
                formula = algebra.variable(len(self._leaves))
                self._leaves.append(node)
            self._formulas[node] = formula
        return self._formulas[node]

    def _expand(self, node: Node, depth: int) -> Polynomial:
        def term(argument: object) -> Polynomial:
            if (number := _constant(argument)) is not None:
                return algebra.polynomial(number)
            if not (isinstance(argument, Node) and is_tensor(argument)):
                raise NoNormalFormError
            is_paired = node.target in RESHAPES or equal(value(argument).shape, value(node).shape)
            if not is_paired:
                raise NoNormalFormError
            return self._formula(argument, depth)

        if depth > _DEEPEST or value(node).dtype not in self._dtypes:
            raise NoNormalFormError
        if node.target in (*RESHAPES, CONVERT):
            return term(node.args[0])
        if node.target in _RULES:
            keywords = {name: term(x) for name, x in node.kwargs.items()}
            return _RULES[node.target](*map(term, node.args), **keywords)
        if node.target is aten.where.self:  # ReLU's gradient.
            mask, masked, kept = node.args
            assert isinstance(mask, Node)
            if mask.target is aten.le.Scalar and mask.args[1] == _constant(masked) == 0:
                return algebra.step(term(mask.args[0])) * term(kept)
        raise NoNormalFormError


def _constant(argument: object) -> float | None:
    """The number that an argument holds everywhere, if that is known."""
    if isinstance(argument, Node) and argument.target in CONSTANTS:
        number = argument.args[-1]
        # Other numbers are rounded to the tensor's dtype.
        return number if isinstance(number, int | float) and number in (0, 0.5, 1) else None
    return argument if isinstance(argument, int | float) else None
