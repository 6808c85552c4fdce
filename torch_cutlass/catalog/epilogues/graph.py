"""An epilogue: its ports, the nodes between them, and its form as text."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from ..abi import MAX_PORTS
from ..dtypes import FP8_TYPES, HALF_TYPES
from .activations import FORMULAS
from .nodes import FLOAT, Node, ordered

FORMAT_VERSION = 1

# How a port lies against the M x N product:
#   scalar  the call's alpha or beta        row     1 x N        column  M x 1
#   matrix  M x N                           pairs   M x N / 2: the even column of each pair
#   mirror  N x M, for the tiles off the diagonal of a triangular kernel
SCALAR, ROW, COLUMN, MATRIX, PAIRS, MIRROR = "scalar", "row", "column", "matrix", "pairs", "mirror"

# Types that follow the call: its operands', its sums', and its `out_dtype`. A kernel with a
# linear epilogue reads or writes RESULT as its own type or as FP32, by a run-time switch.
OPERAND, ACCUMULATOR, RESULT = "operand", "accumulator", "result"
FLOAT_TYPES = (OPERAND, ACCUMULATOR, RESULT, *HALF_TYPES, "f32")
# Inputs of these types are integers: masks, and index vectors.
INDEX_TYPES = ("u8", "s32", "s64")
# Outputs of these types saturate.
BYTE_TYPES = ("s8", *FP8_TYPES)

# The ports that TcEpilogue has fields for, as CUTLASS's kernels fuse them too.
NAMED_PORTS = ("bias", "c", "out")
SCALARS = ("alpha", "beta")
# A kernel reduces the rows of a tile in strips of this many: one warp's share of an MMA.
STRIP_ROWS = 16

_REFUSAL = "not an epilogue: "
_by_id: "WeakValueDictionary[int, Epilogue]" = WeakValueDictionary()


class Input(NamedTuple):
    name: str
    kind: str
    dtype: str = OPERAND
    # A call may leave it out, which drops the terms that it is a factor of.
    is_optional: bool = False

    @property
    def node(self) -> Node:
        return Node("index" if self.dtype in INDEX_TYPES else "input", (), self.name)


class Output(NamedTuple):
    name: str
    node: Node
    kind: str = MATRIX
    dtype: str = OPERAND
    # For a row or a column: "sum" or "max" over the other axis.
    reduction: str | None = None
    is_optional: bool = False


@dataclass(frozen=True, eq=False)
class Epilogue:
    """What happens to the sums of a GEMM. Equal epilogues have equal `text`."""

    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]

    def __post_init__(self) -> None:
        if fault := next((reason for holds, reason in _rules(self) if not holds), None):
            raise ValueError(_REFUSAL + fault)
        _by_id.setdefault(self.id, self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Epilogue) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    @cached_property
    def nodes(self) -> list[Node]:
        return ordered(output.node for output in self.outputs)

    @cached_property
    def products(self) -> int:
        """0 for an epilogue that only maps its inputs, and 2 for a gate."""
        return max((node.value + 1 for node in self.nodes if node.op == "product"), default=0)

    @cached_property
    def ports(self) -> dict[str, Input | Output]:
        """Those that are tensors."""
        ports: tuple[Input | Output, ...] = (*self.inputs, *self.outputs)
        return {port.name: port for port in ports if port.kind != SCALAR}

    @cached_property
    def slots(self) -> dict[str, int]:
        """Each port's place in TcEpilogue.ports, unless it is one of NAMED_PORTS."""
        return {x: i for i, x in enumerate(x for x in self.ports if x not in NAMED_PORTS)}

    @cached_property
    def reductions(self) -> tuple[Output, ...]:
        return tuple(output for output in self.outputs if output.reduction)

    @cached_property
    def reads_matrices(self) -> bool:
        """Whether every call does."""
        return any(x.kind == MATRIX and not x.is_optional for x in self.inputs)

    @cached_property
    def has_pairs(self) -> bool:
        """If so, N must be even."""
        has_node = any(node.op in ("partner", "is_odd") for node in self.nodes)
        return has_node or any(port.kind == PAIRS for port in self.ports.values())

    @cached_property
    def takes_activation(self) -> bool:
        return any(node.op.startswith("activate") and not node.value for node in self.nodes)

    def field(self, struct: Any, name: str) -> Any:
        """A port's TcMatrix, in a TcEpilogue."""
        return getattr(struct, name) if name in NAMED_PORTS else struct.ports[self.slots[name]]

    @cached_property
    def text(self) -> str:
        """JSON. Exported programs hold it, so a change of meaning needs a new FORMAT_VERSION."""
        index = {node: number for number, node in enumerate(self.nodes)}
        document = {
            "format": FORMAT_VERSION,
            "inputs": self.inputs,
            "nodes": [[x.op, [index[arg] for arg in x.args], x.value] for x in self.nodes],
            "outputs": [[x.name, index[x.node], *x[2:]] for x in self.outputs],
        }
        return json.dumps(document, separators=(",", ":"))

    @cached_property
    def id(self) -> int:
        """60 bits of a hash of the text."""
        return int(hashlib.sha256(self.text.encode()).hexdigest()[:15], 16)

    @staticmethod
    def with_id(number: int) -> "Epilogue":
        return _by_id[number]

    @staticmethod
    @cache
    def parse(text: str) -> "Epilogue":
        try:
            document = json.loads(text)
            if (version := document["format"]) != FORMAT_VERSION:
                raise TypeError(f"its format is {version}; this release reads {FORMAT_VERSION}")
            nodes: dict[int, Node] = {}
            for number, (op, args, value) in enumerate(document["nodes"]):
                nodes[number] = Node(op, tuple(nodes[index] for index in args), value)
            outputs = tuple(Output(name, nodes[i], *rest) for name, i, *rest in document["outputs"])
            return Epilogue(tuple(Input(*fields) for fields in document["inputs"]), outputs)
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise ValueError(_REFUSAL + str(error).removeprefix(_REFUSAL)) from None


def _rules(epilogue: Epilogue) -> Iterable[tuple[bool, str]]:
    """The text may come from a file, and generated code has only what passes here."""
    ports: tuple[Input | Output, ...] = (*epilogue.inputs, *epilogue.outputs)
    names = [port.name for port in ports]
    are_words = all(type(x) is str and x.isascii() and x.isidentifier() for x in names)
    yield are_words, "a port's name is no word"
    yield not {"a", "b", "b_up"} & set(names), "a, b and b_up name the operands"
    yield all(type(x.is_optional) is bool for x in ports), "a port is optional or not"
    yield len(set(names)) == len(names), "two ports have one name"
    yield bool(epilogue.outputs), "it has no output"
    yield len(epilogue.slots) <= MAX_PORTS, f"it has more than {MAX_PORTS} ports"
    for name, kind, dtype, is_optional in epilogue.inputs:
        yield kind in (SCALAR, ROW, COLUMN, MATRIX, PAIRS), f"{name} has no known kind"
        yield dtype in (*FLOAT_TYPES, *INDEX_TYPES), f"{name} has no known type"
        yield (kind == SCALAR) == (name in SCALARS), f"the scalars are {SCALARS}"
        yield kind in (ROW, COLUMN) or dtype not in ("s32", "s64"), "indices come as vectors"
        yield not (is_optional and dtype in INDEX_TYPES), "only terms of a sum are optional"
    for name, node, kind, dtype, reduction, _ in epilogue.outputs:
        yield kind in (ROW, COLUMN, MATRIX, PAIRS, MIRROR), f"{name} has no known kind"
        yield dtype in FLOAT_TYPES + BYTE_TYPES * (kind == MATRIX), f"{name} has no known type"
        reductions = ("sum", "max") if kind in (ROW, COLUMN) else (None,)
        yield reduction in reductions, f"the reduction of {name} must be one of {reductions}"
        yield node.type == FLOAT, f"{name} is no float"
        yield name != "out" or kind == MATRIX, "out is a matrix"
    inputs = {port.node for port in epilogue.inputs}
    optional = {port.node for port in epilogue.inputs if port.is_optional}
    for node in epilogue.nodes:
        yield _has_known_value(node, inputs), f"{node.op} cannot take {node.value!r}"
        if optional.intersection(node.args):
            yield node.op in ("add", "mul"), "only terms of a sum are optional"
            optional |= {node} if node.op == "mul" or optional.issuperset(node.args) else set()
    yield not optional & {x.node for x in epilogue.outputs}, "an output is absent with its input"


def _has_known_value(node: Node, inputs: set[Node]) -> bool:
    match node.op, node.value:
        case ("input" | "index", _):
            return node in inputs
        case ("constant", str(text)):
            with suppress(ValueError, OverflowError):
                return float.fromhex(text).hex() == text
        case ("integer", int(number)):
            return type(number) is int and abs(number) < 1 << 63
        case ("product", 0 | 1) | ("round", "bf16" | "f16"):
            return True
        case ("activate" | "activate_grad", name):
            return name is None or name in FORMULAS
    return node.value is None and node.op not in ("constant", "integer", "product", "round")
