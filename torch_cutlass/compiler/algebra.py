"""A normal form for elementwise arithmetic: polynomials in variables and in calls of functions.

Equal forms are the same function of real numbers, with constants that agree in FP32.
"""

import math
import operator
import struct
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import TypeAlias

from ..catalog.epilogues.activations import FORMULAS
from ..catalog.epilogues.evaluation import Factor, Ops, evaluate
from ..catalog.epilogues.graph import SCALAR, Epilogue
from ..catalog.epilogues.nodes import PRODUCT, UP_PRODUCT, Node, ordered

# A variable's number, or the name of a function with its argument.
Atom: TypeAlias = "int | tuple[str, Polynomial]"
# Atoms with their powers.
Monomial: TypeAlias = "frozenset[tuple[Atom, int]]"
Term: TypeAlias = "Polynomial | float"

_MOST_TERMS = 24
_SMALLEST, _LARGEST = 1e-4, 1e4


class NoNormalFormError(ArithmeticError):
    """Rearranging the expression may change more than its rounding, or it is too long to matter."""


class Polynomial:
    def __init__(self, terms: Iterable[tuple[Monomial, float]]) -> None:
        self.terms: dict[Monomial, float] = {}
        for monomial, coefficient in terms:
            earlier = self.terms.get(monomial, 0.0)
            # In floating point `(x + y) - y` is not `x`, and `x * 1e30` overflows.
            if earlier * coefficient < 0 or not _SMALLEST < abs(coefficient) < _LARGEST:
                raise NoNormalFormError
            self.terms[monomial] = earlier + coefficient
        if len(self.terms) > _MOST_TERMS:
            raise NoNormalFormError

    @cached_property
    def variables(self) -> frozenset[int]:
        atoms = {atom for monomial in self.terms for atom, _ in monomial}
        groups = ({atom} if isinstance(atom, int) else atom[1].variables for atom in atoms)
        return frozenset().union(*groups)

    @cached_property
    def _key(self) -> frozenset[tuple[Monomial, bytes]]:
        return frozenset((monomial, struct.pack("f", x)) for monomial, x in self.terms.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __add__(self, other: Term) -> "Polynomial":
        return Polynomial([*self.terms.items(), *polynomial(other).terms.items()])

    def __mul__(self, other: Term) -> "Polynomial":
        return Polynomial(
            (frozenset((Counter(dict(left)) + Counter(dict(right))).items()), x * y)
            for left, x in self.terms.items()
            for right, y in polynomial(other).terms.items()
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Polynomial":
        return self * -1

    def __sub__(self, other: Term) -> "Polynomial":
        return self + -polynomial(other)

    def __rsub__(self, other: Term) -> "Polynomial":
        return -self + other


def polynomial(term: Term) -> Polynomial:
    if isinstance(term, Polynomial):
        return term
    return Polynomial([(frozenset(), term)] if term else [])


def variable(atom: Atom) -> Polynomial:
    return Polynomial([(frozenset({(atom, 1)}), 1.0)])


def call(function: str, argument: Polynomial) -> Polynomial:
    return variable((function, argument))


def reciprocal(x: Polynomial) -> Polynomial:
    if x.terms.keys() == {frozenset()}:
        return polynomial(1 / x.terms[frozenset()])
    return call("reciprocal", x)


def power(x: Polynomial, exponent: Polynomial) -> Polynomial:
    for count in (1, 2, 3):
        if exponent == polynomial(count):
            return math.prod(count * [x], start=polynomial(1))
    raise NoNormalFormError


def step(x: Polynomial) -> Polynomial:
    """0 where `x <= 0`, and 1 elsewhere."""
    for number in x.variables:
        if x == call("relu", variable(number)):
            return step(variable(number))
    return call("step", x)


def _where(condition: Polynomial, x: Polynomial, y: Polynomial) -> Polynomial:
    """Only `where(z <= 0, 0, y)` has a form, which is `step(z) * y`. "le" gives that step."""
    if x.terms:
        raise NoNormalFormError
    return condition * y


OPS: Ops = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg")},
    **{op: partial(call, op) for op in ("relu", "exp", "erf", "tanh")},
    "constant": polynomial,
    "div": lambda x, y: x * reciprocal(y),
    "pow": power,
    "sigmoid": lambda x: reciprocal(1 + call("exp", -x)),
    "le": lambda x, y: step(x - y),
    "where": _where,
    "narrow": lambda x: x,
}


@cache
def leaves(epilogue: Epilogue, output: str) -> tuple[Node, ...]:
    """The products, and then the inputs, that every call reads for this output."""
    used = ordered(x.node for x in epilogue.outputs if x.name == output)
    inputs = (x.node for x in epilogue.inputs if not x.is_optional and x.kind != SCALAR)
    return tuple(node for node in (PRODUCT, UP_PRODUCT, *inputs) if node in used)


@cache
def forms(epilogue: Epilogue, output: str, numbers: Sequence[int]) -> dict[Polynomial, str | None]:
    """The output with each activation, where its `leaves` are the variables of these numbers.

    Scalars are 1, and optional inputs absent. It has no form if one of its nodes has none.
    """
    known: dict[Node, object] = {
        port.node: Factor if port.kind == SCALAR else None for port in epilogue.inputs
    }
    known |= zip(leaves(epilogue, output), map(variable, numbers), strict=True)
    roots = [x.node for x in epilogue.outputs if x.name == output]
    found = {}
    for activation in FORMULAS if epilogue.takes_activation else [None]:
        with suppress(NoNormalFormError, KeyError):
            found[evaluate(roots, OPS, known, activation)[0]] = activation
    return found
