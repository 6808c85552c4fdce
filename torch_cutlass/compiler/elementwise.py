"""The elementwise work that follows a product, as formulas, and the epilogues that match it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import permutations, product
from typing import NamedTuple

import torch
from torch.fx import Node

from ..catalog.epilogues.graph import COLUMN, MATRIX, ROW, Epilogue
from ..catalog.epilogues.nodes import PRODUCT
from ..catalog.epilogues.nodes import Node as EpilogueNode
from ..catalog.operations import OPERATIONS
from . import algebra
from .algebra import OPS, NoNormalFormError, Polynomial, forms, leaves
from .nodes import (
    CONSTANTS,
    CONVERT,
    RESHAPES,
    aten,
    equal,
    insert,
    is_contiguous,
    is_tensor,
    outputs,
    replace,
    source,
    value,
)
from .products import Product, is_row_of

_RULES: dict[object, Callable[..., Polynomial]] = {
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), lambda x, y, alpha=1: x + y * alpha),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), OPS["mul"]),
    **{getattr(aten, x).default: OPS[x] for x in ("neg", "sigmoid", "erf", "exp", "relu", "tanh")},
    aten.sub.Tensor: lambda x, y, alpha=1: x + -y * alpha,
    aten.div.Tensor: OPS["div"],
    aten.pow.Tensor_Scalar: OPS["pow"],
    aten.reciprocal.default: algebra.reciprocal,
}
# A formula with more variables than an epilogue's output, or a deeper one, counts as a variable.
_MOST_VARIABLES = max(
    len(leaves(each.epilogue, x.name))
    for each in OPERATIONS.values()
    for x in each.epilogue.outputs
)
_DEEPEST = 40
ROOT = 0


class Match(NamedTuple):
    """Where the graph computes an epilogue, whose first product is the subgraph's root."""

    # A node for each output that is not optional.
    results: tuple[Node, ...]
    activation: str | None
    # The variable that each product and each input is.
    variables: Mapping[EpilogueNode, int]


class Subgraph:
    """The elementwise nodes that depend on a root, each with its formula.

    Its tensors have as many elements as the root, and pair up in row-major order, but for row and
    column vectors. Like Inductor, it ignores roundings to the root's dtype, and widenings.
    """

    def __init__(self, root: Node) -> None:
        self._root = root
        self._dtypes = (value(root).dtype, torch.float32, torch.float64)
        # The node that each variable stands for, and the kind of port that could read it.
        self._leaves = [(root, MATRIX)]
        self._formulas = {root: algebra.variable(ROOT)}
        self._members = [root]
        for member in self._members:
            for user in member.users:
                is_new = user not in self._members and is_tensor(user)
                if is_new and ROOT in self._formula(user).variables:
                    self._members.append(user)

    def match(self, epilogue: Epilogue) -> Match | None:
        return next(self.matches(epilogue), None)

    def matches(self, epilogue: Epilogue) -> Iterator[Match]:
        """Earliest first. Their results have the root's dtype and are contiguous, as ours are."""
        matches = iter([Match((), None, {PRODUCT: ROOT})])
        for output in epilogue.outputs:
            if not output.is_optional:
                matches = self._extended(matches, epilogue, output.name)
        return matches

    def bound(self, match: Match, leaf: EpilogueNode) -> Node:
        """The tensor that a product or an input of the epilogue is."""
        return self._leaves[match.variables[leaf]][0]

    def _extended(
        self, matches: Iterable[Match], epilogue: Epilogue, output: str
    ) -> Iterator[Match]:
        """Each match, with each node that computes one more output from the same tensors."""
        wanted = leaves(epilogue, output)
        kinds = {port.node: port.kind for port in epilogue.inputs}
        for match, node in product(matches, self._members):
            formula, tensor = self._formulas[node], value(node)
            if len(formula.variables) != len(wanted) or tensor.dtype != self._dtypes[0]:
                continue
            for numbers in permutations(formula.variables):
                variables = dict(zip(wanted, numbers, strict=True))
                if not all(
                    match.variables.get(leaf, number) == number
                    and self._leaves[number][1] == kinds.get(leaf, MATRIX)
                    for leaf, number in variables.items()
                ):
                    continue
                found = forms(epilogue, output, numbers)
                is_alike = formula in found and match.activation in (None, found[formula])
                if is_alike and is_contiguous(tensor):
                    results = (*match.results, node)
                    yield Match(results, found[formula], {**match.variables, **variables})

    def escaping(self, results: Sequence[Node], products: Sequence[Node]) -> list[Node]:
        """The nodes on the way from `products` to `results` that something else reads too."""
        numbers = {self._leaves.index((node, MATRIX)) for node in products}
        way = list(results)
        for node in way:
            if (node, MATRIX) not in self._leaves:
                way += [x for x in self._inputs(node, numbers) if x not in way]
        return [node for node in way[len(results) :] if any(user not in way for user in node.users)]

    def is_variable(self, node: Node) -> bool:
        """Whether it merely reshapes or widens one tensor."""
        formula = self._formulas[node]
        return any(formula == algebra.variable(number) for number in formula.variables)

    def substitute(
        self, match: Match, call: Node, products: Sequence[Product], name: str
    ) -> list[Node]:
        """Puts `call` in place of the match and its products, and returns its further outputs.

        If a product has other users, those outputs must be the products, in order.
        """
        fresh = outputs(self._root, call)
        shaped = list(map(self._shaped_like, match.results, fresh))
        for old, new in zip(match.results, shaped, strict=True):
            replace(old, new)
        further = fresh[len(shaped) :]
        for index, each in enumerate(products):
            replace(each.node, further[index] if further else call)
            each.node = call
            each.fused.append(name)
        return further

    def _shaped_like(self, member: Node, result: Node) -> Node:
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
                formula = self._variable(node, MATRIX)
            self._formulas[node] = formula
        return self._formulas[node]

    def _variable(self, node: Node, kind: str) -> Polynomial:
        if (node, kind) not in self._leaves:
            self._leaves.append((node, kind))
        return algebra.variable(self._leaves.index((node, kind)))

    def _vector(self, vector: Node, user: Node) -> Polynomial:
        """The variable for an argument that `user` broadcasts along the root's rows or columns."""
        shape, is_row = value(user).shape, is_row_of(vector, user)
        is_vector = is_row or equal(value(vector).shape, (*shape[:-1], 1))
        if not (is_vector and equal(shape[-1:], value(self._root).shape[-1:])):
            raise NoNormalFormError
        if vector.target is CONVERT and value(source(vector)).dtype == self._dtypes[0]:
            vector = source(vector) if value(vector).dtype in self._dtypes else vector
        return self._variable(vector, ROW if is_row else COLUMN)

    def _expand(self, node: Node, depth: int) -> Polynomial:
        def term(argument: object) -> Polynomial:
            if (number := _constant(argument)) is not None:
                return algebra.polynomial(number)
            if not (isinstance(argument, Node) and is_tensor(argument)):
                raise NoNormalFormError
            is_paired = node.target in RESHAPES or equal(value(argument).shape, value(node).shape)
            return self._formula(argument, depth) if is_paired else self._vector(argument, node)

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
