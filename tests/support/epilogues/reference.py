"""The least and the greatest value that a right epilogue may give, for each element, in float64.

It shares no arithmetic with the package. Each node's interval is rounded outwards to FP32, so exact
data keep it a point. A condition that rounding could flip allows both of its branches.
"""

import math
from functools import cache, partial, reduce

import torch
import torch.nn.functional as F

from torch_cutlass.catalog.epilogues.graph import COLUMN, PAIRS

HALVES = {"bf16": torch.bfloat16, "f16": torch.float16}
ULP = 2.0**-23
# Non-decreasing functions, with their errors in ULPs: those that CUDA documents, and one more.
RISING = {
    "relu": (torch.relu, 0),
    "floor": (torch.floor, 0),
    "nearest": (torch.round, 0),
    **{op: (getattr(torch, op), 2) for op in ("sqrt", "log", "log1p", "expm1")},
    **{op: (getattr(torch, op), 3) for op in ("exp", "exp2", "tanh", "erf")},
}
# Away from a pole, each has its extremes at the corners.
CORNERED = {
    **{op: (getattr(torch, op), 0) for op in ("add", "sub", "mul", "maximum", "minimum", "neg")},
    "div": (torch.div, 2),
    "pow": (torch.pow, 5),
    "rsqrt": (torch.rsqrt, 3),
}
# Their second derivatives are below 1.
SMOOTH = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
# Of a normal probability, in a kernel whose result is rounded to 16 bits.
NARROW_FIT_ERROR = 4e-6
# No term of a reduction goes through more additions, at the sizes that are tested.
SUM_DEPTH = 64


def _outwards(low, high, ulps=0, error=0):
    def moved(x, sign):
        if ulps:
            x = x * (1 + sign * ulps * ULP * x.sign())
        x = x + sign * error
        near = x.float()
        beyond = near.nextafter(near.new_tensor(sign * math.inf))
        return beyond.where(sign * near < sign * x, near).double()

    return moved(low, -1), moved(high, 1)


def _hull(values):
    return reduce(torch.minimum, values), reduce(torch.maximum, values)


def _cornered(op, *args):
    function, ulps = CORNERED[op]
    corners = (
        [[x] for x in args[0]] if len(args) == 1 else [(x, y) for x in args[0] for y in args[1]]
    )
    assert op != "div" or (args[1][0] * args[1][1] > 0).all()
    return _outwards(*_hull([function(*corner) for corner in corners]), ulps)


def _middle(x):
    return (x[0] + x[1]) / 2, (x[1] - x[0]) / 2


def _activated(name, x, error, is_slope):
    if name in (None, "relu"):
        function = torch.relu if name else torch.clone
        slope = (lambda end: (end > 0).double()) if name else torch.ones_like
        return tuple(map(slope if is_slope else function, x))
    if name == "relu2":
        return _outwards(*(2 * end.relu() if is_slope else end.relu() ** 2 for end in x), 1)
    middle, radius = _middle(x)
    with torch.enable_grad():
        value = SMOOTH[name](middle.requires_grad_())
        (slope,) = torch.autograd.grad(value.sum(), middle)
    value, size = value.detach(), middle.detach().abs() + radius
    error = 4 * ULP + error * (name == "gelu")
    if is_slope:
        # A formula's `1 - tanh ** 2` cancels, and is then scaled by up to x ** 3 / 8.
        return _outwards(slope, slope, 0, radius + error * (2 + size.clamp(max=6) ** 3 / 16))
    return _outwards(value, value, 0, (slope.abs() + radius) * radius + error * size)


def _wave(function, x):
    middle, radius = _middle(x)
    return _outwards(function(middle), function(middle), 3, radius)


# A truth value is (certainly, possibly), so it is an interval too.
OTHERS = {
    "abs": lambda x: (torch.maximum(x[0], -x[1]).relu(), torch.maximum(-x[0], x[1])),
    # The product with log2(e) is rounded, and results below 2 ** -126 are flushed.
    "sigmoid": lambda x: _outwards(*map(torch.sigmoid, _outwards(*x, 1)), 4, 2.0**-126),
    "detach": lambda x: x,
    "sin": partial(_wave, torch.sin),
    "cos": partial(_wave, torch.cos),
    "partner": lambda x: [torch.stack([e[..., 1::2], e[..., ::2]], -1).flatten(-2) for e in x],
    "to_float": lambda x: _outwards(x[0].double(), x[1].double()),
    "lt": lambda x, y: (x[1] < y[0], x[0] < y[1]),
    "le": lambda x, y: (x[1] <= y[0], x[0] <= y[1]),
    "eq": lambda x, y: ((x[1] <= y[0]) & (y[1] <= x[0]), (x[0] <= y[1]) & (y[0] <= x[1])),
    "not": lambda x: (~x[1], ~x[0]),
    "and": lambda x, y: (x[0] & y[0], x[1] & y[1]),
    "or": lambda x, y: (x[0] | y[0], x[1] | y[1]),
    "where": lambda truth, x, y: _hull([x[i].where(end, y[i]) for end in truth for i in (0, 1)]),
}


def _step(node, args, activation, narrow):
    op, x = node.op, args[-1]
    if op in RISING:
        function, ulps = RISING[op]
        return _outwards(*map(function, x), ulps)
    if op in CORNERED:
        return _cornered(op, *args)
    if op.startswith("activate"):
        fit_error, is_slope = NARROW_FIT_ERROR * (narrow.itemsize == 2), op == "activate_grad"
        found = _activated(node.value or activation, x, fit_error, is_slope)
        return _cornered("mul", args[0], found) if is_slope else found
    if op == "round":
        return [end.to(HALVES[node.value]).double() for end in x]
    if op == "narrow":
        return _hull([*x, *(end.to(narrow).double() for end in x)])
    return OTHERS[op](*args)


def bounds(outputs, products, inputs, activation, narrow):
    """For each output, before it is stored. `narrow` is the dtype that such a node may round to.

    `inputs` broadcast against the products. Of the first, only the shape counts if none is read.
    """
    like = products[0]

    @cache
    def interval(node):
        match node.op:
            case "product":
                leaf = products[node.value]
            case "input":
                leaf = inputs[node.value].double()
            case "constant":
                leaf = like.new_tensor(float.fromhex(node.value))
            case "index":
                return (inputs[node.value].long().expand_as(like),) * 2
            case "integer":
                return (torch.full_like(like, node.value, dtype=torch.long),) * 2
            case "is_odd":
                return ((torch.ones_like(like).cumsum(-1) % 2 == 0),) * 2
            case _:
                return _step(node, list(map(interval, node.args)), activation, narrow)
        return tuple(end.expand_as(like) for end in _outwards(leaf, leaf))

    found = [_shaped(output, interval(output.node)) for output in outputs]
    interval.cache_clear()
    return found


def _shaped(output, ends):
    if not output.reduction:
        return tuple(x[..., ::2] if output.kind == PAIRS else x for x in ends)
    low, high = (x if output.kind == COLUMN else x.flatten(0, -2).T for x in ends)
    if output.reduction == "max":
        return low.amax(-1), high.amax(-1)
    total = torch.maximum(low.abs(), high.abs()).sum(-1)
    return _outwards(low.sum(-1), high.sum(-1), 0, min(low.shape[-1], SUM_DEPTH) * ULP / 2 * total)


def stored(x, dtype):
    """Rounding never changes an order, so it takes bounds to bounds. 8-bit types saturate."""
    if dtype.itemsize == 1:
        limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
        x = (x if dtype.is_floating_point else x.round()).clamp(limits.min, limits.max)
    return x.to(dtype).double()
