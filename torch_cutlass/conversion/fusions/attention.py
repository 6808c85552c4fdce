"""q, k and v with their norms and RoPE: one launch, or else one product and one pass."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled
from torch.fx import Graph, Node

from ...nn.converted.choice import (
    multiplied_as,
    needs_invariance,
    runs_row_kernels,
    takes_one_launch,
)
from ...nn.converted.projections import projections
from ...ops.fused.projected_heads import project_heads
from ...ops.fused.projections import Projection, merging_pays, project, project_merged
from ...ops.rowwise.heads import MAX_HEAD_DIM, Packed, prepare_heads
from ..operations import name_of
from .feed_forward import is_layer
from .graphs import Settings, Step, collapse, only_user, step_of
from .norms import NormStep
from .rotations import HeadsStep, is_transposition


@dataclass(frozen=True, eq=False)
class AttentionStep(Step):
    """It gets three layers, or one whose output is cut at `bounds`, and the sizes of each view."""

    replace_all: bool
    rotation: HeadsStep | None
    bounds: tuple[int, ...]

    def __call__(
        self,
        inputs: tuple[Any, ...],
        x: Tensor,
        layers: tuple[Any, ...],
        views: tuple[Any, ...],
        leaves: tuple[Any, ...],
    ) -> Any:
        if (found := _projections(x, layers, self.replace_all)) is None:
            return self.unfused(*inputs)
        if self.bounds:
            k_start, v_start = self.bounds
            widths = k_start, v_start - k_start, found[0].weight.shape[0] - v_start
        else:
            widths = found[0].weight.shape[0], found[1].weight.shape[0], found[2].weight.shape[0]
        if not (width := _head_dim(x, widths, views)):
            return self.unfused(*inputs)
        dtypes = (multiplied_as(x),) * 3
        if self.rotation is None:
            work: Any = {"norms": (), "cos": None, "sin": None, "out_dtypes": dtypes}
        elif not (work := self.rotation.work(x, (x.shape[0], x.shape[1], width), dtypes, leaves)):
            return self.unfused(*inputs)
        may_fuse = takes_one_launch(x, widths, self.rotation is not None) and not needs_invariance()
        if may_fuse and (results := project_heads(x, found, widths, width, **work)):
            return results
        if not (self.bounds or _merges(x, found, self.replace_all)):
            return self.unfused(*inputs)
        packed = project(x, found[0]) if self.bounds else project_merged(x, found)
        heads = widths[0] // width, widths[1] // width, widths[2] // width
        return prepare_heads(Packed(packed, heads), width, **work)

    def formula(self, *arguments: Any) -> str:
        layers = arguments[1]
        names = [f"{layers[0]}[{i}]" for i in range(3)] if self.bounds else layers
        first = self.rotation.applied_to(names) if self.rotation else ", ".join(names[:2])
        return f"{first}, {names[2]}"


@dataclass(frozen=True, eq=False)
class MergedStep(Step):
    """Three layers from one product, where a norm over all heads stands before the views."""

    replace_all: bool

    def __call__(self, inputs: tuple[Any, ...], x: Tensor, layers: tuple[Any, ...]) -> Any:
        found = _projections(x, layers, self.replace_all)
        if found is None or not _merges(x, found, self.replace_all):
            return self.unfused(*inputs)
        widths = [each.weight.shape[0] for each in found]
        # Autograd does not take these for views, so each may be changed in place.
        return project_merged(x, found).unsafe_split_with_sizes(widths, -1)

    def formula(self, *arguments: Any) -> str:
        return ", ".join(arguments[1])


def _projections(x: Tensor, layers: tuple[Any, ...], replace_all: bool) -> list[Projection] | None:
    # With one token, the model's own q, k and v are contiguous, and slices would not be.
    if not runs_row_kernels(x, replace_all) or x.dim() != 3 or x.shape[1] < 2:
        return None
    return projections(layers, x)


def _merges(x: Tensor, found: list[Projection], replace_all: bool) -> bool:
    # The order of a product's sums depends on its N, so merging must not depend on the batch.
    if needs_invariance():
        return False
    # Without an input gradient to share, joining the weights costs the host more than it saves.
    return replace_all or (is_grad_enabled() and merging_pays(x, found))


def _head_dim(x: Tensor, widths: tuple[int, ...], views: tuple[Any, ...]) -> int | None:
    """If each view only cuts its last axis into heads of one size."""
    batch, tokens, _ = x.shape
    found = None
    for width, sizes in zip(widths, views, strict=True):
        if not isinstance(sizes, tuple) or len(sizes) != 4 or sizes.count(-1) > 1:
            return None
        size = width // max(sizes[2], 1) if sizes[3] == -1 else sizes[3]
        if not 0 < size <= min(width, MAX_HEAD_DIM) or width % size or size != (found or size):
            return None
        if (
            sizes[0] not in (batch, -1)
            or sizes[1] not in (tokens, -1)
            or sizes[2] not in (width // size, -1)
        ):
            return None
        found = size
    return found if batch else None


class _Branch(NamedTuple):
    """From a layer to a view of its output as (batch, tokens, heads, head_dim)."""

    layer: Any
    columns: Any
    view: Node

    @property
    def sizes(self) -> Any:
        return self.view.args[1] if len(self.view.args) == 2 else self.view.args[1:]


def fuse_attention(graph: Graph, settings: Settings) -> None:
    by_input: dict[object, list[_Branch]] = {}
    for node in graph.nodes:
        if name_of(node) in ("view", "reshape") and only_user(node) and not node.kwargs:
            source = node.args[0]
            columns = source if _bounds(source) else None
            if is_layer(layer := source.args[0] if columns else source):
                by_input.setdefault(layer.args[1], []).append(_Branch(layer, columns, node))
    for x, branches in by_input.items():
        if len(branches) == 3:
            _fuse(x, branches, settings)
    for x in graph.nodes:
        layers = [user for user in x.users if is_layer(user)]
        readers = [only_user(layer) for layer in layers]
        normed = [each for each in readers if step_of(each, NormStep)]
        if len(layers) == 3 and len(normed) == 2 and "view" in map(name_of, readers):
            step = partial(MergedStep, replace_all=settings.replace_all)
            collapse(layers, layers, step, x, tuple(layer.args[0] for layer in layers))


def _bounds(node: Any) -> tuple[int, int | None] | None:
    match node.args[1:] if name_of(node) == "getitem" else None:
        case ((first, slice(start=int() | None as start, stop=int() | None as stop, step=None)),):
            return (start or 0, stop) if first is ... else None
    return None


def _fuse(x: object, branches: list[_Branch], settings: Settings) -> None:
    users = [only_user(branch.view) for branch in branches]
    rotating = next((user for user in users if step_of(user, HeadsStep)), None)
    members, results, leaves = [], [], ()
    if rotating is not None:
        sources, leaves = rotating.args[1:]
        by_view = {branch.view: branch for branch in branches}
        is_pair = len(sources) == 2 and by_view.keys() >= set(sources)
        if not is_pair or not all(head.is_transposed for head in rotating.target.heads):
            return
        branches = [*map(by_view.pop, sources), *by_view.values()]
        results = sorted(rotating.users, key=lambda item: item.args[1])
        members = [rotating]
    results += [only_user(branch.view) for branch in branches[len(results) :]]
    if not all(map(is_transposition, results[2 * len(members) :])):
        return
    layers = tuple(branch.layer.args[0] for branch in branches)
    bounds = [_bounds(branch.columns) for branch in branches]
    cuts: tuple[int, ...] = ()
    if any(bounds):
        cuts = tuple(each[0] for each in bounds[1:] if each)
        is_whole = len(cuts) == 2 and bounds == [(0, cuts[0]), cuts, (cuts[1], None)]
        if not is_whole or not 0 < cuts[0] < cuts[1] or len({x.layer for x in branches}) > 1:
            return
    members += [*results, *(node for branch in branches for node in branch if node)]
    views = tuple(branch.sizes for branch in branches)
    rotation = rotating and rotating.target
    step = partial(AttentionStep, replace_all=settings.replace_all, rotation=rotation, bounds=cuts)
    collapse(members, results, step, x, layers[: 1 if cuts else 3], views, leaves)
