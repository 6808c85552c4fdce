"""Has Inductor write a misaligned operand with padded rows, so that no GEMM has to copy it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..compat import inductor
from ..ops.dense.gemm import GEMM
from ..planner.matrices import padded_length
from ..planner.views import TMA_ALIGNMENT_BYTES
from ..runtime.dtypes import HALF_DTYPES, storage_type
from .nodes import aten, equal, erase_unused, insert, is_in_memory, replace, source, value
from .products import Product


def _padded_like(x: Tensor) -> Tensor:
    columns, dtype = x.shape[-1], storage_type(x.dtype)
    return x.new_empty((*x.shape[:-1], padded_length(columns, dtype)))[..., :columns]


@torch.library.custom_op("cutlass_compiler::store_aligned", mutates_args=())
def _store_aligned(x: Tensor) -> Tensor:
    return _padded_like(x).copy_(x)


_store_aligned.register_fake(_padded_like)
STORE_ALIGNED = torch.ops.cutlass_compiler.store_aligned.default


def _lower(x: Any) -> Any:
    """A copy, which Inductor merges into the kernel that computes `x`."""
    strides = inductor.convert_shape(value(inductor.V.graph.current_node).stride())
    copy = inductor.clone(x)
    copy.realize()
    inductor.as_storage_and_layout(copy, freeze=True, exact_strides=strides)
    return copy


inductor.register_lowering(STORE_ALIGNED, type_promotion_kind=None)(_lower)


def align_operands(products: Iterable[Product]) -> None:
    # For each misaligned matrix, the calls that read it, and the position and node of the operand.
    uses: dict[Node, list[tuple[Node, int, Node]]] = defaultdict(list)
    for call, operands in {product.node: product.operands for product in products}.items():
        for index, operand in enumerate(operands):
            matrix = source(operand) if operand.target is aten.permute.default else operand
            if _has_misaligned_rows(value(matrix)):
                uses[matrix].append((call, index, operand))

    for matrix, calls in uses.items():
        if len(calls) == 1 and is_in_memory(matrix):
            continue  # The op's own copy costs the same, and is freed sooner.
        aligned = insert(calls[0][0], STORE_ALIGNED, matrix)
        for user in list(matrix.users):
            if user.target is aten.sum.dim_IntList:  # A bias gradient needs no second copy.
                user.replace_input_with(matrix, aligned)
                _sum_by_product(user, aligned)
        for call, index, operand in calls:
            if operand is matrix:
                call.update_arg(index, aligned)
            else:
                call.update_arg(index, insert(call, aten.permute.default, aligned, operand.args[1]))
                erase_unused(operand)


def _sum_by_product(total: Node, matrix: Node) -> None:
    """Inductor does not vectorise a sum of misaligned rows, and a row of ones times them does."""
    tensor, result = value(matrix), value(total)
    is_half = tensor.dtype in HALF_DTYPES and result.dtype == tensor.dtype
    if not is_half or tensor.ndim != 2 or total.args[1] != [0]:
        return
    rows: Any = tensor.shape[0]
    if not isinstance(rows, int):
        rows = insert(total, aten.sym_size.int, matrix, 0)
    shape = [1, rows] if result.ndim == 2 else [rows]
    ones = insert(total, aten.full.default, shape, 1, dtype=tensor.dtype, device=tensor.device)
    replace(total, insert(total, GEMM, ones, matrix))


def _has_misaligned_rows(matrix: Tensor) -> bool:
    pitch = matrix.stride(-2)
    return (
        isinstance(pitch, int)
        and pitch * matrix.itemsize % TMA_ALIGNMENT_BYTES != 0
        and isinstance(matrix.shape[-1], int)
        and equal((matrix.shape[-1], matrix.stride(-1)), (pitch, 1))
        and not equal(matrix.shape[-2:-1], [1])
        and not any(equal([stride], [0]) for stride in matrix.stride())
    )
