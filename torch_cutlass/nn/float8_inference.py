"""The linear layer that holds its weight in FP8."""

from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from ..catalog.weight_formats import FP8_FORMATS, WeightFormat
from ..checkpoints.float8 import (
    INPUT_SCALE_NAMES,
    SCALE_NAMES,
    scale_shape,
    take_input_scale,
    take_weight_scale,
)
from ..ops.dense.linear import linear
from ..ops.float8.operands import GROUPS
from ..weights.parts import FP8, WeightParts, dequantize
from ..weights.quantized_weight import QuantizedWeight
from .converted.choice import autocast_dtype
from .converted.classes import converted_class
from .float8_products import (
    Float8InferenceProduct,
    check_recipe,
    inference_product,
    quantized,
)
from .quantized_layer import QuantizedLayer, check_shape, is_unquantized, weight_of


def quantize_to_float8(weight: Tensor, format: WeightFormat) -> QuantizedWeight:
    parts = WeightParts(*quantized(weight.detach(), format.group))
    return QuantizedWeight(format, parts, weight.shape[1], weight.dtype)


class Float8InferenceLayer(QuantizedLayer):
    """Libraries cast every floating-point buffer, so the parts are held as integers of their bits.

    `dtype_marker` takes those casts, and so has the dtype that the weight stands for.
    """

    buffer_names = ("code_bits", "scale_bits", "input_scale_bits", "dtype_marker")

    @property
    def parts(self) -> WeightParts:
        buffers: dict[str, Any] = self._buffers
        codes, scales = buffers["code_bits"].view(FP8), buffers["scale_bits"].view(torch.float32)
        static = buffers["input_scale_bits"]
        static = None if static is None else static.view(torch.float32)
        return WeightParts(codes, scales, None, None, static)

    @property
    def weight_dtype(self) -> torch.dtype:
        return self.get_buffer("dtype_marker").dtype

    def _as_buffers(self, parts: WeightParts, dtype: torch.dtype) -> tuple[Tensor | None, ...]:
        static = None if parts.input_scale is None else parts.input_scale.view(torch.int32)
        marker = torch.zeros(1, dtype=dtype, device=parts.codes.device)
        return parts.codes.view(torch.uint8), parts.scales.view(torch.int32), static, marker

    def _product(self, parts: WeightParts, x: Tensor, bias: Tensor | None) -> Tensor:
        dtype, activations = autocast_dtype(x) or x.dtype, self.format.activations
        if activations is None:
            weight = dequantize(self.format, parts, x.shape[-1], dtype)
            return linear(x, weight, None if bias is None else bias.to(dtype))
        tensors = x, bias, parts.codes, parts.scales, parts.input_scale
        if torch.is_grad_enabled() and (
            x.requires_grad or (bias is not None and bias.requires_grad)
        ):
            out: Tensor = Float8InferenceProduct.apply(
                *tensors, activations, self.fast_accum, dtype
            )  # type: ignore[no-untyped-call]
            return out
        return inference_product(*tensors, activations, self.fast_accum, dtype)

    @property
    def recipe(self) -> str:
        return self.format.recipe

    @property
    def weight_scale(self) -> Tensor | None:
        return self.stored().get("weight_scale")

    @property
    def weight_scale_inv(self) -> Tensor | None:
        return self.stored().get("weight_scale_inv")

    @property
    def input_scale(self) -> Tensor | None:
        """A checkpoint's one scale for all inputs. Without it, each call finds the input's."""
        return self.parts.input_scale

    @input_scale.setter
    def input_scale(self, scale: Tensor | None) -> None:
        parts = self.parts
        if scale is not None:
            scale = scale.detach().to(parts.codes.device, torch.float32).reshape(1)
        self._hold_parts(parts._replace(input_scale=scale), self.weight_dtype)

    def stored(self) -> dict[str, Tensor]:
        parts = self.parts
        entries = {"weight": parts.codes, SCALE_NAMES[self.recipe]: parts.scales}
        return entries | ({} if parts.input_scale is None else {"input_scale": parts.input_scale})

    def take_weight(self, state_dict: dict[str, Any], prefix: str) -> QuantizedWeight:
        (n, k), format, parts = (self.out_features, self.in_features), self.format, self.parts
        if found := take_weight_scale(state_dict, prefix, n, k):
            parts = parts._replace(scales=found[1])
            tokens, group = GROUPS[found[0]]  # The activations keep their bound and their rounding.
            activations = format.activations and replace(format.activations, group=tokens)
            format = replace(format, group=group, activations=activations)
        if (weight := state_dict.pop(f"{prefix}weight", None)) is not None:
            if is_unquantized(weight) and not isinstance(self, nn.Linear):
                weight = weight.T
            check_shape(f"{prefix}weight", weight, (n, k))
            if is_unquantized(weight):
                parts = quantize_to_float8(weight, format).parts
            else:  # A static input scale belonged to the previous weight.
                parts = WeightParts(weight.detach(), parts.scales)
        if (input_scale := take_input_scale(state_dict, prefix)) is not None:
            parts = parts._replace(input_scale=input_scale)
        return QuantizedWeight(format, parts, k, self.weight_dtype)

    def _missing_from(self, state_dict: dict[str, Any], prefix: str) -> list[str]:
        def has(*names: str) -> bool:
            return any(prefix + name in state_dict for name in names)

        scale_name = SCALE_NAMES[self.recipe]
        if not has("weight"):
            others = {scale_name: SCALE_NAMES.values(), "input_scale": INPUT_SCALE_NAMES}
            return [key for key in self.stored() if not has(*others.get(key, ()))]
        has_scales = has(*SCALE_NAMES.values()) or is_unquantized(state_dict[f"{prefix}weight"])
        return [] if has_scales else [scale_name]

    def reset_parameters(self) -> None:
        parts = self.parts
        parts.codes.zero_()
        parts.scales.fill_(1)
        self.input_scale = None
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe!r}, fast_accum={self.fast_accum}"


class Float8InferenceLinear(Float8InferenceLayer, nn.Linear):  # type: ignore[override]
    """Multiplies an FP8 weight by an input that it quantizes.

    `load_state_dict` takes FP8 checkpoints, whose scales then set the recipe, and quantizes a
    high-precision weight. Gradients reach the input and the bias.

    Args:
        dtype: of the bias, and of the weight that the codes stand for.
        recipe: "row" keeps `weight_scale (N, 1)`, and "block" `weight_scale_inv (N/128, K/128)`.
        fast_accum: lets the "row" recipe sum in the tensor cores' own precision.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "row",
        fast_accum: bool = False,
    ) -> None:
        check_recipe("Float8InferenceLinear", recipe)
        codes = torch.zeros(out_features, in_features, device=device, dtype=FP8)
        scales = codes.new_ones(scale_shape(recipe, *codes.shape), dtype=torch.float32)
        parts, dtype = WeightParts(codes, scales), dtype or torch.get_default_dtype()
        self._init(QuantizedWeight(FP8_FORMATS[recipe], parts, in_features, dtype), bias)
        self.fast_accum = fast_accum

    @classmethod
    def from_linear(
        cls, linear: nn.Module, *, recipe: str = "row", fast_accum: bool = False
    ) -> "Float8InferenceLinear":
        """Quantizes the weight of a `Linear` or a `Conv1D`."""
        weight = weight_of("nn.Float8InferenceLinear.from_linear", linear)
        layer = cls(1, 1, False, "meta", recipe=recipe, fast_accum=fast_accum)
        layer._fill(quantize_to_float8(weight, FP8_FORMATS[recipe]), getattr(linear, "bias", None))
        return layer.train(linear.training)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """0.1.0 held the `state_dict`'s entries as buffers. Only its bias tells the dtype."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "weight" not in self._buffers:
            return
        names = ("weight", *SCALE_NAMES.values(), "input_scale")
        entries: dict[str, Any] = {name: self._buffers.pop(name) for name in names}
        recipe = vars(self).pop("recipe")
        scales, input_scale = entries[SCALE_NAMES[recipe]], entries["input_scale"]
        parts = WeightParts(entries["weight"], scales, input_scale=input_scale)
        dtype = torch.bfloat16 if self.bias is None else self.bias.dtype
        self.hold(QuantizedWeight(FP8_FORMATS[recipe], parts, self.in_features, dtype))
        if "nf" in vars(self):  # It was a Conv1D, as its parent still takes it to be.
            conv1d = resolve_name("transformers.pytorch_utils:Conv1D")
            self.__class__ = converted_class(conv1d, Float8InferenceLayer)  # type: ignore[assignment]


FLOAT8_FORMS = Float8InferenceLinear, Float8InferenceLayer
