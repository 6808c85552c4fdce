"""An epilogue's nodes in PyTorch's ops, which autograd can differentiate."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...catalog.epilogues.nodes import UNARY
from ...runtime.dtypes import torch_dtype


def torch_ops(like: Tensor) -> dict[str, Callable[..., Any]]:
    """In the dtype of `like`, whose last axis is N. Constants stay numbers while they can."""

    def tensor(x: Any) -> Tensor:
        return x if isinstance(x, Tensor) else like.new_full((), x)

    def of_tensors(function: Callable[..., Tensor], *args: Any) -> Tensor:
        return function(*map(tensor, args))

    def arithmetic(function: Callable[[Any, Any], Tensor], x: Any, y: Any) -> Tensor:
        return function(x if isinstance(y, Tensor) else tensor(x), y)

    def partner(x: Any) -> Any:
        full = tensor(x).expand(torch.broadcast_shapes(tensor(x).shape, like.shape[-1:]))
        return full.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)

    functions = {op: getattr(torch, op.replace("nearest", "round")) for op in UNARY}
    functions |= {"maximum": torch.maximum, "minimum": torch.minimum, "div": torch.div}
    operators = {op: getattr(operator, op) for op in ("add", "sub", "mul", "pow", "lt", "le", "eq")}
    return {
        **{op: partial(of_tensors, function) for op, function in functions.items()},
        **{op: partial(arithmetic, function) for op, function in operators.items()},
        "and": operator.and_,
        "or": operator.or_,
        "not": torch.logical_not,
        "constant": float,
        "integer": lambda number: like.new_full((), number, dtype=torch.int64),
        "to_float": lambda x: x.to(like.dtype),
        "where": lambda condition, x, y: torch.where(condition, tensor(x), tensor(y)),
        "is_odd": lambda: torch.arange(like.shape[-1], device=like.device) % 2 == 1,
        "partner": partner,
        "round": lambda x, dtype: tensor(x).to(torch_dtype(dtype)).to(like.dtype),
        "narrow": lambda x: x,
        "detach": lambda x: tensor(x).detach(),
    }
