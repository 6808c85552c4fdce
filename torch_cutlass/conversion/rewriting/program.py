"""Cuts a method into segments, and puts a fused form of each before its own statements.

A segment is a run of statements that the evaluator takes. It becomes

    if (results := segment(self, *variables_read)) is not None:
        variables_written = results
    else:
        its own statements

So the guards are checked just before they are relied on, and all other code runs as it is written.
"""

import ast
import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import nn

from ..fusions import Fused, Settings, fuse, handed_to
from .evaluator import DELETED, REFUSALS, Evaluator, Frame, variables_of
from .guards import Known
from .hand_over import Readers, argument_keys, handed_over, layers_in, readers_of
from .source import OURS, definition, innermost, rebuilt
from .statements import BODIES, captured, changed_in_place, flattened, live_before, reads, writes
from .straight_line import UnprovedError

_RESULTS = f"{OURS}results"


@dataclass(frozen=True)
class Segment:
    fused: Fused
    # From the block to what the placeholders of the module's own stand for, by their positions.
    # None if a guard fails.
    known_inputs: Callable[[nn.Module], dict[int, Any] | None]


@dataclass(frozen=True)
class Program:
    method: FunctionType
    rewritten: FunctionType
    segments: tuple[Segment, ...]
    inlined: set[FunctionType]
    # Of the arguments that only FP8 layers read, by position and by name.
    float8_readers: dict[int | str, Readers]


def rewrite(block: nn.Module, method: FunctionType, settings: Settings) -> Program:
    """Raises UnprovedError if nothing can be fused that the block's children do not fuse."""
    rewriter = _Rewriter(block, innermost(method), settings)
    body = rewriter.statements(rewriter.body, set())
    if not rewriter.segments:
        raise UnprovedError(
            "has nothing that we fuse, in any run of statements without side effects"
        )
    rewritten = rebuilt(method, body, rewriter.values)
    readers = {
        key: x for name, x in rewriter.readers.items() for key in argument_keys(method, name)
    }
    return Program(method, rewritten, tuple(rewriter.segments), rewriter.inlined, readers)


class _Rewriter:
    def __init__(self, block: nn.Module, function: FunctionType, settings: Settings) -> None:
        code = function.__code__
        self.tree = definition(code, code.co_filename)
        self.body = flattened(self.tree.body)
        self.segments: list[Segment] = []
        # By variable, if the method starts with a segment.
        self.readers: dict[str, Readers] = {}
        self.inlined: set[FunctionType] = set()
        self.values: dict[str, Any] = {}
        self._function, self._settings = function, settings
        self._self = code.co_varnames[0] if code.co_argcount else ""
        if not self._self or self._self in variables_of(self.tree):
            raise UnprovedError("does not keep the module in its first parameter")
        self._block = Known(block, "self")
        self._names = {*code.co_varnames, *code.co_cellvars}
        self._captured, self._changed = captured(self.tree), changed_in_place(self.tree)

    def statements(self, statements: list[ast.stmt], live_after: set[str]) -> list[ast.stmt]:
        self._names |= {x for each in statements for x in writes(each) if x.startswith(OURS)}
        live, result, start = live_before(statements, live_after), [], 0
        while start < len(statements):
            end, found = start + self._longest_run(statements[start:]), None
            while end > start:
                handed = handed_over(
                    statements[end:], self._self, live[min(end + 1, len(statements))]
                )
                if found := self._segment(statements[start:end], live[end], handed):
                    break
                end -= 1
            result += found or [self._compound(statements[start], live[start + 1])]
            start = max(end, start + 1)
        return result

    def _evaluator(self) -> tuple[Evaluator, dict[str, Any]]:
        frame = Frame(self._function, self._names, {self._self: self._block})
        return Evaluator(frame), frame.values

    def _longest_run(self, statements: list[ast.stmt]) -> int:
        evaluator, _ = self._evaluator()
        count = 0
        with suppress(*REFUSALS):
            for statement in statements:
                evaluator.run([statement])
                count += 1
        return count

    def _segment(
        self,
        statements: list[ast.stmt],
        live: set[str],
        handed: Iterable[tuple[str, str, int | str]],
    ) -> list[ast.stmt] | None:
        """None if the statements leave a value that a graph cannot return."""
        evaluator, values = self._evaluator()
        evaluator.run(statements)
        # Those that are only read are results too: a norm may hand on an alias of its input.
        needed = values.keys() & (live | self._captured) - {self._self}
        names = sorted(x for x in needed if values[x] is not DELETED)
        try:
            results = [evaluator.result(values[name]) for name in names]
        except UnprovedError:
            return None
        for variable, child, key in handed:
            module = self._block.value._modules.get(child)
            is_private = variable not in self._captured | self._changed
            if variable in names and is_private and readers_of(module, key):
                callee = evaluator.operand(Known(module, f"{{}}.{child}", (self._block,)))
                index = names.index(variable)
                mark: Any = results[index], layers_in, callee, key
                results[index] = evaluator.graph.call_function(handed_to, mark)
        evaluator.graph.output(tuple(results))
        changed = [i for i, name in enumerate(names) if name in self._changed]
        inputs = [evaluator.inputs[x] for x in evaluator.graph.find_nodes(op="placeholder")]
        if not (fused := fuse(evaluator.graph, changed, self._settings)):
            return statements
        guards = evaluator.guards
        self.inlined |= evaluator.inlined
        variables = [x for x in inputs if isinstance(x, str)]
        texts = [guards.expression(x) if isinstance(x, Known) else f"_{x}" for x in inputs]
        known = ", ".join(f"{i}: {x}" for i, x in enumerate(texts) if isinstance(inputs[i], Known))
        call = f"{guards.name(fused.run)}({', '.join(texts)})"
        name = self._named(guards.function([f"_{x}" for x in variables], call))
        self.segments.append(Segment(fused, guards.function([], f"{{{known}}}")))
        if statements[0] is self.body[0]:
            for index, layers in fused.float8_readers.items():
                if isinstance(source := inputs[index], str) and source not in self._captured:
                    self.readers[source] = Readers(self.segments[-1].known_inputs, layers)
        deleted = [x for x in variables if values[x] is DELETED]
        branch = _parsed(
            f"if ({_RESULTS} := {name}({', '.join([self._self, *variables])})) is not None:\n"
            f" [{', '.join(names)}] = {_RESULTS}; del {', '.join([_RESULTS, *deleted])}",
            statements[0],
        )
        branch.orelse = statements
        return [branch]

    def _compound(self, statement: ast.stmt, live: set[str]) -> ast.stmt:
        if isinstance(statement, ast.For) and (unrolled := self._unrolled(statement, live)):
            return unrolled
        if isinstance(statement, ast.For | ast.While):
            live = live | reads([statement])
        statement = copy.copy(statement)
        for field in BODIES.get(type(statement), ()):
            setattr(statement, field, self.statements(getattr(statement, field), live))
        return statement

    def _unrolled(self, loop: ast.For, live: set[str]) -> ast.stmt | None:
        """A loop that passes a value through the modules of a container, some of which we fuse."""
        match loop:
            case ast.For(
                ast.Name(item), _, [ast.Assign(_, ast.Call(ast.Name(callee), [ast.Name()], []))], []
            ) if item == callee and item not in live | self._captured | writes(loop.body[0]):
                evaluator, _ = self._evaluator()
            case _:
                return None
        try:
            names = evaluator.names_of_children(loop.iter)
        except REFUSALS:
            return None
        steps: list[Any] = [copy.deepcopy(loop.body[0]) for _ in names]
        for step, name in zip(steps, names, strict=True):
            step.value.func = _parsed(f"{ast.unparse(loop.iter)}._modules[{name!r}]", loop).value
        count, body = len(self.segments), self.statements(steps, live)
        if len(self.segments) == count or evaluator.inputs:
            return None
        holds = self._named(evaluator.guards.function([], "True"))
        branch: ast.If = _parsed(f"if {holds}({self._self}): pass", loop)
        branch.body, branch.orelse = body, [loop]
        return branch

    def _named(self, value: object) -> str:
        name = f"{OURS}segment{len(self.values)}"
        self.values[name] = value
        return name


def _parsed(text: str, place: ast.stmt) -> Any:
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement
