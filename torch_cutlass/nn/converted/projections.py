"""Reads converted layers as `Projection`s, for a block that multiplies in their place."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, float32, nn

from ...ops.fused.projections import Adapter, Projection, project
from ...runtime.dtypes import FLOAT_DTYPES
from .choice import is_dense, why_keep
from .interception import Replacement, genuine, only_runs_forward, why_all_are_intercepted
from .layers import PLAIN_FORWARDS


class ConvertedLora(Replacement):
    """PEFT's LoRA layer round a converted one."""

    base_layer: Any

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (args or kwargs) and (found := _read([self], x, called=[])):
            return project(x, found[0])
        assert self.cutlass_replaces is not None
        return self.cutlass_replaces[0].forward(self, x, *args, **kwargs)


_LORA = ConvertedLora.forward
_DROPOUT, _IDENTITY = genuine(nn.Dropout, "forward"), genuine(nn.Identity, "forward")


def is_projection(module: Any) -> bool:
    """Whether it is a converted layer that only multiplies and adds a bias, or LoRA round one."""
    return _plain(_base_of(module)) is not None


def precision_of(module: Any) -> object:
    """Of a module that `is_projection`. None unless it trains in FP8."""
    return _base_of(module).cutlass_precision()


def projections(layers: Sequence[Any], x: Tensor) -> list[Projection] | None:
    """What each layer would multiply by, or None if any must be called itself.

    `x` stands for the input of each: only its class, dtype and device count.
    """
    return _read(layers, x, called=[*layers])


def why_not_adapted(layer: ConvertedLora) -> str | None:
    """Why its adapter would not join the base layer's product, whatever its input."""
    parts: list[nn.Module] = []
    if isinstance(adapter := _adapter(layer, parts), str):
        return adapter
    if not is_projection(layer):
        return "its base layer does more than multiply"
    return None if only_runs_forward(*parts) else "one of its parts is hooked or patched"


def _base_of(module: Any) -> Any:
    return module.base_layer if getattr(type(module), "forward", None) is _LORA else module


def _read(layers: Sequence[Any], x: Tensor, called: list[Any]) -> list[Projection] | None:
    """`called` gathers the modules whose calls would be left out."""
    found, allowed = [], None
    for layer in layers:
        adapter: Any = None
        if getattr(type(layer), "forward", None) is _LORA:
            if type(adapter := _adapter(layer, called)) is str:
                return None
            layer = called[-1]
        if (parameters := _plain(layer)) is None:
            return None
        weight, bias = parameters
        if precision := layer.cutlass_precision():
            # It runs our ops on anything. Its own code takes the local part of a DTensor.
            if hasattr(weight, "placements") or not is_dense(x) or x.dtype not in FLOAT_DTYPES:
                return None
            found.append(Projection(weight, bias, adapter, precision))
            continue
        settings = layer.cutlass_replace_all, layer.k_major
        # Then only the parameters' classes can change the answer. In float32 their sizes can too.
        is_known = settings == allowed and weight.dtype is not float32
        if not is_known and why_keep(x, weight, bias, *settings):
            return None
        allowed = settings
        found.append(Projection(weight, bias, adapter))
    return found if only_runs_forward(*called) and not why_all_are_intercepted() else None


def _plain(layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """Its (N, K) weight and its bias."""
    is_k_major = PLAIN_FORWARDS.get(getattr(type(layer), "forward", None))
    if is_k_major is None or not (parameters := layer.plain_parameters()):
        return None
    original, replaced = layer.cutlass_replaces
    weight, bias = parameters["weight"], parameters["bias"]
    # `F.linear` also takes a vector as its weight, and a bias that broadcasts.
    if original.forward is not replaced or not is_dense(weight) or weight.dim() != 2:
        return None
    weight = weight if is_k_major else weight.t()
    is_usual = bias is None or (is_dense(bias) and bias.shape == weight.shape[:1])
    return (weight, bias) if is_usual else None


def _adapter(layer: Any, called: list[Any]) -> Adapter | str:
    """Or why the layer runs its own code. Its parts join `called`, with the base layer last."""
    original, replaced = layer.cutlass_replaces
    children, state, names = layer._modules, layer.__dict__, layer.active_adapters
    if original.forward is not replaced:
        return "its class's forward is patched"
    if not getattr(children["base_layer"], "cutlass_takes_adapters", False):
        return "that fusion is skipped"
    if layer.disable_adapters or layer.merged:
        return "its adapters are disabled or merged"
    if len(names) != 1 or (name := names[0]) not in children["lora_A"]._modules:
        return "it does not have exactly one active adapter"
    scale = state["scaling"][name]
    is_variant = name in state.get("lora_variant", ()) or state["use_dora"].get(name)
    if is_variant or not (type(scale) in (float, int) and state.get("cast_input_dtype_enabled", 1)):
        return "it is a variant of LoRA"
    first, second = children["lora_A"]._modules[name], children["lora_B"]._modules[name]
    a, b, dropout = _plain(first), _plain(second), children["lora_dropout"]._modules[name]
    if a is None or b is None or a[1] is not None or b[1] is not None:
        return "its adapter is not two converted layers with no bias"
    if first.cutlass_precision() or second.cutlass_precision():
        return "its adapter trains in FP8"
    drops = type(dropout).forward is _DROPOUT and not dropout.inplace
    if not (drops or type(dropout).forward is _IDENTITY):
        return "its dropout is not PyTorch's"
    called += first, second, dropout, children["base_layer"]
    return Adapter(a[0], b[0], float(scale), dropout.p if drops and dropout.training else 0.0)
