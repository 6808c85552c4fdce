"""Gives ops their CUDA kernels, and plans the calls that the launcher cannot bind."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch

from ..compat import schema_of
from ..planner.gpus import Gpu
from ..planner.plan import Plan
from ..planner.planning import AnyProblem
from ..planner.problem import Options
from ..planner.standalone import Standalone
from ..planner.tracing import is_tracing
from . import devices, packs
from .calls import ArgumentError, Call, read_call, signature_of
from .choice_tables import TEACHER, Place, Table
from .launcher import Launcher, Miss, installed_launcher
from .libraries import LibraryError
from .operators import OPERATORS, Operator, Ranks
from .overlap import overlap, overlaps_itself
from .settings import forget_plans
from .shares import Share


class PlannedCall(NamedTuple):
    op: str
    problem: AnyProblem
    plan: Plan
    options: Options
    gpu: Gpu
    # By name, with an Operand for each tensor.
    arguments: dict[str, Any]


_recordings: dict[object, list[PlannedCall]] = {}


def register(
    name: str,
    check: Callable[..., object],
    problem: Callable[..., AnyProblem],
    folds_beside: Mapping[str, Ranks] | None = None,
) -> None:
    """Install the CUDA kernel of `torch.ops.cutlass.<name>`, which is already defined.

    Both functions take the schema's arguments by name. `check` gets meta tensors, and raises on
    bad input; `problem` gets a View for each tensor and a DType for each dtype. Their outcome is
    cached, so of a float they may ask only whether it is 0, 1 or another whole number in int32.
    Unless a Standalone problem says otherwise they are also traced, and `check` then gets Operands.
    """
    schema = schema_of(getattr(torch.ops.cutlass, name).default)
    operator = Operator(schema, check, problem, folds_beside)
    OPERATORS[name] = operator
    try:
        install(operator, installed_launcher(), "CUDA")
    except LibraryError as error:
        message = f"{operator} has no CUDA kernel: {error}"

        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise LibraryError(message)

        torch.library.impl(operator.schema.name, "CUDA", refuse)


def install(operator: Operator, launcher: Launcher, dispatch_key: str) -> None:
    schema, planner = operator.schema, partial(_plan_miss, operator, launcher)
    ranks = operator.folding_ranks
    launcher.install(schema.name, dispatch_key, signature_of(schema), ranks, planner)


@contextmanager
def record_plans() -> Iterator[list[PlannedCall]]:
    """Collect each distinct call that any thread makes inside the block, with its plan."""
    token = object()
    _recordings[token] = []
    forget_plans()
    try:
        yield _recordings[token]
    finally:
        del _recordings[token]


def _plan_miss(operator: Operator, launcher: Launcher, miss: Miss) -> bool:
    names = [argument.name for argument in operator.schema.arguments]

    def read(form: Sequence[int], axes: Sequence[int]) -> Call:
        return read_call(operator.schema, form, axes, miss.floats, launcher.dtype_codes)

    def plan_folded(axes: Sequence[int]) -> Plan:
        folded = read(miss.folded.form, axes)
        traced, device = _plan(operator, folded), next(iter(folded.operands.values())).device
        if device.type == "cuda":
            launcher.preload(traced, device.index)
        return traced

    def new_table() -> Table:
        return Table(launcher, names, [x.dim() for x in read(*miss.folded).operands.values()])

    call = read(*miss.key)
    problem = _pose(operator, call)
    # A recording needs each call's own plan, so the launcher must not bind any by itself.
    plan = _plan(operator, call) if _recordings else None
    if not isinstance(problem, Standalone) or problem.is_traced:
        place = Place(launcher, miss.tables, miss.folded.form)
        if TEACHER.bind(
            place, new_table, miss.folded.axes, plan_folded, miss.program, is_published=not plan
        ):
            return True
    launcher.fill(miss.program, plan or _plan(operator, call), names)
    return False


def _pose(operator: Operator, call: Call) -> AnyProblem:
    _check_devices(operator, call)
    problem = operator.pose(call.arguments)
    _check_writes(operator, call)
    return problem


def _plan(operator: Operator, call: Call) -> Plan:
    problem, index = _pose(operator, call), next(iter(call.operands.values())).device.index
    gpu = devices.describe(index)
    share = Share(call.sm_carveout, devices.partition(index) if call.is_partitioned else ())
    plan = share.plan(partial(operator.plan, problem, packs.kernels()), gpu, call.options)
    for recording in () if is_tracing() else list(_recordings.values()):
        recording.append(
            PlannedCall(operator.name, problem, plan, call.options, gpu, call.arguments)
        )
    return plan


def _check_devices(operator: Operator, call: Call) -> None:
    (first_name, first), *others = call.operands.items()
    for name, other in others:
        if other.device != first.device:
            raise ArgumentError(
                f"{operator}: {name} is on {other.device} and {first_name} on "
                f"{first.device}; all tensors must be on one device"
            )


def _check_writes(operator: Operator, call: Call) -> None:
    operands = call.operands
    for name in (argument.name for argument in operator.schema.arguments if argument.is_write):
        if (written := operands.get(name)) and overlaps_itself(written):
            raise ArgumentError(
                f"{operator}: elements of {name} overlap in memory (shape {written.shape}, "
                f"strides {written.strides}); write to a clone"
            )
    for (name, other), distance in call.distances.items():
        if overlap(operands[name], operands[other], distance):
            raise ArgumentError(f"{operator}: {name} overlaps {other} in memory; clone one of them")
