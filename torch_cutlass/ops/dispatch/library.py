"""Declares the ops to PyTorch's dispatcher."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from ...compat import OpOverload, hidden_from_dynamo, name_of, schema_of
from ...planner.planning import AnyProblem
from ...runtime import dispatch
from ...runtime.operators import Ranks
from .storage import check_storage

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
TensorOp: TypeAlias = "OpOverload[..., Tensor]"

_LIBRARY = torch.library.Library("cutlass", "FRAGMENT")
# Each op, and its schema as it was written.
DECLARED: dict[OpOverload, str] = {}


class Result(NamedTuple):
    """What an op's check says of one output. It is contiguous unless it has strides."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None = None

    def allocate(self, device: torch.device) -> Tensor:
        if self.strides is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def declare(schema: str, *, copies_other_layouts: bool = False) -> OpOverload:
    """An op that `copies_other_layouts` has Inductor keep the order of its arguments' strides."""
    layout = (
        torch.Tag.needs_fixed_stride_order if copies_other_layouts else torch.Tag.flexible_layout
    )
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, layout))
    op: OpOverload = getattr(torch.ops.cutlass, schema.partition("(")[0]).default
    DECLARED[op] = schema
    return op


def kernel(op: OpOverload, key: str, *, with_keyset: bool = False) -> Callable[[Kernel], Kernel]:
    """Makes the decorated function `op`'s kernel for a dispatch key.

    The dispatcher leaves out arguments that equal their defaults, so a kernel repeats them.
    """

    def register(function: Kernel) -> Kernel:
        _LIBRARY.impl(op, hidden_from_dynamo(function), key, with_keyset=with_keyset)
        return function

    return register


def implement(
    op: OpOverload,
    check: Callable[..., Sequence[Result]],
    reference: Callable[..., Sequence[Tensor]],
    problem: Callable[..., AnyProblem],
    folds_beside: Mapping[str, Ranks] | None = None,
) -> None:
    """Installs the fake, CPU and CUDA kernels, all behind the one `check`.

    The three functions get every argument by name. `reference` returns its values unrounded,
    and after them any that the op's saving twin adds. If the op has a planner of its own,
    `problem` imports it: most processes need few of them.
    """

    def allocate(arguments: dict[str, Any]) -> list[Tensor]:
        device = common_device(op, arguments)
        return [result.allocate(device) for result in check(**arguments)]

    @kernel(op, "Meta")
    def fake(*args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, ...] | None:
        return returned(allocate(by_name(op, args, kwargs)))

    @kernel(op, "CPU")
    def on_cpu(*args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, ...] | None:
        arguments = by_name(op, args, kwargs)
        results = allocate(arguments)
        check_storage(name_of(op), **arguments)
        for result, value in zip(results, reference(**arguments)[: len(results)], strict=True):
            result.copy_(value)
        return returned(results)

    dispatch.register(name_of(op), check, problem, folds_beside)


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of a call, with the defaults that the dispatcher left out."""
    defaults = _defaults(op)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


@cache
def _defaults(op: OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in schema_of(op).arguments}


def common_device(op: OpOverload, arguments: dict[str, Any]) -> torch.device:
    devices = {name: x.device for name, x in arguments.items() if isinstance(x, Tensor)}
    device, *others = set(devices.values())
    if others:
        places = ", ".join(f"{name} is on {place}" for name, place in devices.items())
        raise RuntimeError(f"cutlass.{name_of(op)}: {places}; move them to one device")
    return device


def returned(results: list[Tensor]) -> Tensor | tuple[Tensor, ...] | None:
    return results[0] if len(results) == 1 else tuple(results) or None
