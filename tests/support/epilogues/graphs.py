"""Seeded random epilogues. Nodes and ports are dealt from decks, so few seeds cover them all."""

from functools import cache, partial
from itertools import product
from random import Random

from torch_cutlass.catalog.epilogues.graph import (
    ACCUMULATOR,
    BYTE_TYPES,
    COLUMN,
    INDEX_TYPES,
    MATRIX,
    OPERAND,
    PAIRS,
    ROW,
    Epilogue,
    Input,
    Output,
)
from torch_cutlass.catalog.epilogues.nodes import IS_ODD, Node, apply, narrow, partner, where

SEEDS = range(40)
# These already go through every deck.
FEW_SEEDS = range(10)
FLOATS = (OPERAND, ACCUMULATOR, "bf16", "f16", "f32")
INPUTS = (*product((ROW, COLUMN), FLOATS + INDEX_TYPES), *product([MATRIX], (*FLOATS, "u8")))
# Matrices share one ring, so they come twice as often.
INPUT_DECK = INPUTS + INPUTS[-6:]
OUTPUTS = (
    *product([MATRIX], FLOATS + BYTE_TYPES, [None]),
    *product([PAIRS], FLOATS, [None]),
    *product((ROW, COLUMN), (OPERAND, "f32"), ("sum", "max")),
)
# Where the products are narrowed: nowhere, at once, after row vectors, or after all inputs.
CUTS = ("nowhere", "at once", "nowhere", "after rows", "after all")
# What index ports are compared with. The large one needs the high word of an int64.
INTEGERS = (1, 2, -1, (1 << 32) + 1)


def _positive(x):
    return apply("abs", x) + 0.5


def _unary(op, inside=lambda x: x, **value):
    return lambda x, y: apply(op, inside(x), **value) + y * 0.25


# Each goes on from `x` with a value `y` of at most 8 or so, within its function's domain.
STEPS = (
    *(partial(apply, op) for op in ("add", "sub", "mul", "maximum", "minimum")),
    *map(
        _unary, ("neg", "abs", "relu", "floor", "nearest", "sigmoid", "tanh", "erf", "sin", "cos")
    ),
    *(_unary(op, _positive) for op in ("sqrt", "rsqrt", "log", "log1p")),
    *(_unary(op, lambda x: apply("minimum", x, 2)) for op in ("exp", "expm1")),
    *(_unary("round", value=dtype) for dtype in ("bf16", "f16")),
    _unary("activate"),
    lambda x, y: apply("activate", x, value="relu") + apply("activate", y * 0.25, value="relu2"),
    *(_unary("activate", value=name) for name in ("gelu", "gelu_tanh")),
    lambda x, y: apply("activate", x, value="silu") + apply("activate", y, value="quick_gelu") / 4,
    lambda x, y: apply("activate_grad", y, x) + x,
    lambda x, y: apply("activate_grad", x, y, value="gelu"),
    lambda x, y: x / _positive(y),
    lambda x, y: x / 3 - y * y,
    lambda x, y: _positive(x) ** (y * 0.125),
    lambda x, y: where(x < y, x, -y),
    lambda x, y: where(apply("or", x <= y, apply("eq", y, 1)), x * 0.5, 1.5 - x),
    lambda x, y: x * apply("to_float", apply("and", y > -1, apply("not", x > 2))),
    lambda x, y: apply("maximum", where(y < 0, float("-inf"), x), x - 1),
    lambda x, y: x * y + where(IS_ODD, partner(x), -partner(x)),
    lambda x, y: apply("exp2", partner(y) * 0.25) - x,
    lambda x, y: x - apply("detach", x * y),
)


def _dealt(deck, seed, count):
    """Seed after seed takes the next cards, and the deck is shuffled when it runs out."""
    places = (divmod(seed * count + index, len(deck)) for index in range(count))
    return [Random(turn).sample(deck, len(deck))[place] for turn, place in places]


def _as_float(port, indices, random):
    if port.dtype not in INDEX_TYPES:
        return port.node
    if random.random() < 0.3:
        return apply("minimum", apply("to_float", port.node), 3)
    others = [x.node for x in indices if x != port]
    fitting = INTEGERS[: {"u8": 2, "s32": 3, "s64": 4}[port.dtype]]
    other = random.choice(others) if others else Node("integer", (), random.choice(fitting))
    return where(apply(random.choice(("eq", "lt", "le")), port.node, other), 1.5, -0.75)


@cache
def random_epilogue(seed):
    random, cut = Random(seed), CUTS[seed % len(CUTS)]
    inputs = [Input(f"x{i}", *card) for i, card in enumerate(_dealt(INPUT_DECK, seed, 3))]
    indices = [port for port in inputs if port.dtype in INDEX_TYPES]
    values = {port: _as_float(port, indices, random) for port in inputs}
    products = [Node("product", (), index) for index in range(1 + (seed % 3 == 2))]
    kinds = {"after rows": [ROW], "after all": [ROW, COLUMN, MATRIX]}.get(cut, [])
    for port in sorted((x for x in inputs if x.kind in kinds), key=lambda x: x.kind != ROW):
        early = values[port] if port.kind == ROW else values.pop(port)
        products = [apply(random.choice(("add", "mul")), x, early) for x in products]
    if cut != "nowhere":
        products = [narrow(x) for x in products]

    chain, others = [products[0]], [*products[1:], *values.values()]
    random.shuffle(others)
    for step in _dealt(STEPS, seed, 4):
        chain.append(step(chain[-1], others.pop() if others else 1 - products[-1]))

    outputs = []
    for index, (kind, dtype, reduction) in enumerate(_dealt(OUTPUTS, seed, 3)):
        node = random.choice(chain) if index else chain[-1]
        if dtype in BYTE_TYPES:
            # Some of these saturate.
            node = node * {"s8": 40, "e4m3": 150, "e5m2": 2e4}[dtype]
        elif reduction and random.random() < 0.3:
            node = apply("round", node, value="bf16")
        name = "out" if (index, kind) == (0, MATRIX) else f"y{index}"
        outputs.append(Output(name, node, kind, dtype, reduction, index == 2 and seed % 2 == 1))
    return Epilogue(tuple(inputs), tuple(outputs))


def has_backward(epilogue):
    return all(node.op != "activate_grad" for node in epilogue.nodes)
