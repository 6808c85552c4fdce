"""RMSNorm and LayerNorm, with the additions before and after them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, promote_types
from torch.fx import Graph, Node

from ...compat import any_requires_grad, is_transformed, may_be_compiled
from ...nn.converted.choice import autocast_dtype, is_plain_rows, needs_invariance, runs_row_kernels
from ...nn.converted.projections import projections
from ...ops.dispatch.shortcut import is_plain_call
from ...ops.float8.norms import normalize_quantized
from ...ops.rowwise.norm import MAX_RANK, MAX_WIDTH, Norm, normalize
from ...runtime.dtypes import HALF_DTYPES
from ..operations import ARITHMETIC, CASTS, STATISTICS, name_of
from .formulas import UNKNOWN, Formula, Part, agree, parts_after, samples, signature, unobserved
from .graphs import Settings, Step, collapse, only_user, operands, step_of

_NAMES = {*ARITHMETIC, *CASTS, *STATISTICS, "getitem", "floordiv"}
_NATIVE = (["layer_norm"], ["rms_norm"])
# Below this many elements, PyTorch's own single kernel costs the host less than ours saves.
_LEAST_FOR_NATIVE = 1 << 22
_ANY_WIDTH = 16
# The default of `F.layer_norm`, and that of `F.rms_norm` in FP64 and in the dtypes that we take.
_LAYER_EPS, _PROBED_EPS, _RMS_EPS = (
    1e-5,
    torch.finfo(torch.float64).eps,
    torch.finfo(torch.float32).eps,
)


class Finding(NamedTuple):
    """The fields of a `Norm`, with the positions of its tensors among the formula's leaves."""

    weight: int | None
    bias: int | None
    eps: float
    centers: bool
    offset: float
    dtype: torch.dtype | None = None

    def norm(self, leaves: Sequence[Any]) -> Norm:
        weight = None if self.weight is None else leaves[self.weight]
        return Norm(weight, None if self.bias is None else leaves[self.bias], *self[2:5])


@dataclass(frozen=True, eq=False)
class NormStep(Step):
    """`norm(x + scale * addend) + residual`. If it `hands_on`, that sum is its second result.

    If only FP8 layers read its result, it gets those `layers`, or the `child` that has them.
    """

    function: Formula
    name: str
    replace_all: bool
    is_native: bool
    scale: float = 1.0
    hands_on: bool = False
    # Whether only linear layers read it, which autocast would give a cast of it.
    feeds_layers: bool = False
    findings: dict[object, Any] = field(default_factory=dict)

    def __call__(
        self,
        inputs: tuple[Any, ...],
        x: Tensor,
        leaves: tuple[Any, ...],
        addend: Tensor | None = None,
        residual: Tensor | None = None,
        *,
        layers: Sequence[Any] | None = None,
        child: tuple[Any, ...] | None = None,
    ) -> Any:
        if not runs_row_kernels(x, self.replace_all):
            return self.unfused(*inputs)
        is_small = self.is_native and x.numel() < _LEAST_FOR_NATIVE
        if is_small and not (self.replace_all or needs_invariance()):
            return self.unfused(*inputs)
        if not (addend is None or _lies_like(addend, x)) or not (
            residual is None or _lies_like(residual, x)
        ):
            return self.unfused(*inputs)
        stream_dtype = x.dtype if addend is None else promote_types(x.dtype, addend.dtype)
        key = (width := x.shape[-1]), stream_dtype, signature(x, leaves)
        if (found := self.findings.get(key, UNKNOWN)) is UNKNOWN:
            found = key[2] and unobserved(find_norm, self.function, x, width, stream_dtype, leaves)
            self.findings[key] = found
        if not found:
            return self.unfused(*inputs)
        dtype = found.dtype if residual is None else promote_types(found.dtype, residual.dtype)
        if self.feeds_layers:
            dtype = autocast_dtype(x) or dtype
        norm, scale, alias = found.norm(leaves), self.scale, self.hands_on
        if child:
            layers = child[0](*child[1:])
        if layers and (form := _float8_form(layers, x, addend, norm, stream_dtype, dtype)):
            results = normalize_quantized(x, norm, form, addend, scale, alias)
            return results if alias else results[0]
        results = normalize(
            x, norm, dtype, addend=addend, addend_scale=scale, residual=residual, alias=alias
        )
        return results if alias else results[0]

    def formula(self, *arguments: Any) -> str:
        _, _, addend, residual = (*arguments, None, None)[:4]
        return f"{self.name}({'x + residual' if addend else 'x'}){' + residual' * bool(residual)}"


def _float8_form(
    layers: Sequence[Any],
    x: Tensor,
    addend: Tensor | None,
    norm: Norm,
    stream_dtype: torch.dtype,
    dtype: torch.dtype,
) -> tuple[torch.dtype, str, bool] | None:
    """What `normalize_quantized` is to write for these readers, or None if it cannot serve them."""
    # The layers multiply in autocast's dtype.
    dtype = autocast_dtype(x) or dtype
    if dtype not in HALF_DTYPES or stream_dtype not in (dtype, torch.float32) or x.dim() > MAX_RANK:
        return None
    found: Any = projections(layers, x)
    if not (found and found[0].precision) or is_transformed() or may_be_compiled(*layers):
        return None
    recipe, tensors = found[0].precision.recipe, (x, addend, norm.weight, norm.bias)
    # A mode may look at any tensor, and an adapter multiplies the wide one.
    is_wide_too = not is_plain_call(*tensors)
    for _, _, adapter, precision in found:
        if precision is None or precision.recipe != recipe:
            return None
        is_wide_too |= adapter is not None
    if is_grad_enabled():
        # The layers save the stream. Other code may change one that the norm does not save too.
        trains = any_requires_grad(*(each.weight for each in found))
        if x.is_inference() or (trains and not any_requires_grad(*tensors)):
            return None
    return dtype, recipe, is_wide_too


def _lies_like(other: Any, x: Tensor) -> bool:
    return is_plain_rows(other) and other.shape == x.shape and other.device == x.device


def find_norm(
    formula: Formula, x: Tensor, width: int, dtype: torch.dtype, leaves: Sequence[Any]
) -> Finding | None:
    if not 0 < width <= MAX_WIDTH or any(
        y.shape != (width,) or y.device != x.device for y in leaves
    ):
        return None
    found = _identify(formula, width, len(leaves))
    return found and found._replace(
        dtype=formula.run(x.new_zeros(1, width, dtype=dtype), *leaves).dtype
    )


def _identify(formula: Formula, width: int, count: int) -> Finding | None:
    """Rows from far below any eps to far above 1 show where it is added, and a row of zeros too."""
    sizes = torch.tensor([0, 1e-9, 1e-6, 1e-4, 1e-2, 1, 1e3], dtype=torch.float64, device="cpu")
    x = (samples(2, len(sizes), width) + 0.5) * sizes[:, None]
    leaves = [samples(width, seed=1 + i) for i in range(count)]
    if count > 2 or (values := formula.probe(x, *leaves)) is None:
        return None
    places = dict.fromkeys(permutations([*range(count), None, None][:2]))
    epsilons = [*(x for x in formula.numbers if 0 < x < 1), _LAYER_EPS, _PROBED_EPS]
    for (weight, bias), eps, centers, offset in product(
        places, epsilons, (False, True), (0.0, 1.0)
    ):
        y = x - x.mean(-1, keepdim=True) if centers else x
        y = y * (y.square().mean(-1, keepdim=True) + eps).rsqrt()
        y = y if weight is None else y * (offset + leaves[weight])
        if agree(values, y if bias is None else y + leaves[bias]):
            return Finding(weight, bias, eps if eps in epsilons[:-1] else _RMS_EPS, centers, offset)
    return None


def find_norms(graph: Graph, settings: Settings) -> None:
    for x in graph.nodes if any(name_of(node) in STATISTICS for node in graph.nodes) else ():
        while x.op != "output" and "parameter" not in x.meta:
            if not any(_replace(x, part, settings) for part in parts_after(x, _NAMES)):
                break


def _replace(x: Node, part: Part, settings: Settings) -> bool:
    shapes = {leaf.meta.get("parameter", ()) for leaf in part.leaves}
    if part.names.isdisjoint(STATISTICS) or any(len(shape) != 1 for shape in shapes):
        return False
    formula = part.formula(x)
    whole = [int(y) for y in formula.numbers if y == int(y) and 2 < y <= MAX_WIDTH]
    widths = [shape[0] for shape in shapes] or [_ANY_WIDTH, *whole]
    found = next(filter(None, (_identify(formula, y, len(part.leaves)) for y in widths)), None)
    if found is None:
        return False
    step = partial(
        NormStep,
        function=formula,
        name="layer_norm" if found.centers else "rms_norm",
        replace_all=settings.replace_all,
        is_native=[name_of(y) for y in part.nodes if y not in part.copied] in _NATIVE,
    )
    end = part.nodes[-1:]
    return bool(collapse(part.nodes, end, step, x, tuple(part.leaves), copied=part.copied))


def protect_inputs(graph: Graph, changed: Sequence[Node]) -> None:
    """Our backward pass needs a norm's input as it was. The model's own code may keep a copy."""
    for node in graph.nodes:
        if step_of(node, NormStep) and (x := node.args[1]) in changed:
            with graph.inserting_before(node):
                node.replace_input_with(x, graph.call_method("clone", (x,)))
            node.meta["callee"] = None


def fuse_additions(graph: Graph) -> None:
    for node in graph.nodes:
        if (step := step_of(node, NormStep)) and len(node.args) == 3:
            _fuse_additions(node, step)


def _fuse_additions(node: Any, step: NormStep) -> None:
    _, source, leaves = node.args
    before, x, addend, scale = _sum_before(source)
    members, end, residual = [*before, node], node, None
    for y, other in operands(only_user(node), "add"):
        if y is node and other is not node and _is_activations(other):
            end, residual = only_user(node), other
            members.append(end)
    # What reads the norm's input later takes it from the step, whose backward adds both gradients.
    order = {each: index for index, each in enumerate(node.graph.nodes)}
    others = [user for user in source.users if user not in members]
    later = [user for user in others if before or order[user] > order[end]]
    if len(members) == 1 and not later:
        return

    make_step = replace(step, scale=scale, hands_on=bool(later)).with_fallback
    results = [end, source] if later else [end]
    outputs = collapse(members, results, make_step, x, leaves, addend, residual)
    if outputs and later and not before:
        outputs[0].args[0].meta["callee"] = None  # type: ignore[union-attr]
        for user in later:
            user.replace_input_with(source, outputs[1])


def _sum_before(source: Node) -> tuple[list[Node], Node, Node | None, float]:
    """The nodes and the terms of `source` as `x + scale * addend`."""
    sums = [pair for pair in operands(source, "add") if all(map(_is_activations, pair))]
    for x, term in sums:
        for addend, scale in operands(term, "mul"):
            if type(scale) in (int, float) and only_user(term) and x is not term:
                return [term, source], x, addend, float(scale)
    return ([source], *sums[0], 1.0) if sums else ([], source, None, 1.0)


def _is_activations(value: object) -> bool:
    return isinstance(value, Node) and "parameter" not in value.meta


def narrow_results(graph: Graph, is_layer_of: Callable[[Node, Node], bool]) -> None:
    """Finds the norms that `feeds_layers`. `is_layer_of(user, y)` says if only a layer reads y."""
    for node in graph.nodes:
        if step := step_of(node, NormStep):
            y = next(x for x in node.users if x.args[1] == 0) if step.hands_on else node
            if y.users and all(is_layer_of(user, y) for user in y.users):
                node.target = replace(step, feeds_layers=True)
