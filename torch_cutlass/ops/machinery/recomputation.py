"""Tells those who choose what a backward pass recomputes which ops are matmuls."""

from functools import wraps
from typing import Any

from torch._ops import OpOverload

from .imports import after_import

# Every op that multiplies, as a policy of selective checkpointing sees it.
MATMUL_OPS: list[OpOverload] = []


def _tell_partitioner() -> None:
    """`torch.compile` builds its list of costly ops in a function, and has no way to add one."""
    from torch._functorch import partitioners

    pytorch_op_list = partitioners.get_default_op_list

    @wraps(pytorch_op_list)
    def op_list(*args: Any, **kwargs: Any) -> partitioners.OpTypes:
        op_types = pytorch_op_list(*args, **kwargs)
        op_types.compute_intensive_ops.update(op.overloadpacket for op in MATMUL_OPS)
        return op_types

    partitioners.get_default_op_list = op_list


after_import("torch._functorch.partitioners", _tell_partitioner)
