"""`torch.compile(model, backend="cutlass")`: Inductor, with two graph passes of ours."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.fx.node import map_aggregate

from ..compat import inductor, listed_passes, recompile_on_change
from ..runtime.dtypes import OPERAND_DTYPES, SCALED_DTYPES
from ..runtime.options import is_batch_invariant
from ..runtime.policy import (
    GROUPED_DTYPES,
    why_keep_pytorch,
    why_keep_pytorch_grouped,
    why_keep_pytorch_scaled,
)
from ..runtime.settings import SETTINGS
from .decompositions import Decompositions
from .loss import fuse_losses, with_logits
from .preparation import prepare
from .projections import fuse_projections
from .report import Outcome, record
from .rewrite import rewrite
from .settings import PREFIX, Settings

# Compiled code depends on the passes, on the formulas that they match, on the schemas of the ops,
# and on the strides that the planner gives results and padded operands.
_SOURCES = tuple(
    str(path)
    for folder in ("compiler", "ops", "planner", "catalog")
    for path in sorted(Path(__file__).parents[1].glob(f"{folder}/**/*.py"))
)
# Under `batch_invariant`, these would make other kernels of products before our pass sees them.
_NO_REWRITES = {"pattern_matcher": False, "freezing": False, "b2b_gemm_pass": False}


@dataclass(frozen=True)
class _Pass(inductor.CustomGraphPass):  # type: ignore[misc,name-defined]
    run: Callable[[Graph], None]
    # All that its result depends on, other than the graph and the sources.
    key: str
    # The user's pass, where Inductor has room for only one.
    first: Callable[[Graph], None] | None = None

    def __call__(self, graph: Graph) -> None:
        if self.first:
            self.first(graph)
        self.run(graph)

    def uuid(self) -> object:
        own = inductor.hash_files(_SOURCES, self.key)
        if self.first is None:
            return own
        theirs = self.first.uuid() if isinstance(self.first, inductor.CustomGraphPass) else None
        return (theirs, own) if theirs else None


def _after(users: Any, run: Callable[[Graph], None], key: str) -> object:
    listed = listed_passes(users)
    return _Pass(run, key, users) if listed is None else [*listed, _Pass(run, key)]


def _policy_answers(module: GraphModule, settings: Settings) -> list[str | None]:
    """The policy's answer for each dtype on this graph's devices. It enters the cache key."""
    values: list[object] = []
    map_aggregate([node.meta.get("example_value") for node in module.graph.nodes], values.append)
    devices = {value.device for value in values if isinstance(value, torch.Tensor)}
    answers = []
    for device in sorted(devices, key=str):
        answers += [
            why_keep_pytorch(
                dtype, device, replace_all=settings.replace_all, k_major=k_major, is_thin=is_thin
            )
            for dtype in OPERAND_DTYPES
            for k_major, is_thin in ((False, False), (True, False), (True, True))
        ]
        answers += [
            why_keep_pytorch_scaled(*dtypes, device, replace_all=settings.replace_all)
            for dtypes in SCALED_DTYPES
        ]
        answers += [
            why_keep_pytorch_grouped(dtype, device, replace_all=settings.replace_all)
            for dtype in GROUPED_DTYPES
        ]
    return answers


def _options_number() -> int:
    number: int = SETTINGS.options
    return number


def _unless_batch_invariant(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*args: Any) -> Any:
        if is_batch_invariant():
            raise RuntimeError(
                "cutlass backend: this graph was compiled without batch_invariant; "
                "call torch.compiler.reset() after setting the option"
            )
        return compiled(*args)

    return checked


class _Backend:
    __name__ = "cutlass"

    def __init__(self) -> None:
        self._used_cuda_graphs = False

    def __call__(
        self,
        module: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        options = options or {}
        settings = Settings.parse(options)
        theirs = {key: value for key, value in options.items() if not key.startswith(PREFIX)}
        patches = inductor.Wrapper(mode, theirs, None).config
        is_guarded = recompile_on_change(is_batch_invariant)
        if is_batch_invariant():
            settings, patches = settings.made_batch_invariant(), patches | _NO_REWRITES
        compiled = self._compile(module, example_inputs, settings, patches)
        if settings.batch_invariant:
            return compiled
        if is_batch_invariant():  # The guard is built last, and would record the new value.
            raise RuntimeError("cutlass backend: batch_invariant was set while a graph compiled")
        return compiled if is_guarded else _unless_batch_invariant(compiled)

    def _compile(
        self,
        module: GraphModule,
        example_inputs: Sequence[Any],
        settings: Settings,
        patches: dict[str, Any],
    ) -> Any:
        config = inductor.config
        with config.patch(patches):
            if config.triton.cudagraphs:
                self._used_cuda_graphs = True
                recompile_on_change(_options_number)  # A replay reads no options.
            pads = config.shape_padding
            key = repr((settings, pads, _policy_answers(module, settings)))
            passes = {
                "joint_custom_post_pass": partial(prepare, settings=settings, pads=pads),
                "post_grad_custom_post_pass": partial(rewrite, settings=settings),
            }
            chained = {name: _after(getattr(config, name), passes[name], key) for name in passes}
            table = Decompositions(settings.batch_invariant)
            outcomes: list[Outcome] = []
            returned = fuse_losses(module.graph, settings, outcomes)
            # A region that is checkpointed has a graph of its own.
            for part in (x for x in module.modules() if isinstance(x, GraphModule)):
                fuse_projections(part.graph, settings, outcomes)
                part.recompile()
        # As patches, and not as a context, they also reach the backward graph, compiled later.
        patches = {**patches, **chained, "shape_padding": False}
        compiled = inductor.compile_fx(
            module, example_inputs, config_patches=patches, decompositions=table
        )
        for outcome in outcomes:  # Only now, since compiling may send Dynamo back to the start.
            record(outcome)
        return with_logits(compiled, returned)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        if self._used_cuda_graphs:
            inductor.reset_cuda_graphs()
            self._used_cuda_graphs = False


backend = _Backend()
