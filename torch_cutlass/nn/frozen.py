"""What the layers that hold a quantized weight share."""

from collections.abc import Callable
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from ..runtime.dtypes import FLOAT_DTYPES
from .choice import is_dense
from .layers import layer_kinds

Layer = TypeVar("Layer", bound="FrozenLinear")


class FrozenLinear(torch.nn.Linear):
    """Its weight is an untrained buffer. It is a `Linear` so that LoRA libraries wrap it."""

    # The buffers that follow the module to a device, but not to a dtype.
    fixed_dtype: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        torch.nn.Module.__init__(self)  # Linear's own would allocate the wide weight.
        self.in_features, self.out_features = in_features, out_features
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", torch.nn.Parameter(zeros) if bias else None)

    def _apply(self: Layer, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Layer:
        fixed = {id(self._buffers[name]) for name in self.fixed_dtype}

        def keeping_dtypes(tensor: Tensor) -> Tensor:
            if id(tensor) in fixed and (probe := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor)

        super()._apply(keeping_dtypes, recurse)  # type: ignore[no-untyped-call]
        return self


def weight_of(function: str, layer: torch.nn.Module) -> Tensor:
    """The high-precision weight of a `Linear` or a `Conv1D`, as (out_features, in_features)."""
    if isinstance(layer, FrozenLinear) or not isinstance(layer, tuple(layer_kinds())):
        raise TypeError(
            f"{function}: the layer is a {type(layer).__name__}, "
            "but must be a torch.nn.Linear or a Conv1D that is not quantized"
        )
    weight = layer.weight
    if not (isinstance(weight, Tensor) and is_wide(weight) and is_dense(weight)):
        raise TypeError(f"{function}: the layer's weight must be a plain tensor of 16 or 32 bits")
    if getattr(layer, "activation", None) is not None:
        raise ValueError(f"{function}: the layer has an activation, which would be lost")
    return weight.detach() if isinstance(layer, torch.nn.Linear) else weight.detach().T


def is_wide(tensor: Tensor) -> bool:
    return tensor.dtype in FLOAT_DTYPES


def copied_bias(bias: Tensor | None, dtype: torch.dtype) -> torch.nn.Parameter | None:
    if bias is None:
        return None
    return torch.nn.Parameter(bias.detach().to(dtype, copy=True), bias.requires_grad)


def check_input(module: str, x: Tensor, in_features: int) -> None:
    if x.dim() == 0 or x.shape[-1] != in_features or not is_wide(x):
        raise RuntimeError(
            f"nn.{module}: the input is {x.dtype} of shape {tuple(x.shape)}, but must be "
            f"bfloat16, float16 or float32 of shape (..., {in_features})"
        )
