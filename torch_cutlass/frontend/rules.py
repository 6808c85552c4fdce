"""ATen's elementwise ops as an epilogue's nodes. Each has PyTorch's gradient at its kinks.

The branch that a `where` does not take gets a gradient of zero, which an infinite slope would turn
into NaN. So a rule first makes that branch's argument harmless.
"""

import math
from collections.abc import Callable
from functools import partial

from ..catalog.epilogues.nodes import (
    BOOL,
    FLOAT,
    INTEGER,
    UNARY,
    Node,
    Term,
    apply,
    constant,
    exp,
    tanh,
    where,
)

_abs, _floor, _nearest, _log, _log1p, _expm1 = (
    partial(apply, op) for op in ("abs", "floor", "nearest", "log", "log1p", "expm1")
)
_and, _or, _not, _eq = (partial(apply, op) for op in ("and", "or", "not", "eq"))


def as_float(x: Term) -> Node:
    node = constant(x)
    return node if node.type == FLOAT else apply("to_float", node)


def as_truth(x: Term) -> Node:
    node = constant(x)
    if node.type == BOOL:
        return node
    return _not(_eq(node, Node("integer", (), 0) if node.type == INTEGER else 0))


def truncated(x: Node) -> Node:
    return where(x < 0, -_floor(-x), _floor(x))


def _is_nan(x: Term) -> Node:
    return _not(_eq(x, x))


def _sign(x: Node) -> Node:
    """The floor gives it a gradient, of zero."""
    return where(_eq(x, 0), _floor(_abs(x)), as_float(x > 0) - as_float(x < 0))


def _clamp(x: Node, min: Node | float | None = None, max: Node | float | None = None) -> Node:
    """At a bound the gradient goes to `x`."""
    for bound, op in ((min, Node.__lt__), (max, Node.__gt__)):
        if bound is not None:
            passes = op(x, bound)
            is_number = not isinstance(bound, Node) and not math.isnan(bound)
            x = where(passes if is_number else _or(passes, _is_nan(bound)), bound, x)
    return x


def _hardtanh(x: Node, min_val: float = -1, max_val: float = 1) -> Node:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def _power(x: Term, exponent: Term) -> Node:
    x = constant(x)
    if isinstance(exponent, Node):
        return apply("pow", x, exponent)
    if exponent in (0.5, -0.5):
        return apply("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent in (-1, -2):
        return 1 / _power(x, -exponent)
    return x if exponent == 1 else (x**2) ** 2 if exponent == 4 else x**exponent


def _divide(x: Term, y: Term, rounding_mode: str | None = None) -> Node:
    if rounding_mode is not None:
        raise NotImplementedError("it has a rounding_mode; round the quotient instead")
    return apply("div", x, y)


def _round(x: Node, decimals: int = 0) -> Node:
    return _nearest(x * 10.0**decimals) / 10.0**decimals if decimals else _nearest(x)


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    is_linear = x * beta > threshold
    return where(is_linear, x, _log1p(exp(where(is_linear, 0, x * beta))) * (1 / beta))


def _elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    return where(x > 0, x * scale, _expm1(where(x > 0, 0, x) * input_scale) * (alpha * scale))


def _lerp(start: Node, end: Node, weight: Term) -> Node:
    """Exact at both ends."""
    weight, span = constant(weight), end - start
    return where(_abs(weight) < 0.5, start + weight * span, end - span * (1 - weight))


def _nan_to_num(x: Node, nan: float | None, posinf: float, neginf: float) -> Node:
    finite = where(_eq(x, math.inf), posinf, where(_eq(x, -math.inf), neginf, x))
    return where(_is_nan(x), nan or 0, finite)


def _logaddexp(x: Node, y: Node) -> Node:
    return apply("maximum", x, y) + _log1p(exp(-_abs(where(_eq(x, y), 0, x - y))))


# Their tensors come as floats.
ARITHMETIC: dict[str, Callable[..., Node]] = {
    **{op: partial(apply, op) for op in (*UNARY, "mul", "maximum", "minimum") if op != "nearest"},
    "add": lambda x, y, alpha=1: apply("add", x, apply("mul", y, alpha)),
    "sub": lambda x, y, alpha=1: apply("sub", x, apply("mul", y, alpha)),
    "rsub": lambda x, y, alpha=1: apply("sub", y, apply("mul", x, alpha)),
    "div": _divide,
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "addcmul": lambda x, y, z, value=1: x + y * value * z,
    "addcdiv": lambda x, y, z, value=1: x + y * value / z,
    "lerp": _lerp,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, bound: _clamp(x, None, bound),
    "sign": _sign,
    "sgn": _sign,
    "round": _round,
    "ceil": lambda x: -_floor(-x),
    "trunc": truncated,
    "frac": lambda x: x - truncated(x),
    "exp2": lambda x: apply("pow", 2, x),
    "log2": lambda x: _log(x) * math.log2(math.e),
    "log10": lambda x: _log(x) * math.log10(math.e),
    "logaddexp": _logaddexp,
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "sinh": lambda x: 0.5 * (_expm1(x) - _expm1(-x)),
    "cosh": lambda x: 0.5 * (exp(x) + exp(-x)),
    "isnan": _is_nan,
    "isinf": lambda x: _eq(_abs(x), math.inf),
    "nan_to_num": _nan_to_num,
    "gelu": lambda x, approximate="none": apply(
        "activate", x, value="gelu" if approximate == "none" else "gelu_tanh"
    ),
    "silu": lambda x: apply("activate", x, value="silu"),
    "mish": lambda x: x * tanh(_softplus(x)),
    "softplus": _softplus,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: (_hardtanh(x, -3, 3) + 3) / 6,
    "hardswish": lambda x: x * (_hardtanh(x, -3, 3) + 3) / 6,
    "hardshrink": lambda x, lambd=0.5: where(_abs(x) <= lambd, 0, x),
    "softshrink": lambda x, lambd=0.5: where(_abs(x) <= lambd, 0, x - where(x > 0, lambd, -lambd)),
    "log_sigmoid_forward": lambda x: apply("minimum", x, 0) - _log1p(exp(-_abs(x))),
}

# Both arguments come as floats, or both as integers.
COMPARISONS: dict[str, Callable[[Node, Node], Node]] = {
    "lt": Node.__lt__,
    "le": Node.__le__,
    "gt": Node.__gt__,
    "ge": Node.__ge__,
    "eq": _eq,
    "ne": lambda x, y: _not(_eq(x, y)),
}

_CONNECTIVES: dict[str, Callable[..., Node]] = {
    "and": _and,
    "or": _or,
    "not": _not,
    "xor": lambda x, y: _and(_or(x, y), _not(_and(x, y))),
}
# Their arguments come as truth values.
LOGIC = {f"{kind}_{op}": f for op, f in _CONNECTIVES.items() for kind in ("logical", "bitwise")}

# They pass values on unchanged, so these may be integers too.
SELECTIONS: dict[str, Callable[..., Term]] = {
    **dict.fromkeys(("_to_copy", "clone", "lift_fresh", "scalar_tensor"), lambda x: x),
    **dict.fromkeys(("copy", "fill", "full_like"), lambda _, x, *__: x),
    **dict.fromkeys(("zero", "zeros_like", "empty_like"), lambda _: 0),
    "ones_like": lambda _: 1,
    "where": lambda mask, x, y: where(as_truth(mask), as_float(x), as_float(y)),
    "masked_fill": lambda x, mask, y: where(as_truth(mask), as_float(y), as_float(x)),
}
