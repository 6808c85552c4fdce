"""RoPE, and the step that gives q and k their norms and rotations in one kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...nn.converted.choice import runs_row_kernels
from ...ops.rowwise.heads import MAX_HEAD_DIM, prepare_heads, supports_tables
from ..operations import CASTS, REARRANGING, name_of
from .feed_forward import is_layer
from .formulas import (
    UNKNOWN,
    Formula,
    Part,
    agree,
    is_dtype,
    parts_after,
    samples,
    signature,
    unobserved,
)
from .graphs import Settings, Step, collapse, step_of
from .norms import NormStep, find_norm

_NAMES = {"add", "sub", "mul", "neg", "getitem", "unpack", *CASTS, *REARRANGING}
_JOINING = {"cat", "concat", "stack"}
_ANY_WIDTH = 16
_BOTH = (False, True)


class Rotation(NamedTuple):
    # Positions among the formula's leaves.
    cos: int
    sin: int
    interleaved: bool
    half_tables: bool
    # Whether the code's result is contiguous, whatever its input's layout. A `view` may need that.
    is_contiguous: bool
    dtype: torch.dtype | None = None


class Head(NamedTuple):
    """What happens to q or to k. A call brings its source, and the leaves of both formulas."""

    rotation: Formula
    norm: NormStep | None = None
    # Whether its source is (batch, tokens, heads, head_dim), and the step transposes it.
    is_transposed: bool = False


@dataclass(frozen=True, eq=False)
class HeadsStep(Step):
    heads: tuple[Head, ...]
    replace_all: bool
    findings: dict[object, Any] = field(default_factory=dict)

    def __call__(
        self, inputs: tuple[Any, ...], sources: tuple[Any, ...], leaves: tuple[Any, ...]
    ) -> Any:
        tensors = []
        for head, x in zip(self.heads, sources, strict=True):
            if not runs_row_kernels(x, self.replace_all) or x.dim() != 4:
                return self.unfused(*inputs)
            tensors.append(x.transpose(1, 2) if head.is_transposed else x)
        results = self._prepared(tensors, leaves, False) or self._prepared(tensors, leaves, True)
        if results is None:
            return self.unfused(*inputs)
        return results if len(results) > 1 else results[0]

    def _prepared(
        self, tensors: Sequence[Tensor], leaves: tuple[Any, ...], swaps: bool
    ) -> tuple[Tensor, ...] | None:
        """It `swaps` the middle axes of (batch, tokens, heads, head_dim), and swaps them back.

        A formula treats both axes alike, so only the tables' shapes show which has the tokens.
        """
        tensors = [x.transpose(1, 2) for x in tensors] if swaps else tensors
        q, k = tensors[0], tensors[-1]
        batch, _, tokens, width = q.shape
        is_alike = k.shape[0] == batch and k.shape[2:] == (tokens, width) and k.device == q.device
        dtypes = tuple(x.dtype for x in tensors)
        work = is_alike and self.work(q, (batch, tokens, width), dtypes, leaves, swaps)
        if not work:
            return None
        # A result lies in memory as its source does, unless the code makes it contiguous.
        is_contiguous = work["heads_first"]
        work["heads_first"] = not swaps if is_contiguous else q.stride(1) > q.stride(2)
        results = prepare_heads(tensors, width, **work)
        return tuple(x.transpose(1, 2) for x in results) if swaps else results

    def work(
        self,
        like: Tensor,
        sizes: tuple[int, int, int],
        dtypes: tuple[torch.dtype, ...],
        leaves: tuple[Any, ...],
        swaps: bool = False,
    ) -> dict[str, Any] | None:
        """The arguments of `prepare_heads`, or None. `sizes` are batch, tokens and head_dim."""
        (q_norm, q_rotation), (k_norm, k_rotation) = leaves[0], leaves[-1]
        width = sizes[2]
        key = width, dtypes, signature(like, (*q_norm, *k_norm, *q_rotation, *k_rotation))
        if (found := self.findings.get(key, UNKNOWN)) is UNKNOWN:
            found = key[2] and unobserved(self._find, like, width, dtypes, leaves)
            self.findings[key] = found
        if not found:
            return None
        norms, (first, last), settings = found
        cos, sin = q_rotation[first.cos], q_rotation[first.sin]
        if cos is not k_rotation[last.cos] or sin is not k_rotation[last.sin]:
            return None
        if swaps:
            cos, sin = (x.transpose(-3, -2) if x.dim() > 2 else x[:, None] for x in (cos, sin))
        if not supports_tables(cos, sin, first.half_tables, *sizes):
            return None
        norms = norms[0] and norms[0].norm(q_norm), norms[-1] and norms[-1].norm(k_norm)
        return {"norms": norms[: len(leaves)], "cos": cos, "sin": sin, **settings}

    def _find(self, like: Tensor, width: int, dtypes: Sequence[torch.dtype], leaves: Any) -> Any:
        norms, rotations = [], []
        for head, dtype, (of_norm, of_rotation) in zip(self.heads, dtypes, leaves, strict=False):
            norm = head.norm and find_norm(head.norm.function, like, width, dtype, of_norm)
            if (head.norm and not norm) or not 0 < width <= MAX_HEAD_DIM:
                return None
            dtype = norm.dtype if norm and norm.dtype else dtype
            if (found := _find(head.rotation, like, width, dtype, of_rotation)) is None:
                return None
            norms.append(norm)
            rotations.append(found)
        first, last = rotations[0], rotations[-1]
        settings = {
            "interleaved": first.interleaved,
            "half_tables": first.half_tables,
            "heads_first": first.is_contiguous,
            "out_dtypes": [*(x.dtype for x in rotations), *dtypes[len(rotations) :]],
        }
        return (norms, (first, last), settings) if first[2:5] == last[2:5] else None

    def formula(self, *arguments: Any) -> str:
        return self.applied_to(("q", "k") if len(self.heads) > 1 else ("x",))

    def applied_to(self, names: Sequence[str]) -> str:
        pairs = zip(self.heads, names, strict=False)
        return ", ".join(f"rope({f'{x.norm.name}({y})' if x.norm else y})" for x, y in pairs)


def _find(
    formula: Formula, like: Tensor, width: int, dtype: torch.dtype, leaves: Sequence[Any]
) -> Rotation | None:
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    tables = [leaves[i] for i in places]
    if len(tables) != 2 or any(x.dim() < 2 or x.device != like.device for x in tables):
        return None
    if not (found := _identify(formula, len(leaves), places, width, tables[0].shape[-1])):
        return None
    empty = [x.new_empty(0, x.shape[-1]) if isinstance(x, Tensor) else x for x in leaves]
    return found._replace(
        dtype=formula.run(like.new_empty(0, 0, 0, width, dtype=dtype), *empty).dtype
    )


def _identify(
    formula: Formula, count: int, places: list[int], width: int, columns: int
) -> Rotation | None:
    """`places` are those of the two tables among `count` leaves. Each has `columns`."""
    x = samples(2, 3, 5, width).transpose(1, 2)
    leaves = [samples(2, 1, 3, columns, seed=1 + i) for i in range(count)]
    if (values := formula.probe(x, *leaves)) is None:
        return None
    for (cos, sin), interleaved, is_half in product(permutations(places), _BOTH, _BOTH):
        turning = columns * (1 + is_half)
        fits = 0 < turning <= width and turning % 2 == 0
        if fits and agree(values, _rotated(x, leaves[cos], leaves[sin], turning, interleaved)):
            return Rotation(cos, sin, interleaved, is_half, values.is_contiguous())
    return None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, turning: int, interleaved: bool) -> Tensor:
    # Along `axis`, each column lies beside its partner. A table of half the width broadcasts there.
    axis, half = (-1 if interleaved else -2), turning // 2
    pairs = (half, -1) if interleaved else (-1, half)
    y, cos, sin = (each.reshape(*each.shape[:-1], *pairs) for each in (x[..., :turning], cos, sin))
    low, high = y.unbind(axis)
    turned = y * cos + torch.stack([-high, low], axis) * sin
    return torch.cat([turned.flatten(-2), x[..., turning:]], -1)


def find_rotations(graph: Graph, settings: Settings) -> None:
    if any(name_of(node) in _JOINING for node in graph.nodes):
        for x in graph.nodes:
            if x.op != "output":
                any(_replace(x, part, settings) for part in parts_after(x, _NAMES))
        _pair(graph)


def _replace(x: Node, part: Part, settings: Settings) -> bool:
    places = [i for i, leaf in enumerate(part.leaves) if not is_dtype(leaf)]
    if len(places) != 2 or part.names.isdisjoint(_JOINING):
        return False
    formula = part.formula(x)
    # The sizes come with the call. These only show that it is a rotation for some.
    whole = [int(y) for y in formula.numbers if y == int(y) and 2 < y <= MAX_HEAD_DIM]
    sizes = [(_ANY_WIDTH, _ANY_WIDTH), (_ANY_WIDTH, _ANY_WIDTH // 2)]
    sizes += [(2 * y, columns) for y in whole for columns in (y // 2, y, 2 * y)]
    if not any(_identify(formula, len(part.leaves), places, *each) for each in sizes):
        return False
    head, members = Head(formula), list(part.nodes)
    source: Any = x
    of_norm: tuple[Node, ...] = ()
    while set(members).issuperset(source.users):
        norm = step_of(source, NormStep)
        if is_transposition(source) and not head.is_transposed:
            head, earlier = head._replace(is_transposed=True), source.args[0]
        elif norm and not head.norm and (head.is_transposed or _keeps_layout(norm, source.args[1])):
            head, (earlier, of_norm) = head._replace(norm=norm), source.args[1:]
        else:
            break
        members.append(source)
        source = earlier
    step = partial(HeadsStep, heads=(head,), replace_all=settings.replace_all)
    leaves = ((of_norm, tuple(part.leaves)),)
    return bool(collapse(members, part.nodes[-1:], step, (source,), leaves, copied=part.copied))


def _keeps_layout(norm: NormStep, x: Any) -> bool:
    """PyTorch's own norms may give a contiguous result, which a view of a layer's is already."""
    return not norm.is_native or (name_of(x) in ("view", "reshape") and is_layer(x.args[0]))


def is_transposition(node: Any) -> bool:
    """Of the tokens and the heads."""
    if name_of(node) not in ("transpose", "permute") or node.kwargs:
        return False
    return node.args[1:] in ((1, 2), (2, 1), (0, 2, 1, 3), ((0, 2, 1, 3),))


def _pair(graph: Graph) -> None:
    waiting: dict[object, Any] = {}
    for node in graph.nodes:
        if (step := step_of(node, HeadsStep)) and len(step.heads) == 1:
            tables = frozenset(x for x in node.args[2][0][1] if not is_dtype(x))
            if first := waiting.pop(tables, None):
                heads = first.target.heads + step.heads
                both = partial(HeadsStep, heads=heads, replace_all=step.replace_all)
                arguments = (first.args[i] + node.args[i] for i in (1, 2))
                if first not in node.all_input_nodes:
                    collapse([first, node], [first, node], both, *arguments)
            else:
                waiting[tables] = node
