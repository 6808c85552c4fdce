"""The tape: what one run of a user's function did, as nested tuples that a cache can key.

Step `i` defines value `i`. A step is one of:

    (PRODUCT, dtype, ones)                        `ones` says which axes have size 1
    (INPUT, dtype, ones)
    (CALL, callee, arguments, keywords)           the callee is a function, or a method's name
    (OUTPUT, value, kind, reduction, dtype)       a matrix has neither of the last two

Each argument is a pair of a tag and a payload, so that 1, 1.0 and True differ, as 0.0 and -0.0 do.
"""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeAlias

import torch

from ..compat import constant_for_dynamo

PRODUCT, INPUT, CALL, OUTPUT = "product", "input", "call", "output"
VALUE, FLOAT, INT, LITERAL, TUPLE, DEVICE = "value", "float", "int", "literal", "tuple", "device"

MAX_TENSORS, MAX_RESULTS, MAX_STEPS, MAX_NODES = 8, 4, 400, 600

Step: TypeAlias = tuple[Any, ...]
Steps: TypeAlias = tuple[Step, ...]
Callee: TypeAlias = str | Callable[..., Any]


def fail(message: str) -> NoReturn:
    raise RuntimeError(f"cutlass.epilogue: {message}")


def refuse(name: str, reason: str) -> NoReturn:
    fail(f"{name} cannot be fused: {reason}")


@constant_for_dynamo
def name_of(callee: Callee) -> str:
    return callee if isinstance(callee, str) else callee.__name__


def invoke(callee: Callee, args: Any, kwargs: Mapping[str, Any]) -> Any:
    if isinstance(callee, str):
        return getattr(args[0], callee)(*args[1:], **kwargs)
    return callee(*args, **kwargs)


def replay(step: Step, values: Any, device: torch.device) -> Any:
    """Runs a CALL on tensors."""
    _, callee, args, keywords = step
    kwargs = {name: _decoded(x, values, device) for name, x in keywords}
    return invoke(callee, [_decoded(x, values, device) for x in args], kwargs)


def _decoded(argument: tuple[str, Any], values: Any, device: torch.device) -> Any:
    tag, payload = argument
    if tag == VALUE:
        return values[payload]
    if tag == TUPLE:
        return tuple(_decoded(x, values, device) for x in payload)
    if tag == FLOAT:
        return float(payload)
    return device if tag == DEVICE else payload
