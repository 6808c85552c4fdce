"""What the layers that hold a quantized weight share.

The parts are the layer's buffers, and `weight` wraps them when it is read. So DDP, FSDP2, tracers
and exporters meet only plain tensors, and a call pays nothing for the subclass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from .. import compat
from ..catalog.weight_formats import WeightFormat
from ..runtime.dtypes import FLOAT_DTYPES
from ..weights import distributed
from ..weights.parts import WeightParts, dequantize
from ..weights.quantized_weight import QuantizedWeight, Storage
from ..weights.traced_weight import TracedWeight
from .converted.choice import is_dense
from .converted.classes import converted_class, original_class
from .converted.interception import Replacement
from .converted.layers import WHY_HIGH_PRECISION, layer_kinds
from .converted.wrappers import has_instance_forward, offloaded_modules, set_class
from .tensor_parallel import parallel_linear

Layer = TypeVar("Layer", bound="QuantizedLayer")
UNQUANTIZED = "its weight was written to after it was quantized"


class QuantizedLayer(Replacement):
    """Goes before `nn.Linear` or `Conv1D` among the bases of a layer with a quantized weight."""

    format: WeightFormat
    in_features: int
    out_features: int
    bias: Any
    fast_accum: bool = False
    weight_storage: Storage
    # The buffers that hold the parts. They are not persistent: `stored` names them for saving.
    buffer_names: ClassVar[tuple[str, ...]]

    @property
    def parts(self) -> WeightParts:
        raise NotImplementedError

    @property
    def weight_dtype(self) -> torch.dtype:
        raise NotImplementedError

    def _as_buffers(self, parts: WeightParts, dtype: torch.dtype) -> tuple[Tensor | None, ...]:
        raise NotImplementedError

    def stored(self) -> dict[str, Tensor]:
        """The weight's entries in the `state_dict`."""
        raise NotImplementedError

    def take_weight(self, state_dict: dict[str, Any], prefix: str) -> QuantizedWeight:
        """Removes the weight's entries. What they lack stays as the layer has it."""
        raise NotImplementedError

    def _product(self, parts: WeightParts, x: Tensor, bias: Tensor | None) -> Tensor:
        """`bias` has one value for each output. Gradients reach it and `x`."""
        raise NotImplementedError

    def _init(self, weight: QuantizedWeight, has_bias: bool) -> None:
        nn.Module.__init__(self)  # Linear's own would allocate the unquantized weight.
        zeros = torch.zeros(len(weight), device=weight.device, dtype=weight.dtype)
        self._fill(weight, nn.Parameter(zeros) if has_bias else None)

    def _fill(self: Layer, weight: QuantizedWeight, bias: Tensor | None) -> Layer:
        """Takes `weight`, and a copy of `bias`."""
        if bias is not None:
            bias = nn.Parameter(bias.detach().to(weight.dtype, copy=True), bias.requires_grad)
        self.register_parameter("bias", bias)
        self.hold(weight)
        return self

    def hold(self, weight: QuantizedWeight) -> None:
        """Takes the parts of an (N, K) weight, with no copy."""
        self.out_features, self.in_features = weight.shape
        self.format = weight.format
        vars(self).setdefault("weight_storage", Storage())
        self._hold_parts(weight.parts, weight.dtype)

    def _hold_parts(self, parts: WeightParts, dtype: torch.dtype) -> None:
        for name, buffer in zip(self.buffer_names, self._as_buffers(parts, dtype), strict=True):
            # accelerate takes every buffer that is not persistent to be a tensor.
            self.register_buffer(name, buffer, persistent=buffer is None)

    @property
    def weight(self) -> Tensor:
        parts, k, dtype = self.parts, self.in_features, self.weight_dtype
        if hasattr(parts.codes, "placements"):
            weight = distributed.distributed_weight(self.format, parts, k, dtype)
        elif torch.compiler.is_compiling():  # The graph drops this unless the values are used.
            weight = dequantize(self.format, parts, k, dtype)
            if torch.compiler.is_dynamo_compiling():
                weight = weight.as_subclass(TracedWeight)
        else:
            weight = QuantizedWeight(self.format, parts, k, dtype, self, self.weight_storage)
        return weight if isinstance(self, nn.Linear) else weight.T

    def forward(self, input: Tensor) -> Tensor:
        if reason := self.why_intercepted():
            return self.stand_aside(reason, input)
        check_input(type(self).__name__, input, self.in_features)
        parts, bias = self.parts, self.bias
        if not hasattr(parts.codes, "placements"):
            if bias is None or bias.shape == (parts.codes.shape[0],):
                return self._product(parts, input, bias)
            out = self._product(parts, input, None)
            return out.add(bias.to(out.dtype))
        # ColwiseParallel replicates buffers. Its hooks and its replicated input give it away.
        if distributed.is_whole(parts.codes, input) and compat.has_hooks(self):
            parts = distributed.split_by_outputs(self.format, parts)
            if not torch.compiler.is_compiling():
                self._hold_parts(parts, self.weight_dtype)
        local = parts.map(lambda x: x.to_local())  # type: ignore[attr-defined]
        return parallel_linear(input, parts.codes, bias, partial(self._product, local))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.assign(value, may_change=isinstance(value, nn.Parameter))
        else:
            super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight":
            self.assign(param)
        else:
            super().register_parameter(name, param)

    def assign(self, value: object, may_change: bool = True) -> None:
        """Sets `weight`. It stays quantized if `value` is itself, moved, cast or distributed."""
        if not isinstance(value, Tensor) or not value.is_floating_point() or value.itemsize == 1:
            raise TypeError(
                f"{type(self).__name__}: the weight is quantized, and takes only high-precision "
                "values; load_state_dict takes its stored parts"
            )
        weight = self.weight
        if isinstance(value, QuantizedWeight):
            if value.format == self.format and value.is_whole(weight):
                self.weight_storage = value.storage_in(self)
                return self._hold_parts(value.parts, value.dtype)
            value = value.dequantize()
        if hasattr(value, "placements"):
            is_linear = isinstance(self, nn.Linear)
            sizes = self.in_features, self.weight_dtype
            parts = distributed.distribute(self.format, self.parts, *sizes, value, is_linear)
            return self._hold_parts(parts, self.weight_dtype)
        if not value.requires_grad and _has_same_values(weight, value):
            return self._hold_parts(self.parts.map(lambda x: x.to(value.device)), value.dtype)
        if not may_change:  # `functional_call` assigns plain tensors, and could not undo this.
            raise TypeError(
                f"{type(self).__name__}: the weight is quantized; to replace it, assign an "
                "nn.Parameter, or assign to weight.data"
            )
        return self.unquantize(value)

    def unquantize(self, weight: Tensor) -> None:
        """Becomes a high-precision layer. Quantizing `weight` would lose an adapter's change."""
        if self in offloaded_modules(self) or has_instance_forward(self):
            raise RuntimeError(
                f"{type(self).__name__}: its quantized weight cannot be changed while the layer is "
                "offloaded or its forward is wrapped; change it before that"
            )
        original: Any = original_class(self)
        if issubclass(original, QuantizedLayer):
            if not original.__module__.startswith("torch_cutlass.nn."):
                raise RuntimeError(f"{original.__name__}: its quantized weight cannot be changed")
            original = nn.Linear
        if not isinstance(weight, nn.Parameter):
            with torch.inference_mode(False):
                weight = weight.clone() if weight.is_inference() else weight
                weight = nn.Parameter(weight.contiguous(), requires_grad=False)
        # A shallow copy of the layer shares these tables.
        self._buffers = {k: x for k, x in self._buffers.items() if k not in self.buffer_names}
        self._non_persistent_buffers_set = self._non_persistent_buffers_set - {*self.buffer_names}
        del self.format, self.weight_storage
        set_class(self, converted_class(original, None))
        self._parameters = {"weight": weight, **self._parameters}
        vars(self)[WHY_HIGH_PRECISION] = UNQUANTIZED

    def _apply(self: Layer, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Layer:
        """Keeps the dtypes of integer buffers, which `Module.type` would cast."""
        buffers = (self._buffers[name] for name in self.buffer_names)
        fixed = {id(x) for x in buffers if x is not None and not x.is_floating_point()}

        def keeping_dtypes(tensor: Tensor) -> Tensor:
            if id(tensor) in fixed and (probe := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor)

        super()._apply(keeping_dtypes, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + key: x for key, x in self.stored().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing_keys: list[str],
        *rest: Any,
    ) -> None:
        self._keep_if_unchanged(state_dict, prefix)
        missing_keys += [prefix + key for key in self._missing_from(state_dict, prefix)]
        new, old = self.take_weight(state_dict, prefix), self.parts
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing_keys, *rest)
        if not metadata.get("assign_to_params_buffers"):
            # In place where it can be, since a CUDA graph may hold the addresses.
            copies = (_copied(x, y, old.codes) for x, y in zip(new.parts, old, strict=True))
            parts = WeightParts(*copies)  # type: ignore[arg-type]
            new = QuantizedWeight(new.format, parts, self.in_features, self.weight_dtype)
        self.hold(new)

    def _keep_if_unchanged(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Keeps the stored parts if given their dequantized values, as when training resumes."""
        given, held = state_dict.get(f"{prefix}weight"), self.weight
        if not isinstance(given, Tensor) or given.is_meta or hasattr(held, "placements"):
            return
        if is_unquantized(given) and _has_same_values(held, given):
            state_dict.update({prefix + key: x for key, x in self.stored().items()})

    def _missing_from(self, state_dict: dict[str, Any], prefix: str) -> list[str]:
        return [key for key in self.stored() if prefix + key not in state_dict]


def _has_same_values(weight: Tensor, value: Tensor) -> bool:
    if weight.shape != value.shape or (weight.is_meta and not value.is_meta):
        return False
    return value.is_meta or torch.equal(weight.to(value.device, value.dtype), value)


def _copied(source: Tensor | None, target: Tensor | None, codes: Tensor) -> Tensor | None:
    if source is None:
        return None
    if target is None or target.shape != source.shape:
        return source.to(codes.device, copy=True)
    if hasattr(target, "placements") and not hasattr(source, "placements"):
        layout = target.device_mesh, target.placements  # type: ignore[attr-defined]
        source = distributed.dtensor().distribute_tensor(source, *layout, src_data_rank=None)
    return target.copy_(source)


def check_shape(key: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise RuntimeError(
            f"size mismatch for {key}: it has shape {tuple(tensor.shape)}, "
            f"but the layer takes {tuple(shape)}"
        )


def install_weight(layer: nn.Module, weight: QuantizedWeight, forms: tuple[type, type]) -> None:
    """Gives `layer` itself this (N, K) weight. `forms` are a Linear's and a Conv1D's."""
    original = original_class(layer)
    if original.__module__.startswith("torch_cutlass."):
        original = nn.Linear
    del layer._parameters["weight"]
    set_class(layer, converted_class(original, forms[not isinstance(layer, nn.Linear)]))
    assert isinstance(layer, QuantizedLayer)
    layer.hold(weight)
    for name in (WHY_HIGH_PRECISION, "recipe"):  # An FP8 training layer has its own recipe.
        vars(layer).pop(name, None)


def weight_of(function: str, layer: nn.Module) -> Tensor:
    """The high-precision weight of a `Linear` or a `Conv1D`, as (out_features, in_features)."""
    if isinstance(layer, QuantizedLayer) or not isinstance(layer, tuple(layer_kinds())):
        raise TypeError(
            f"{function}: the layer is a {type(layer).__name__}, "
            "but must be a torch.nn.Linear or a Conv1D that is not quantized"
        )
    weight = layer.weight
    is_plain = isinstance(weight, Tensor) and is_dense(weight) and not hasattr(weight, "placements")
    if not (isinstance(weight, Tensor) and is_plain and is_unquantized(weight)):
        raise TypeError(f"{function}: the layer's weight must be a plain tensor of 16 or 32 bits")
    if getattr(layer, "activation", None) is not None:
        raise ValueError(f"{function}: the layer has an activation, which would be lost")
    return weight.detach() if isinstance(layer, nn.Linear) else weight.detach().T


def is_unquantized(tensor: Tensor) -> bool:
    return tensor.dtype in FLOAT_DTYPES


def check_input(module: str, x: Tensor, in_features: int) -> None:
    if x.dim() == 0 or x.shape[-1] != in_features or x.dtype not in FLOAT_DTYPES:
        raise RuntimeError(
            f"nn.{module}: the input is {x.dtype} of shape {tuple(x.shape)}, but must be "
            f"bfloat16, float16 or float32 of shape (..., {in_features})"
        )
