"""Gives ops their CUDA kernels, and plans the calls that the launcher has not seen."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch

from ..compat import schema_of
from ..planner.gpus import Gpu
from ..planner.plan import Plan
from ..planner.planning import AnyProblem
from ..planner.problem import Options
from . import devices, packs
from .calls import ArgumentError, Call, read_call, signature_of
from .launcher import Launcher, installed_launcher
from .libraries import LibraryError
from .operators import OPERATORS, Operator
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


def register(name: str, check: Callable[..., object], problem: Callable[..., AnyProblem]) -> None:
    """Install the CUDA kernel of `torch.ops.cutlass.<name>`, which is already defined.

    Both functions take the schema's arguments by name. `check` gets meta tensors, and raises on
    bad input; `problem` gets a View for each tensor and a DType for each dtype. Their outcome is
    cached, so of a float they may ask only whether it is 0, 1 or another whole number in int32.
    """
    operator = Operator(schema_of(getattr(torch.ops.cutlass, name).default), check, problem)
    OPERATORS[name] = operator
    try:
        install(operator, installed_launcher(), "CUDA")
    except LibraryError as error:
        message = f"{operator} has no CUDA kernel: {error}"

        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise LibraryError(message)

        torch.library.impl(operator.schema.name, "CUDA", refuse)


def install(operator: Operator, launcher: Launcher, dispatch_key: str) -> None:
    schema = operator.schema

    def planner(key: Sequence[int], floats: Sequence[float]) -> Plan:
        return _plan(operator, read_call(schema, key, floats, launcher.dtype_codes))

    names = [argument.name for argument in schema.arguments]
    launcher.install(schema.name, dispatch_key, signature_of(schema), names, planner)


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


def _plan(operator: Operator, call: Call) -> Plan:
    device = _shared_device(operator, call)
    problem = operator.pose(call.arguments)
    _check_writes(operator, call)
    gpu = devices.describe(device.index)
    partition = devices.partition(device.index) if call.is_partitioned else ()
    share = Share(call.sm_carveout, partition)
    plan = share.plan(partial(operator.plan, problem, packs.kernels()), gpu, call.options)
    for recording in list(_recordings.values()):
        recording.append(
            PlannedCall(operator.name, problem, plan, call.options, gpu, call.arguments)
        )
    return plan


def _shared_device(operator: Operator, call: Call) -> torch.device:
    (first_name, first), *others = call.operands.items()
    for name, other in others:
        if other.device != first.device:
            raise ArgumentError(
                f"{operator}: {name} is on {other.device} and {first_name} on "
                f"{first.device}; all tensors must be on one device"
            )
    return first.device


def _check_writes(operator: Operator, call: Call) -> None:
    operands = call.operands
    for name in (argument.name for argument in operator.schema.arguments if argument.is_write):
        if overlaps_itself(written := operands[name]):
            raise ArgumentError(
                f"{operator}: elements of {name} overlap in memory (shape {written.shape}, "
                f"strides {written.strides}); write to a clone"
            )
    for (name, other), distance in call.distances.items():
        if overlap(operands[name], operands[other], distance):
            raise ArgumentError(f"{operator}: {name} overlaps {other} in memory; clone one of them")
