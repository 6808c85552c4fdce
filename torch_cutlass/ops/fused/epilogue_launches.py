"""Sends an epilogue's call to the launcher, which takes neither lists nor long strings.

Each count of tensors and of results gets an op of its own when it is first needed. The op's last
argument is the call's number in this process.
"""

from collections.abc import Callable
from functools import cache
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...catalog.epilogues.graph import Epilogue
from ...compat import DispatchKey, DispatchKeySet, redispatcher
from ...planner.problem import Problem
from ...runtime import dispatch
from ...runtime.operators import OPERATORS, Operator
from ..dispatch.library import Result, declare
from .epilogue_call import EpilogueCall

_CUDA = DispatchKeySet(DispatchKey.CUDA)
_calls: list[EpilogueCall] = []
_declaring = Lock()


class Launch(NamedTuple):
    operator: Operator
    number: int
    redispatch: Callable[..., Any]

    def arguments(self, *tensors: object) -> dict[str, Any]:
        """By name."""
        names = (argument.name for argument in self.operator.schema.arguments)
        return dict(zip(names, (*tensors, self.number), strict=True))


@cache
def launch_of(call: EpilogueCall) -> Launch:
    name = f"_epilogue_{len(call.names)}_to_{len(call.outputs)}"
    with _declaring:
        if name not in OPERATORS:
            names = ["a", "b", *(f"tensor{index}" for index in range(len(call.names) - 2))]
            parameters = "".join(f"Tensor {each}, " for each in names)
            declare(
                f"{name}({parameters}int call) -> ({', '.join(['Tensor'] * len(call.outputs))})"
            )
            dispatch.register(name, _check, _problem)
        _calls.append(call)
        op = getattr(torch.ops.cutlass, name).default
        return Launch(OPERATORS[name], len(_calls) - 1, redispatcher(op))


def has_kernels(call: EpilogueCall, dtype: torch.dtype, capability: int) -> bool:
    """Whether the launcher can run it. No pack is built for FP64."""
    return call.is_shipped or (dtype != torch.float64 and _is_loaded()(call.epilogue, capability))


def launched(call: EpilogueCall, *tensors: Tensor) -> list[Tensor]:
    _, number, redispatch = launch_of(call)
    results = redispatch(_CUDA, *map(as_stored, tensors), number)
    return [results] if isinstance(results, Tensor) else list(results)


def as_stored(x: Tensor) -> Tensor:
    """Kernels read a mask as bytes."""
    return x.view(torch.uint8) if x.dtype is torch.bool else x


@cache
def _is_loaded() -> Callable[[Epilogue, int], bool]:
    from ...runtime.epilogue_packs import is_loaded  # Most processes have no epilogue of their own.

    return is_loaded


def _check(call: int, **tensors: Tensor) -> list[Result]:
    return _calls[call].check(*tensors.values())


def _problem(call: int, **views: Any) -> Problem:
    return _calls[call].problem(*views.values())
