"""Translates a tape into an epilogue. That takes milliseconds, so the results are cached."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from threading import Thread
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..catalog.epilogues import nodes
from ..catalog.epilogues.backward import REDUCED, saving
from ..catalog.epilogues.graph import ACCUMULATOR, COLUMN, MATRIX, ROW, Epilogue, Input, Output
from ..catalog.epilogues.nodes import BOOL, Node
from ..compat import constant_for_dynamo
from ..ops.fused.epilogue_gradients import gradient_path
from ..runtime.dtypes import FLOAT_DTYPES, FP8_DTYPES, INDEX_DTYPES, storage_type
from ..runtime.epilogue_packs import built_kinds
from . import tape
from .aten_mode import NodeMode, Value
from .rules import as_float, as_truth
from .tape import MAX_NODES, MAX_RESULTS, MAX_TENSORS, Step, Steps, fail, refuse

Result = TypeVar("Result")
_CPU = torch.device("cpu")
_CACHED_TAPES = 1024
_WIDENED = {torch.int8: torch.int32, torch.int16: torch.int32, torch.float64: torch.float32}


class _NoNodesError(RuntimeError):
    """PyTorch could run the op, if it had the values."""


class Program(NamedTuple):
    """How a call runs its tape. Dynamo takes it as a constant."""

    graph: str
    # For each input port: its step of the tape, and the dtype to cast that to, if any.
    feeds: tuple[tuple[int, torch.dtype | None], ...]
    # The inputs of which only the shape reaches a result.
    unread: tuple[int, ...]
    # For each output: the dtype that its bytes stand for, if it is not their own.
    casts: tuple[torch.dtype | None, ...]


@dataclass
class Replay:
    """A tape's values, in order."""

    dtypes: list[torch.dtype | None] = field(default_factory=list)
    values: list[Value | None] = field(default_factory=list)
    # Each step that is an output, with its value as it was then.
    outputs: list[tuple[Step, Value]] = field(default_factory=list)
    ends_with_effects: bool = False


@constant_for_dynamo
def facts_of(steps: Steps, default: torch.dtype, index: int) -> tuple[Any, tuple[int, ...]]:
    """A value's dtype, and the steps that compute it unless one of them is the product."""
    replay = _replayed(steps, default)
    value = replay.values[index]
    return replay.dtypes[index], tuple(
        sorted(value.sources)
    ) if value and 0 not in value.sources else ()


@constant_for_dynamo
def leaves_of(steps: Steps, default: torch.dtype, index: int) -> tuple[int, ...]:
    """The steps, of the product and the inputs, that a value's gradient reaches."""
    return _leaves(steps, default, index)


@lru_cache(_CACHED_TAPES)
def _leaves(steps: Steps, default: torch.dtype, index: int) -> tuple[int, ...]:
    value = _replayed(steps, default).values[index]
    path = gradient_path(value.node) if value else set()
    leaves = {step: Node("input", (), name) for step, name in _input_names(steps).items()}
    return tuple(step for step, node in {0: nodes.PRODUCT, **leaves}.items() if node in path)


@constant_for_dynamo
def runs_before(steps: Steps, default: torch.dtype) -> bool:
    """Whether the last step, which does not read the product, is left to PyTorch.

    It must have no effects, and either have no nodes or read integers that no port takes.
    """
    return _runs_before(steps, default)


@lru_cache(_CACHED_TAPES)
def _runs_before(steps: Steps, default: torch.dtype) -> bool:
    _replayed(steps[:-1], default)
    try:
        if _replayed(steps, default).ends_with_effects:
            return False
    except _NoNodesError:
        return True
    read = (steps[index] for tag, index in steps[-1][2] if tag == tape.VALUE)
    return any(
        step[0] == tape.INPUT
        and _WIDENED.get(step[1], step[1]) in INDEX_DTYPES
        and all(_varies(step[2]))
        for step in read
    )


def terms_port(output: int) -> str:
    """The optional output that holds the terms of this maximum."""
    return f"{REDUCED}result{output}"


@constant_for_dynamo
def program_of(steps: Steps, default: torch.dtype) -> Any:
    """The fields of a Program. The default dtype is an argument since promotion depends on it."""
    return _program(steps, default)


def forget_programs() -> None:
    """For when the cache has gained a pack."""
    _program.cache_clear()


@lru_cache(_CACHED_TAPES)
def _program(steps: Steps, default: torch.dtype) -> tuple[Any, ...]:
    return tuple(translate(steps, default, prefers_built=True))


def translate(steps: Steps, default: torch.dtype, *, prefers_built: bool) -> Program:
    replay, wide = _replayed(steps, default), steps[0][1]
    if not replay.outputs:
        fail("no result of the function depends on the product")
    if len(replay.outputs) > MAX_RESULTS:
        fail(f"the function has {len(replay.outputs)} results, and the limit is {MAX_RESULTS}")
    reached = nodes.ordered(value.node for _, value in replay.outputs)
    if len(reached) > MAX_NODES:
        fail(f"the function takes {len(reached)} nodes, and the limit is {MAX_NODES}")
    read = {node.value for node in reached if node.op in ("input", "index")}
    names = _input_names(steps)
    used = [index for index, name in names.items() if name in read]
    if len(used) > MAX_TENSORS:
        fail(f"the function reads {len(used)} tensors, and the limit is {MAX_TENSORS}")

    inputs = [_input_port(names[index], steps[index], steps[0]) for index in used]
    outputs, casts = _output_ports(replay, wide)
    epilogue = saving(Epilogue(tuple(inputs), outputs))
    if prefers_built:
        epilogue = _as_built(epilogue, [steps[index][2] for index in used])
    sources = frozenset().union(*(value.sources for _, value in replay.outputs))
    return Program(
        epilogue.text,
        tuple((index, _feed_cast(steps[index][1], wide)) for index in used),
        tuple(index for index in names if index in sources and index not in used),
        casts,
    )


def _input_names(steps: Steps) -> dict[int, str]:
    """The user's own names never reach a graph."""
    indices = [index for index, step in enumerate(steps) if step[0] == tape.INPUT]
    return {index: f"tensor{number}" for number, index in enumerate(indices)}


def _feed_cast(dtype: torch.dtype, wide: torch.dtype) -> torch.dtype | None:
    return None if dtype == wide else _WIDENED.get(dtype)


def _input_port(name: str, step: Step, product: Step) -> Input:
    """Where M or N is 1, it takes the kind that serves any size."""
    (_, dtype, ones), (_, wide, product_ones) = step, product
    given, dtype = dtype, _feed_cast(dtype, wide) or dtype
    if dtype not in (*FLOAT_DTYPES, *INDEX_DTYPES, wide, torch.bool, torch.uint8):
        refuse(name, f"it is {dtype}")
    has_rows, has_columns = _varies(ones)
    if dtype in INDEX_DTYPES and has_rows and has_columns:
        refuse(name, f"it is a matrix of {given}; cast it to a float or to bool first")
    if dtype not in INDEX_DTYPES:
        has_rows |= len(ones) > 1 and all(product_ones[:-1])
        has_columns |= len(ones) > 0 and product_ones[-1]
    kind = (MATRIX if has_columns else COLUMN) if has_rows else ROW
    return Input(name, kind, _port_type(torch.uint8 if dtype == torch.bool else dtype))


def _port_type(dtype: torch.dtype) -> str:
    return ACCUMULATOR if dtype == torch.float64 else storage_type(dtype).name


def _varies(ones: Sequence[bool]) -> tuple[bool, bool]:
    """Whether a tensor does from row to row, and from column to column."""
    return not all(ones[:-1]), not all(ones[-1:])


def _output_ports(
    replay: Replay, wide: torch.dtype
) -> tuple[tuple[Output, ...], tuple[torch.dtype | None, ...]]:
    ports: list[Output] = []
    casts = []
    for (_, index, kind, reduction, reduced_dtype), value in replay.outputs:
        node, dtype = value.node, replay.dtypes[index] or wide
        is_byte = not dtype.is_floating_point
        if is_byte and node.type != BOOL and (reduction or dtype != torch.int8):
            refuse(
                f"a {reduction or 'result'} of {dtype}", "it must be made from a float or a mask"
            )
        if reduction and dtype in FP8_DTYPES:
            refuse(f"a {reduction} of {dtype}", "FP8 is only for results")
        port_type = _port_type(reduced_dtype or (torch.int8 if is_byte else dtype))
        # The store rounds.
        if not reduction and (node.op, node.value) == ("round", port_type):
            node = node.args[0]
        is_first = kind == MATRIX and all(port.kind != MATRIX for port in ports)
        name = "out" if is_first else f"result{len(ports)}"
        ports.append(Output(name, as_float(node), kind, port_type, reduction))
        casts.append(dtype if is_byte and not reduction and dtype != torch.int8 else None)
    return tuple(ports), tuple(casts)


def _as_built(epilogue: Epilogue, shapes: Sequence[Sequence[bool]]) -> Epilogue:
    """A tensor also fits a port that varies where the tensor does not."""

    def fits(kind: str, ones: Sequence[bool]) -> bool:
        has_rows, has_columns = _varies(ones)
        return not ((has_rows and kind == ROW) or (has_columns and kind == COLUMN))

    fitting = [kinds for kinds in built_kinds(epilogue) if all(map(fits, kinds, shapes))]
    if not fitting or tuple(port.kind for port in epilogue.inputs) in fitting:
        return epilogue
    kinds = min(fitting, key=lambda kinds: kinds.count(MATRIX))
    inputs = (port._replace(kind=kind) for port, kind in zip(epilogue.inputs, kinds, strict=True))
    return Epilogue(tuple(inputs), epilogue.outputs)


@lru_cache(_CACHED_TAPES)
def _replayed(steps: Steps, default: torch.dtype) -> Replay:
    return _undisturbed(lambda: _replay(steps))


def _undisturbed(work: Callable[[], Result]) -> Result:
    """A new thread has none of the caller's modes: tracers, autocast or `torch.func` transforms."""
    outcome: list[Any] = []

    def run() -> None:
        try:
            outcome.append(work())
        except Exception as error:
            outcome.append(error)

    thread = Thread(target=run)
    thread.start()
    thread.join()
    if isinstance(outcome[0], Exception):
        raise outcome.pop()
    result: Result = outcome[0]
    return result


def _replay(steps: Steps) -> Replay:
    mode, names = NodeMode(steps[0][1]), _input_names(steps)
    replay = Replay()
    tensors: list[Tensor | None] = []
    for index, step in enumerate(steps):
        x = None
        if step[0] == tape.CALL:
            x = _called(mode, step, tensors)
            mode.value_of(x).sources |= {index}
        elif step[0] == tape.OUTPUT:
            if value := replay.values[step[1]]:
                replay.outputs.append((step, Value(value.node, value.sources)))
        else:
            x = _stand_in(mode, step, index, names.get(index))
        tensors.append(x)
        replay.dtypes.append(None if x is None else x.dtype)
        replay.values.append(None if x is None else mode.value_of(x))
    replay.ends_with_effects = mode.has_effects
    return replay


def _stand_in(mode: NodeMode, step: Step, index: int, name: str | None) -> Tensor:
    """Each axis that is not broadcast has size 2. The product has no name."""
    _, dtype, ones = step
    x = torch.ones([1 if is_one and name else 2 for is_one in ones], dtype=dtype, device=_CPU)
    if name is None:
        return mode.define(x, Value(nodes.PRODUCT, frozenset({index})))
    node = Node("input" if dtype.is_floating_point else "index", (), name)
    node = as_truth(node) if dtype == torch.bool else node
    return mode.define(x, Value(node, frozenset({index}), "an argument or a captured tensor"))


def _called(mode: NodeMode, step: Step, tensors: Sequence[Tensor | None]) -> Tensor:
    name, mode.has_effects = tape.name_of(step[1]), False
    try:
        with mode:
            result = tape.replay(step, tensors, _CPU)
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
        # PyTorch's own message would speak of the stand-ins' sizes.
        takes_shape = any(tag == tape.TUPLE for tag, _ in (*step[2], *dict(step[3]).values()))
        reason = "it is not elementwise" if takes_shape and type(error) is RuntimeError else error
        kind = RuntimeError if mode.has_effects else _NoNodesError
        raise kind(f"cutlass.epilogue: {name} cannot be fused: {reason}") from None
    if result is NotImplemented:
        refuse(name, f"it takes a tensor or a number, not {step[2][-1][1]!r}")
    if not isinstance(result, Tensor):
        refuse(name, f"it gives a {type(result).__name__}, not a tensor")
    return result
