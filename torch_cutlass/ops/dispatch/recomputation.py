"""Tells those who choose what a backward pass recomputes which ops are matmuls."""

from functools import partial

from ...compat import PARTITIONER, OpOverload, add_costly_ops
from .imports import after_import

# Every op that multiplies, as a policy of selective checkpointing sees it.
MATMUL_OPS: list[OpOverload] = []

after_import(PARTITIONER, partial(add_costly_ops, MATMUL_OPS))
