"""`torch.compile(model, backend="cutlass")`: Inductor, with two graph passes of ours."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch._inductor import compile_fx, config, custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, GraphModule
from torch.utils._pytree import tree_leaves

from ..runtime.dtypes import OPERAND_DTYPES, SCALED_DTYPES
from ..runtime.policy import (
    GROUPED_DTYPES,
    why_keep_pytorch,
    why_keep_pytorch_grouped,
    why_keep_pytorch_scaled,
)
from .preparation import prepare
from .rewrite import rewrite
from .settings import PREFIX, Settings

# Compiled code depends on the passes, on the formulas that they match, on the schemas of the ops,
# and on the strides that the planner gives results and padded operands.
_SOURCES = tuple(
    str(path)
    for folder in ("compiler", "ops", "planner", "catalog")
    for path in sorted(Path(__file__).parents[1].glob(f"{folder}/**/*.py"))
)


@dataclass(frozen=True)
class _Pass(CustomGraphPass):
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
        own = get_hash_for_files(_SOURCES, self.key)
        if self.first is None:
            return own
        theirs = self.first.uuid() if isinstance(self.first, CustomGraphPass) else None
        return (theirs, own) if theirs else None


def _after(users: Any, run: Callable[[Graph], None], key: str) -> object:
    if listed := getattr(custom_graph_pass, "get_custom_graph_passes", None):
        return [*listed(users), _Pass(run, key)]
    return _Pass(run, key, users)


def _verdicts(module: GraphModule, settings: Settings) -> list[str | None]:
    """Everything that the policy may say of this graph."""
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    devices = {value.device for value in values if isinstance(value, torch.Tensor)}
    verdicts = []
    for device in sorted(devices, key=str):
        verdicts += [
            why_keep_pytorch(dtype, device, replace_all=settings.replace_all, k_major=k_major)
            for dtype in OPERAND_DTYPES
            for k_major in (False, True)
        ]
        verdicts += [
            why_keep_pytorch_scaled(*dtypes, device, replace_all=settings.replace_all)
            for dtypes in SCALED_DTYPES
        ]
        verdicts += [
            why_keep_pytorch_grouped(dtype, device, replace_all=settings.replace_all)
            for dtype in GROUPED_DTYPES
        ]
    return verdicts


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
        patches = torch._TorchCompileInductorWrapper(mode, theirs, None).config
        with config.patch(patches):
            self._used_cuda_graphs |= config.triton.cudagraphs
            pads = config.shape_padding
            key = repr((settings, pads, _verdicts(module, settings)))
            passes = {
                "joint_custom_post_pass": partial(prepare, settings=settings, pads=pads),
                "post_grad_custom_post_pass": partial(rewrite, settings=settings),
            }
            chained = {name: _after(getattr(config, name), passes[name], key) for name in passes}
        # As patches, and not as a context, they also reach the backward graph, compiled later.
        patches = {**patches, **chained, "shape_padding": False}
        return compile_fx.compile_fx(module, example_inputs, config_patches=patches)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        if self._used_cuda_graphs:
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()
            self._used_cuda_graphs = False


backend = _Backend()
