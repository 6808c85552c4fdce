"""Has Inductor write each part of a GEMM's concatenated operand with a kernel of its own.

Left alone, it computes every part under a mask for each element. For the gradients of q, k and v,
which come through RoPE, that takes over twice as long.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from ..compat import inductor
from ..ops.dense.gemm import GEMM
from .nodes import aten, insert, is_in_memory, readers, value


def _cat(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(parts, dim)


_concatenate = torch.library.custom_op("cutlass_compiler::concatenate", _cat, mutates_args=())
_concatenate.register_fake(_cat)
CONCATENATE = torch.ops.cutlass_compiler.concatenate.default


def _lower(parts: list[Any], dim: int) -> Any:
    return inductor.TensorBox(inductor.ConcatKernel.create(parts, dim))


inductor.register_lowering(CONCATENATE, type_promotion_kind=None)(_lower)


def store_parts_apart(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        arguments: Any = (*node.args, 0)
        (parts, dim), whole = arguments[:2], value(node)
        are_alike = all((value(x).dtype, value(x).ndim) == (whole.dtype, whole.ndim) for x in parts)
        is_operand = any(user.target is GEMM for user in readers(node))
        if is_operand and are_alike and len(parts) > 2 and not all(map(is_in_memory, parts)):
            node.replace_all_uses_with(insert(node, CONCATENATE, parts, dim % whole.ndim))
            graph.erase_node(node)
