"""Run-time control flow that works in any Python function or method.

The DSL's own `if` and `for` need a decorated function, and must be able to take apart every object
that their bodies touch. These forms leave Python's `if` and `for` to mean compile time, and keep
whatever changes in `Variable` and `Registers`, which the compiler turns into plain registers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeAlias, TypeVar

from cutlass import Boolean, Int32, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import scf

# A number that is known only when the kernel runs, or a Python constant in its place.
Value: TypeAlias = Any
T = TypeVar("T")


@contextmanager
def _inside(block: ir.Block) -> Iterator[None]:
    with ir.InsertionPoint(block):
        yield
        scf.YieldOp([])


def when(condition: Value) -> AbstractContextManager[None]:
    return _inside(scf.IfOp(Boolean(condition).ir_value()).then_block)


def branches(condition: Value) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """The two arms of an if-else."""
    choice = scf.IfOp(Boolean(condition).ir_value(), has_else=True)
    return _inside(choice.then_block), _inside(choice.else_block)


def cases(selector: Value, arms: Iterable[tuple[int, T]]) -> Iterator[T]:
    """A switch: the loop's body becomes the arm of each key. The last arm is also the default."""
    *guarded, (_, default) = arms
    with ExitStack() as others:
        for key, arm in guarded:
            equal, different = branches(selector == key)
            with equal:
                yield arm
            others.enter_context(different)
        yield default


@contextmanager
def loop(start: Value, stop: Value, step: Value = 1, unroll: int = 1) -> Iterator[Value]:
    repeat = scf.ForOp(*(Int32(bound).ir_value() for bound in (start, stop, step)))
    setting = "disable = true" if unroll == 1 else f"count = {unroll} : i32"
    annotation = f"#llvm.loop_annotation<unroll = <{setting}>>"
    repeat.attributes["loop_annotation"] = ir.Attribute.parse(annotation)
    with _inside(repeat.body):
        yield Int32(repeat.induction_variable)


@contextmanager
def loop_while(condition: Callable[[], Value]) -> Iterator[None]:
    repeat = scf.WhileOp([], [])
    with ir.InsertionPoint(repeat.before.blocks.append()):
        scf.ConditionOp(Boolean(condition()).ir_value(), [])
    with _inside(repeat.after.blocks.append()):
        yield


class Registers:
    """A fixed number of values that loops and branches may change."""

    def __init__(self, dtype: type, count: int) -> None:
        self.tensor = cute.make_rmem_tensor(count, dtype)
        self._dtype, self._count = dtype, count

    def __len__(self) -> int:
        return self._count

    def read(self, start: int = 0, count: int | None = None) -> list[Value]:
        stop = self._count if count is None else start + count
        return [self.tensor[index] for index in range(start, stop)]

    def write(self, values: Sequence[Value], start: int = 0) -> None:
        for index, value in enumerate(values, start):
            self.tensor[index] = self._dtype(value)


class Variable:
    def __init__(self, initial: Value = 0, dtype: type = Int32) -> None:
        self._cell = Registers(dtype, 1)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._cell.read()[0]

    @value.setter
    def value(self, value: Value) -> None:
        self._cell.write([value])
