"""Tells `FlopCounterMode`, and those who choose what to recompute, which ops are matmuls."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ...compat import PARTITIONER, OpOverload, add_costly_ops
from .imports import after_import
from .library import by_name

# Counts the multiplications of a call, from its arguments by name.
Products = Callable[[Mapping[str, Any]], int]
# Every op that multiplies, as a policy of selective checkpointing sees it.
MATMUL_OPS: list[OpOverload] = []

after_import(PARTITIONER, partial(add_costly_ops, MATMUL_OPS))


def count_as_matmul(op: OpOverload, products: Products) -> None:
    """As for PyTorch's ops, only the products count."""
    after_import("torch.utils.flop_counter", partial(_register, op, products))
    MATMUL_OPS.append(op)


def _register(op: OpOverload, products: Products) -> None:
    from torch.utils.flop_counter import register_flop_formula  # It imports Triton.

    def flops(*args: Any, out_val: object = None, **kwargs: Any) -> int:
        return 2 * products(by_name(op, args, kwargs))

    register_flop_formula(op.overloadpacket, get_raw=True)(flops)
