"""Finds PyTorch's matrix products in a graph, and turns them into `gemm`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from ..ops.dense.gemm import GEMM
from ..planner.views import TMA_ALIGNMENT_BYTES
from ..runtime.dtypes import HALF_DTYPES, torch_name
from ..runtime.policy import has_thin_side, why_keep_pytorch
from .nodes import aten, equal, insert, is_tensor, value
from .settings import Settings

_ADDING = ("addmm", "baddbmm")
_REPLACEABLE = ("mm", "bmm", "_int_mm", *_ADDING)
_OTHERS = (
    *("_scaled_mm", "_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"),
    *("addbmm", "_trilinear", "_cslt_sparse_mm", "_sparse_semi_structured_mm"),
    *("_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu", "_weight_int8pack_mm"),
)


@dataclass(eq=False)
class Product:
    """A call of an op of ours that was PyTorch's product, and notes for the report."""

    node: Node
    fused: list[str] = field(default_factory=list)
    unfused: list[str] = field(default_factory=list)

    @property
    def operands(self) -> tuple[Node, Node]:
        a, b = self.node.args[:2]
        assert isinstance(a, Node)
        assert isinstance(b, Node)
        return a, b

    @property
    def is_linear(self) -> bool:
        """Whether it is `a @ b`, perhaps with a bias."""
        node = self.node
        return node.target is GEMM and node.args[3] is None and not node.kwargs

    @property
    def is_bare(self) -> bool:
        """Whether it is `a @ b` and no more."""
        return self.is_linear and self.node.args[2] is None

    def shaped_like_result(self, node: Node, is_column: bool = False) -> Node:
        """`node`, which has as many elements as the result or one column of it, in that shape."""
        *rows, n = value(self.node).shape
        shape = (*rows, 1 if is_column else n)
        if equal(value(node).shape, shape):
            return node
        a, b = self.operands
        owners = [*(len(shape) - 1) * [a], b]
        sizes = [
            size if isinstance(size, int) else insert(self.node, aten.sym_size.int, owner, axis)
            for axis, (size, owner) in enumerate(zip(shape, owners, strict=True))
        ]
        return insert(self.node, aten.reshape.default, node, sizes)


def pytorch_products(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        is_aten = getattr(node.target, "namespace", None) == "aten"
        if is_aten and _name(node) in _REPLACEABLE + _OTHERS:
            yield node


def describe(node: Node) -> str:
    a, b = map(value, _operands(node))
    return f"{_name(node)} {torch_name(a.dtype)} {tuple(a.shape)} @ {tuple(b.shape)}"


def why_left(node: Node, settings: Settings) -> str | None:
    a, b = map(value, _operands(node))
    if _name(node) not in _REPLACEABLE or not str(node.target).endswith(".default"):
        return f"the backend has no rule for {node.target}"
    if a.dtype != b.dtype or not (a.dtype.is_floating_point or _name(node) == "_int_mm"):
        return f"no kernel takes {a.dtype} and {b.dtype} to {value(node).dtype}"
    if not all(isinstance(scalar, int | float) for scalar in node.kwargs.values()):
        return "alpha or beta is not a real constant"
    if has_free_unbacked_symbols(a.shape[:-2]):
        return "the batch size depends on the data"
    k_major = _has_aligned_rows(a, -1, -2) and _has_aligned_rows(b, -2, -1)
    is_thin = has_thin_side([x for x in (*a.shape[-2:], b.shape[-1]) if isinstance(x, int)])
    return why_keep_pytorch(
        a.dtype, a.device, replace_all=settings.replace_all, k_major=k_major, is_thin=is_thin
    )


def is_integer(node: Node) -> bool:
    return not (value(node).is_floating_point() or value(node).is_complex())


def has_epilogues(node: Node, settings: Settings) -> bool:
    """Only 16-bit kernels apply activations themselves. The others leave it to a second kernel."""
    dtype = value(node).dtype
    return dtype in HALF_DTYPES or (settings.replace_all and dtype == torch.float32)


def take(node: Node) -> Product:
    """Makes the node a call of `gemm`, with all four tensor arguments spelled out."""
    a, b = _operands(node)
    scalars = {name: x for name, x in node.kwargs.items() if isinstance(x, int | float) and x != 1}
    addend = node.all_input_nodes[0] if _name(node) in _ADDING else None
    if scalars.get("beta") == 0:
        addend = None
        del scalars["beta"]
    product = Product(node)
    bias, c = None, addend
    if addend is not None and "beta" not in scalars and is_row_of(addend, node):
        bias, c = as_vector(addend, node), None
    if addend is not None:
        product.fused.append("bias" if bias else "addend")
    node.target, node.args = GEMM, (a, b, bias, c)
    node.kwargs = {name: float(x) for name, x in scalars.items()}
    return product


def is_row_of(addend: object, result: Node) -> bool:
    """Whether `addend` holds one value for each column of `result`."""
    if not (isinstance(addend, Node) and is_tensor(addend)):
        return False
    shape = value(addend).shape
    return equal(shape, (*(len(shape) - 1) * [1], value(result).shape[-1]))


def as_vector(row: Node, place: Node) -> Node:
    return row if value(row).dim() == 1 else insert(place, aten.reshape.default, row, [-1])


def _name(node: Node) -> str:
    return str(node.target).split(".")[1]


def _operands(node: Node) -> list[Node]:
    first = _name(node) in (*_ADDING, "addbmm")
    return [x for x in node.args[first : first + 2] if isinstance(x, Node)]


def _has_aligned_rows(matrix: Tensor, along: int, across: int) -> bool:
    pitch_bytes = matrix.stride(across) * matrix.itemsize
    is_aligned = statically_known_true(pitch_bytes % TMA_ALIGNMENT_BYTES == 0)
    return is_aligned and statically_known_true(matrix.stride(along) == 1)
