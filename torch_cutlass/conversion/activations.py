"""Finds out what a module's code computes, in a way that holds for every call.

A trace shows one path through a function. It is a proof only if there is no other path and the
function has no side effects, so that is checked first, in the bytecode.
"""

import dis
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..catalog.epilogues.activations import FORMULAS
from ..nn.converted.choice import autocast_dtype
from ..nn.converted.interception import activations_are_unpatched, only_runs_forward
from ..ops.dispatch.activations import ACTIVATIONS

# By prefix, as each Python has its own variants. None of these jumps, compares or stores outside
# the frame, and none drops a call's result.
_STRAIGHT_OPCODES = (
    *("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"),
    *("STORE_FAST", "BINARY_", "UNARY_NEGATIVE", "CALL", "PRECALL", "KW_NAMES", "PUSH_NULL"),
    *("RESUME", "RETURN_VALUE", "NOP", "EXTENDED_ARG"),
)
_ELEMENTWISE = {
    *("add", "sub", "rsub", "mul", "div", "truediv", "neg", "pow", "square"),
    *("tanh", "erf", "sigmoid", *FORMULAS),
}
# Those of them that CUDA's autocast runs in FP32.
_UPCASTING = {"pow", "square"}
_PURE_GLOBALS = (
    math.pi,
    math.sqrt,
    *(vars(home)[name] for home in (torch, functional) for name in _ELEMENTWISE & set(vars(home))),
)
# Formulas write constants such as sqrt(2 / pi) to ten digits.
_TOLERANCE = 1e-9

NOT_A_CHAIN = "does more than pass one tensor from layer to layer"


class UnprovedError(Exception):
    """Says why some code was not shown to be a pattern that we fuse."""


@dataclass(frozen=True)
class Activation:
    name: str
    # The block's attribute that computes it. None if the block's code calls PyTorch's function.
    source: str | None = None
    # What the proof rests on: the attribute's class and those of its own attributes, or itself.
    identity: object = None
    attributes: tuple[tuple[str, object], ...] = ()
    # That class's `forward`.
    forward: object = None
    # Whether it uses an op that CUDA's autocast runs in FP32, and so returns FP32 there.
    upcasts: bool = False

    def holds_for(self, block: nn.Module, *skipped: nn.Module) -> bool:
        """`skipped` are the other modules whose calls the fusion would leave out."""
        if not activations_are_unpatched():
            return False
        function = self.source and getattr(block, self.source)
        if not isinstance(function, nn.Module):
            return function is self.identity and (not skipped or only_runs_forward(*skipped))
        if type(function) is not self.identity or type(function).forward is not self.forward:
            return False
        for name, value in self.attributes:
            if getattr(function, name) != value:
                return False
        return only_runs_forward(function, *skipped)

    def in_own_dtype(self, hidden: Tensor) -> Tensor:
        is_upcast = self.upcasts and hidden.is_cuda and autocast_dtype(hidden) is not None
        return hidden.float() if is_upcast and hidden.dtype != torch.float64 else hidden

    def unfused(self, block: nn.Module, x: Tensor) -> Tensor:
        if self.source is None:
            return ACTIVATIONS[self.name].forward(x)
        out: Tensor = getattr(block, self.source)(x)
        return out


def attribute_activation(block: nn.Module, name: str) -> Activation | None:
    """The activation of ours that `block.name(x)` computes."""
    function = getattr(block, name, None)
    return identify_activation(function, name) if has_usual_call(function) else None


def has_usual_call(function: object) -> bool:
    return not isinstance(function, nn.Module) or type(function).__call__ is nn.Module.__call__


def identify_activation(function: Any, source: str | None = None) -> Activation | None:
    """Which of our activations a module or function is. `source` is its name in its block."""
    attributes: dict[str, object] = {}

    def read(name: str) -> object:
        attributes[name] = value = getattr(function, name)
        if not isinstance(value, int | float | str):
            _check_pure(value)
        return value

    try:
        if isinstance(function, nn.Module):
            identity: object = type(function)
            forward: Any = type(function).forward
            _check_straight(forward)
            call = partial(forward, _stand_in(read))
        else:
            _check_pure(function)
            identity, forward, call = source and function, None, function
        points, mode = _points(), _ElementwiseOnly()
        with mode:
            values = call(points)
        for name, activation in ACTIVATIONS.items():
            ours = activation.forward(_points())
            if name and torch.allclose(values, ours, _TOLERANCE, _TOLERANCE):
                proof = identity, tuple(attributes.items()), forward
                return Activation(name, source, *proof, not _UPCASTING.isdisjoint(mode.used))
    except (UnprovedError, AttributeError, RuntimeError, TypeError):
        pass
    return None


def _stand_in(read: Callable[[str], object]) -> Any:
    """A `self` that keeps traced code away from the module."""
    return type("StandIn", (), {"__getattribute__": staticmethod(read)})()


def _check_pure(function: object) -> None:
    inner = function.func if isinstance(function, partial) else function
    if not _is_pure(inner):
        _check_straight(inner)


def _is_pure(value: object) -> bool:
    return any(value is pure for pure in _PURE_GLOBALS)


def _check_straight(function: object) -> None:
    if not isinstance(function, FunctionType) or function.__closure__:
        raise UnprovedError("is wrapped, or uses the variables of another scope")
    for instruction in dis.get_instructions(function):
        is_in_place = instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")
        if is_in_place or not instruction.opname.startswith(_STRAIGHT_OPCODES):
            raise UnprovedError("has a branch, a loop, a side effect or several results")
    for name, value in _globals_read(function):
        if not _is_pure(value):
            raise UnprovedError(f"uses {name}")


def _globals_read(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Follows dotted names, such as `torch.nn.functional.gelu`, to their ends."""
    name, value = "", None
    for instruction in dis.get_instructions(function):
        if isinstance(value, ModuleType) and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            name, value = f"{name}.{instruction.argval}", getattr(value, instruction.argval, None)
            continue
        if name:
            yield name, value
        name = instruction.argval if instruction.opname == "LOAD_GLOBAL" else ""
        value = function.__globals__.get(name)


def _points() -> Tensor:
    """Values near zero and across FP32's range. They tell apart formulas made of so few parts."""
    near = torch.linspace(0, 16, 257, dtype=torch.float64, device="cpu")
    far = torch.logspace(-8, 39, 189, dtype=torch.float64, device="cpu")
    return torch.cat([near, -near, far, -far])


class _ElementwiseOnly(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.used: set[str] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.used.add(name := func.__name__.strip("_"))
        if name not in _ELEMENTWISE:
            raise UnprovedError(f"uses {func.__name__}")
        return func(*args, **(kwargs or {}))
