"""The calls that `tune` times: from a file of shapes, or as a script made them."""

import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...planner.planning import tuning_key
from ...planner.problem import Options, Problem
from ...runtime.calls import Operand
from ...runtime.dispatch import PlannedCall, record_plans
from ...runtime.options import current_options, options
from ...testing.operands import (
    random_index,
    random_like,
    random_matrix,
    random_offs,
    tf32_allowed,
    torch_dtype,
)
from ..parsing.console import CommandError
from ..shapes import Shape


@dataclass(frozen=True)
class Workload:
    """A call of a raw op, which can be made again on copies of its operands."""

    op: str
    arguments: dict[str, Any]
    options: Options

    @property
    def operands(self) -> list[Tensor]:
        return [x for x in self.arguments.values() if isinstance(x, Tensor)]

    @contextmanager
    def settings(self) -> Iterator[None]:
        """The options of the original call."""
        given = asdict(self.options)
        with tf32_allowed(given.pop("allow_tf32")), options(**given), torch.no_grad():
            yield

    def __call__(self, *operands: Tensor) -> object:
        names = (name for name, x in self.arguments.items() if isinstance(x, Tensor))
        arguments = self.arguments | dict(zip(names, operands, strict=True))
        return getattr(torch.ops.cutlass, self.op).default(**arguments)


def from_shapes(shapes: Sequence[Shape], device: torch.device) -> Iterator[Workload]:
    for shape in shapes:
        dtype = torch_dtype(shape.dtype)
        a = random_matrix(shape.m, shape.k, shape.layout[0], dtype, device)
        b = random_matrix(shape.k, shape.n, shape.layout[1], dtype, device)
        given = replace(current_options(), allow_tf32=shape.dtype == "tf32")
        yield Workload("gemm", {"a": a, "b": b}, given)


def from_calls(calls: Sequence[PlannedCall], device: torch.device) -> Iterator[Workload]:
    """One for each distinct problem, on random data."""
    distinct = {
        tuning_key(problem, call.options): (call, problem)
        for call in calls
        if isinstance(problem := call.problem, Problem) and call.plan.spec
    }
    if not distinct:
        raise CommandError("the script multiplied nothing on a GPU through torch_cutlass")
    return (_repeat(*pair, device) for pair in distinct.values())


def _repeat(call: PlannedCall, problem: Problem, device: torch.device) -> Workload:
    made = {x: random_like(y, device) for x, y in call.arguments.items() if isinstance(y, Operand)}
    if groups := problem.groups:
        a, b = problem.a, problem.b
        rows = groups.index.shape[0] if groups.index else a.shape[0]
        extent = {"m": rows, "n": b.shape[-1], "k": a.shape[-1]}[groups.ragged]
        made["offs"] = random_offs(groups.offs.shape[0], extent, device)
        if groups.index:
            made["index"] = random_index(rows, a.shape[0], made["index"].dtype, device)
    return Workload(call.op, call.arguments | made, call.options)


def record_script(script: Path, arguments: Sequence[str]) -> list[PlannedCall]:
    """Run it in this process as `python script arguments` would, and collect its calls."""
    if not script.is_file():
        raise CommandError(f"--script takes a Python file, and {script} is none")
    argv, path = sys.argv, sys.path
    sys.argv, sys.path = [str(script), *arguments], [str(script.resolve().parent), *path]
    try:
        with record_plans() as calls:
            runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise CommandError(f"{script} exited with {stop.code!r}; nothing is tuned") from None
    except Exception as error:
        # This traceback is of the user's own code.
        traceback.print_exc()
        raise CommandError(f"{script} raised {type(error).__name__}; nothing is tuned") from None
    finally:
        sys.argv, sys.path = argv, path
    return calls
