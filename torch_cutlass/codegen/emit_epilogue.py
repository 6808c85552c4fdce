"""Epilogue -> C++: the activations, and the graphs that csrc/launcher/finish.cuh runs.

Only numbers reach the source. Ports go by their index, never by their name.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from textwrap import indent
from typing import Any

from ..catalog.epilogues.activations import CODES
from ..catalog.epilogues.definitions.linear import LINEAR
from ..catalog.epilogues.evaluation import Ops, evaluate, on_pairs
from ..catalog.epilogues.graph import (
    BYTE_TYPES,
    COLUMN,
    INDEX_TYPES,
    NAMED_PORTS,
    PAIRS,
    RESULT,
    ROW,
    SCALAR,
    Epilogue,
    Input,
    Output,
)
from ..catalog.epilogues.nodes import Node, apply

_LIBRARY = ("abs", "floor", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos")
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "=="}
_EXPRESSIONS = {
    **{op: f"std::{op}({{}})" for op in _LIBRARY},
    **{op: f"{{}} {sign} {{}}" for op, sign in (_INFIX | {"and": "&&", "or": "||"}).items()},
    **{op: f"{op}({{}}, {{}})" for op in ("maximum", "minimum")},
    "exp2": "std::exp2({})",
    "pow": "std::pow({}, {})",
    "neg": "-{}",
    "not": "!{}",
    "relu": "{0} < 0 ? Value(0) : {0}",
    "nearest": "std::nearbyint({})",
    "rsqrt": "1 / std::sqrt({})",
    "sigmoid": "1 / (1 + std::exp(-{}))",
    "where": "{} ? {} : {}",
    "to_float": "Value({})",
    "integer": "int64_t{{{}}}",
}
_HALVES = {"bf16": "__nv_bfloat16", "f16": "__half"}
_INDICES = {"u8": "uint8_t", "s32": "int32_t", "s64": "int64_t"}
_DEVICE = "__device__ __forceinline__"


def _constant(number: float) -> str:
    if math.isfinite(number):
        return f"Value({number.hex()})"
    return f"Value({'NAN' if math.isnan(number) else '-INFINITY' if number < 0 else 'INFINITY'})"


def _ops(lines: list[str]) -> dict[str, Callable[..., str]]:
    """Each adds a statement to `lines`, and returns the name that it defines."""

    def define(template: str, *args: Any) -> str:
        lines.append(f"const auto v{len(lines)} = {template.format(*args)};")
        return f"v{len(lines) - 1}"

    def activation(function: str, *args: str) -> str:
        has_name = args[-1] in CODES
        code = CODES[args[-1]] if has_name else "call.activation"
        return define(f"{function}({code}, {', '.join(args[: len(args) - has_name])})")

    return {
        **{op: partial(define, template) for op, template in _EXPRESSIONS.items()},
        **{op: partial(activation, op) for op in ("activate", "activate_grad")},
        "constant": _constant,
        "bool": lambda value: str(value).lower(),
        "round": lambda x, dtype: define(f"rounded<{_HALVES[dtype]}>({x})"),
        "narrow": lambda x: x,
    }


def activations_source() -> str:
    """Defines what csrc/launcher/math.cuh declares."""

    def function(op: str, *names: str) -> str:
        cases, inputs = [], {Node("input", (), name): name for name in names}
        for name, code in list(CODES.items())[1:]:
            lines: list[str] = []
            ops: Ops = {x: f for x, f in _ops(lines).items() if not x.startswith("activate")}
            (result,) = evaluate([apply(op, *inputs, value=name)], ops, inputs)
            cases.append(_block(f"case {code}:", [*lines, f"return {result};"]))
        parameters = ", ".join(f"Value {name}" for name in names)
        head = f"template <class Value>\n{_DEVICE} Value {op}(int activation, {parameters})"
        return _block(head, [_block("switch (activation)", cases), f"return {names[0]};"])

    functions = [function("activate", "x"), function("activate_grad", "gradient", "x")]
    return '#include "launcher/math.cuh"\n\n' + _block("namespace tc", functions) + "\n"


def finish_source(epilogues: Sequence[Epilogue], types: str = "float, double") -> str:
    """A library's `tc_finish`, which computes in one of these C++ types."""
    cases = [
        f"case {x.id}: return "
        + (f"finish_linear<E{x.id}>(args);" if x == LINEAR else f"finish<E{x.id}, {types}>(args);")
        for x in epilogues
    ]
    body = [_block("switch (args.epilogue.id)", cases), "return TC_REFUSED;"]
    parts = [*map(_graph, epilogues), _block("int finish_any(const TcFinishArgs& args)", body)]
    return "\n".join(
        [
            activations_source(),
            '#include "launcher/finish.cuh"\n',
            _block("namespace tc", [_block("namespace", parts)]),
            "TC_DEFINE_ENTRY(finish, tc::finish_any)\n",
        ]
    )


def _block(head: str, lines: Sequence[str]) -> str:
    return f"{head} {{\n" + indent("\n".join(lines), "  ") + "\n}"


def _graph(epilogue: Epilogue) -> str:
    ports = list(epilogue.ports.values())
    fields = (x if x in NAMED_PORTS else f"ports[{epilogue.slots[x]}]" for x in epilogue.ports)
    rows = [(ports.index(x), _is_maximum(x)) for x in epilogue.reductions if x.kind == ROW]
    writes_bytes = [x.dtype in BYTE_TYPES or (x.name, x.dtype) == ("out", RESULT) for x in ports]
    constants = {
        "kProducts": epilogue.products,
        "kPorts": len(ports),
        "kRowVectors": len(rows),
        "kIndexPorts": sum((x.dtype in INDEX_TYPES) << i for i, x in enumerate(ports)),
        "kBytePorts": sum(flag << i for i, flag in enumerate(writes_bytes)),
    }
    call = "const FinishCall<Value, kPorts>& call, const Place& place"
    strip = [
        *(f"Run<Value> r{i} = Run<Value>::empty({is_maximum});" for i, is_maximum in rows),
        _block(
            f"{_DEVICE} void store({call}) const",
            [f"r{i}.store(call.ports[{i}], place);" for i, _ in rows],
        ),
    ]
    members = [
        *(f"static constexpr int {name} = {value};" for name, value in constants.items()),
        _block(
            "static void gather(const TcEpilogue& epilogue, TcMatrix* ports)",
            [f"ports[{i}] = epilogue.{field};" for i, field in enumerate(fields)],
        ),
        _block("template <class Value>\nstruct Strip", strip) + ";",
        _block(
            f"template <class Value>\nstatic {_DEVICE} void apply({call}, "
            "const Run<Value>* products, Strip<Value>& strip)",
            list(_statements(epilogue, writes_bytes)),
        ),
    ]
    return _block(f"struct E{epilogue.id}", members) + ";"


def _statements(epilogue: Epilogue, writes_bytes: Sequence[bool]) -> Iterator[str]:
    """Run `p<i>` is that of port i. The loop takes a pair of columns at a time."""
    index = {name: i for i, name in enumerate(epilogue.ports)}
    elements = {Node("product", (), i): f"products[{i}].values[{{}}]" for i in (0, 1)}
    for port in epilogue.inputs:
        elements[port.node] = _element(port, i := index.get(port.name, 0))
        if port.kind != SCALAR and port.dtype not in INDEX_TYPES:
            load = "load_pairs<Value>" if port.kind == PAIRS else "Run<Value>::load"
            yield f"const auto p{i} = {load}(call.ports[{i}], place);"
    yield from (f"Run<Value> p{index[output.name]};" for output in epilogue.outputs)

    lines: list[str] = []
    known = {node: (text.format("i"), text.format("i + 1")) for node, text in elements.items()}
    results = evaluate([x.node for x in epilogue.outputs], on_pairs(_ops(lines)), known)
    for output, pair in zip(epilogue.outputs, results, strict=True):
        lines += [f"p{index[output.name]}.values[i + {j}] = {x};" for j, x in enumerate(pair)]
    yield _block("#pragma unroll\nfor (int i = 0; i < Run<Value>::kLength; i += 2)", lines)

    for output in epilogue.outputs:
        i = index[output.name]
        arguments = f"p{i}, call.ports[{i}], place"
        yield {
            ROW: f"strip.r{i}.merge(p{i}.values, {_is_maximum(output)});",
            COLUMN: f"store_partial({arguments}, {_is_maximum(output)});",
            PAIRS: f"store_pairs({arguments});",
        }.get(
            output.kind,
            f"store_any({arguments});"
            if writes_bytes[i]
            else f"p{i}.store(call.ports[{i}], place);",
        )


def _element(port: Input, index: int) -> str:
    """With {} for its place in the run."""
    if port.kind == SCALAR:
        return "call.alpha" if port.name == "alpha" else "call.beta"
    if port.dtype in INDEX_TYPES:
        return f"load_index<{_INDICES[port.dtype]}>(call.ports[{index}], place, {{}})"
    return f"p{index}.values[{{}}]"


def _is_maximum(output: Output) -> str:
    return str(output.reduction == "max").lower()
