"""The calls that `tune` times: from a file of shapes, or as a script made them."""

import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..planner.planning import tuning_key
from ..planner.problem import Groups, Options, Problem, Scales
from ..planner.views import View
from ..runtime.dispatch import PlannedCall, record_plans
from ..runtime.options import current_options, options
from ..testing.operands import (
    random_index,
    random_matrix,
    random_offs,
    random_view,
    tf32_allowed,
    torch_dtype,
)
from .parsing.console import CommandError
from .parsing.shapes import Shape

# The fields of a Problem that hold each operation's tensors, in the order of its raw ops.
TENSORS = {
    "gemm": ("a", "b", "bias", "c"),
    "gated_gemm": ("a", "b", "b_up"),
    "activation_grad": ("a", "b", "pre"),
    "gate_grad": ("a", "b", "pre", "pre_up"),
}
# The ops that take a problem's tensors as they are, where the op that posed it does not.
POSED_ALIKE = {
    ("linear", "gemm"): "gemm",
    ("grouped_gemm", "gemm"): "gemm",
    ("grouped_gemm", "gated_gemm"): "gated_gemm",
    ("_grouped_gemm_saving", "gemm"): "_gemm_saving",
    ("_grouped_gated_gemm_saving", "gated_gemm"): "_gated_gemm_saving",
}
# Of a raw op: its tensors in order, and its other arguments by name.
Arguments = tuple[list[View | None], dict[str, Any]]


@dataclass(frozen=True)
class Workload:
    """A call of a raw op, which can be made again on copies of its operands."""

    op: str
    tensors: Sequence[Tensor | None]
    options: Options
    scalars: dict[str, Any] = field(default_factory=dict)

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor is not None]

    @contextmanager
    def settings(self) -> Iterator[None]:
        """The options of the original call."""
        given = asdict(self.options)
        with tf32_allowed(given.pop("allow_tf32")), options(**given), torch.no_grad():
            yield

    def __call__(self, *operands: Tensor) -> object:
        given = iter(operands)
        tensors = (None if tensor is None else next(given) for tensor in self.tensors)
        return getattr(torch.ops.cutlass, self.op).default(*tensors, **self.scalars)


def from_shapes(shapes: Sequence[Shape], device: torch.device) -> Iterator[Workload]:
    for shape in shapes:
        dtype = torch_dtype(shape.dtype)
        a = random_matrix(shape.m, shape.k, shape.layout[0], dtype, device)
        b = random_matrix(shape.k, shape.n, shape.layout[1], dtype, device)
        yield Workload("gemm", (a, b), replace(current_options(), allow_tf32=shape.dtype == "tf32"))


def from_calls(calls: Sequence[PlannedCall], device: torch.device) -> Iterator[Workload]:
    """One for each distinct problem, on random data."""
    distinct = {
        tuning_key(problem, call.options): (call.op, problem, call.options)
        for call in calls
        if isinstance(problem := call.problem, Problem) and call.plan.spec
    }
    if not distinct:
        raise CommandError("the script multiplied nothing on a GPU through torch_cutlass")
    return (_repeat(*call, device) for call in distinct.values())


def _repeat(op: str, problem: Problem, given: Options, device: torch.device) -> Workload:
    if problem.groups:
        return _repeat_grouped(op, problem, problem.groups, given, device)
    if problem.scales:
        views, scalars = _quantized_arguments(problem, problem.scales)
    else:
        views, scalars = _arguments(problem)
    tensors = [random_view(view, device) if view else None for view in views]
    return Workload(POSED_ALIKE.get((op, problem.operation), op), tensors, given, scalars)


def _repeat_grouped(
    op: str, problem: Problem, groups: Groups, given: Options, device: torch.device
) -> Workload:
    a, b, scales = problem.a, problem.b, problem.scales
    rows = groups.index.shape[0] if groups.index else a.shape[0]
    extent = {"m": rows, "n": b.shape[-1], "k": a.shape[-1]}[groups.ragged]
    scalars: dict[str, Any] = {"activation": problem.activation}
    if problem.operation == "gate_grad":
        views = [a, b, None, *problem.inputs.values()]
    else:
        scale_a, scale_b = (scales.a, scales.b) if scales else (None, None)
        views = [a, b, None, problem.inputs.get("bias"), None, scale_a, scale_b, problem.b_up]
        scalars["out_dtype"] = torch_dtype(problem.out_dtype.name)
    tensors = [random_view(view, device) if view else None for view in views]
    tensors[2] = random_offs(groups.offs.shape[0], extent, device)
    if groups.index:
        tensors[4] = random_index(rows, a.shape[0], torch_dtype(groups.index.dtype.name), device)
    return Workload(op, tensors, given, scalars)


def _quantized_arguments(problem: Problem, scales: Scales) -> Arguments:
    a, b, bias = problem.a, problem.b, problem.inputs.get("bias")
    if problem.operation == "mixed_grad":
        return [a, b, scales.b, scales.zeros], {"k": problem.weight_k}
    if problem.operation == "mixed_gemm":
        return [a, b, scales.b, scales.zeros, bias], {}
    return [a, b, scales.a, scales.b, bias, scales.global_scale], {
        "activation": problem.activation,
        "out_dtype": torch_dtype(problem.out_dtype.name),
        "fast_accum": problem.fast_accum,
    }


def _arguments(problem: Problem) -> Arguments:
    names = TENSORS[problem.operation]
    scalars: dict[str, Any] = {"activation": problem.activation}
    if problem.out:
        names, scalars = ("out", "a", "b"), {"beta": float(problem.inputs.get("c") is not None)}
    elif problem.operation == "gemm":
        scalars["out_dtype"] = torch_dtype(problem.out_dtype.name)
    return [problem.inputs.get(name) or getattr(problem, name, None) for name in names], scalars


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
