"""The ways to run a whole model: ours, and the rivals of each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch_cutlass


def _unchanged(model: Any, recipe: str | None, replace_all: bool) -> None:
    pass


def with_convert(model: Any, recipe: str | None, replace_all: bool) -> None:
    torch_cutlass.convert(model, recipe, replace_all=replace_all)


def _with_liger(model: Any, recipe: str | None, replace_all: bool) -> None:
    import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model)


def _with_torchao(model: Any, recipe: str | None, replace_all: bool) -> None:
    """It leaves the head in high precision, as `convert` does."""
    float8, head = import_module("torchao.float8"), model.get_output_embeddings()
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    float8.convert_to_float8_training(
        model,
        module_filter_fn=lambda layer, name: layer is not head,
        config=replace(config, emulate=model.device.type == "cpu"),
    )


@dataclass(frozen=True)
class Route:
    name: str
    # Changes the model in place. It gets `recipe`, and `convert`'s `replace_all`.
    change: Callable[[Any, str | None, bool], None] = _unchanged
    recipe: str | None = None
    # Of `torch.compile`.
    backend: str | None = None
    # Compiles one decoder layer for all of them, in place of the whole model.
    by_layer: bool = False
    # Only our routes have rivals. Of each group, the fastest is reported.
    rivals: tuple[tuple["Route", ...], ...] = ()
    # It needs another package. If it fails, it is left out and the run still succeeds.
    is_optional: bool = False


EAGER = Route("eager")
COMPILE = Route("compile", backend="inductor")
COMPILE_LAYERS = Route("compile-layers", backend="inductor", by_layer=True)
LIGER = Route("liger", _with_liger, is_optional=True)
TORCHAO = tuple(
    Route(f"torchao-{recipe}", _with_torchao, recipe, "inductor", by_layer=True, is_optional=True)
    for recipe in ("tensorwise", "rowwise")
)
CONVERT = Route("convert", with_convert, rivals=((EAGER,), (COMPILE,), (COMPILE_LAYERS,), (LIGER,)))
BACKEND = Route("backend", backend="cutlass", rivals=((COMPILE,),))

_FP8_RIVALS = (COMPILE_LAYERS,), TORCHAO, (CONVERT,)
FP8 = tuple(
    Route(f"{method}-{precision}", with_convert, precision, backend, bool(backend), _FP8_RIVALS)
    for precision in ("fp8", "fp8_block")
    for method, backend in (("convert", None), ("backend", "cutlass"))
)
