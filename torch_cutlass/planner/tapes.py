"""A trace in the form that the launcher runs: csrc/launcher/trace_abi.h."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .plan import Patch, Plan
from .tracing import AXIS, CEILING, CONSTANT, GUARD, Symbol, Trace


class Tape(NamedTuple):
    # Three numbers for each TcInstruction.
    code: list[int]
    constants: list[float]
    # The instruction that computes each output.
    outputs: list[int]


def selector_tape(trace: Trace) -> Tape:
    """Holds where planning comes to the same question. Its outputs are the size class."""
    return _tape(trace, trace.selector_length, trace.size_class)


def template_tape(trace: Trace, plan: Plan) -> tuple[Tape, list[int]]:
    """Holds where planning, given the same answer, ends in this plan. Then come its TcPatches."""
    patches = list(_patches(plan))
    tape = _tape(trace, len(trace.nodes), [patch.symbol for _, patch in patches])
    pairs = zip(patches, tape.outputs, strict=True)
    return tape, [x for (part, patch), value in pairs for x in (part, *patch[:2], value)]


def _patches(plan: Plan) -> Iterator[tuple[int, Patch]]:
    buffers = (*plan.results, *plan.workspace)
    for part, buffer in enumerate(buffers):
        for position, value in enumerate((*buffer.shape, *buffer.strides)):
            if isinstance(value, Symbol):
                yield part, Patch(position, 8, value)
    for part, step in enumerate(plan.steps, len(buffers)):
        yield from ((part, patch) for patch in step.patches)


def _tape(trace: Trace, length: int, outputs: Iterable[Symbol]) -> Tape:
    """Of the first `length` nodes, without those that no guard or output needs."""
    nodes, wanted = trace.nodes[:length], [symbol.index for symbol in outputs]
    needed = set(wanted)
    for index, (opcode, x, y) in reversed(list(enumerate(nodes))):
        if opcode == GUARD or (index in needed and opcode not in (AXIS, CONSTANT)):
            needed.update((index, x) if opcode in (GUARD, CEILING) else (x, y))

    places = {index: place for place, index in enumerate(sorted(needed))}
    code: list[int] = []
    constants: list[float] = []
    for index in places:
        opcode, x, y = nodes[index]
        if opcode == AXIS:
            code += opcode, x, 0
        elif opcode == CONSTANT:
            code += opcode, len(constants), 0
            constants.append(x)
        elif opcode == CEILING:
            code += opcode, places[x], len(constants)
            constants += len(y), *y
        else:
            code += opcode, places[x], y if opcode == GUARD else places[y]
    return Tape(code, constants, [places[index] for index in wanted])
