"""The linear layer that holds its weight in FP8."""

from typing import Any

import torch
from torch import Tensor

from ..ops.autograd import Context, Gradients
from .float8_formats import SCALE_NAMES, scale_shape, take_input_scale, take_weight_scale
from .float8_products import (
    FP8,
    RECIPES,
    as_matrix,
    check_recipe,
    multiply,
    quantized,
    refuse_second_derivatives,
    result_dtype,
)
from .frozen import FrozenLinear, check_input, copied_bias, is_wide, weight_of

_LARGEST = torch.finfo(FP8).max


class Float8InferenceLinear(FrozenLinear):
    """Multiplies an FP8 weight by an input that it quantizes. `dtype` is the bias's.

    `load_state_dict` takes FP8 checkpoints, whose scales then set the recipe, and quantizes a
    high-precision weight. Gradients reach the input and the bias.

    Args:
        recipe: "row" keeps `weight_scale (N, 1)`, and "block" `weight_scale_inv (N/128, K/128)`.
        fast_accum: lets the "row" recipe sum in the tensor cores' own precision.
    """

    fixed_dtype = ("weight", *SCALE_NAMES.values(), "input_scale")
    # A checkpoint's one scale for all inputs. Without it, each call finds the input's scales.
    input_scale: Tensor | None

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
        super().__init__(in_features, out_features, bias, device, dtype)
        check_recipe("Float8InferenceLinear", recipe)
        self.fast_accum = fast_accum
        shape = out_features, in_features
        self.register_buffer("weight", torch.zeros(shape, device=device, dtype=FP8))
        self.register_buffer("input_scale", None)
        self._use(recipe)

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Module, *, recipe: str = "row", fast_accum: bool = False
    ) -> "Float8InferenceLinear":
        """Quantizes the weight of a `Linear` or a `Conv1D`."""
        weight = weight_of("nn.Float8InferenceLinear.from_linear", linear)
        n, k = weight.shape
        layer = cls(k, n, False, "meta", recipe=recipe, fast_accum=fast_accum)
        values, scales = quantized(weight, RECIPES[recipe].weights)
        layer.register_buffer("weight", values)
        layer.register_buffer(SCALE_NAMES[recipe], scales)
        layer.register_parameter("bias", copied_bias(getattr(linear, "bias", None), weight.dtype))
        return layer.train(linear.training)

    def _use(self, recipe: str) -> None:
        self.recipe = recipe
        shape = scale_shape(recipe, self.out_features, self.in_features)
        for owner, name in SCALE_NAMES.items():
            ones = self.weight.new_ones(shape, dtype=torch.float32) if owner == recipe else None
            self.register_buffer(name, ones)

    def reset_parameters(self) -> None:
        self.weight.zero_()
        self.input_scale = None
        self._use(self.recipe)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        check_input("Float8InferenceLinear", input, self.in_features)
        scale = getattr(self, SCALE_NAMES[self.recipe])
        tensors = as_matrix(input), self.bias, self.weight, scale, self.input_scale
        settings = self.recipe, self.fast_accum, result_dtype(input)
        needs_bias = self.bias is not None and self.bias.requires_grad
        if torch.is_grad_enabled() and (input.requires_grad or needs_bias):
            out: Tensor = FrozenProduct.apply(*tensors, *settings)  # type: ignore[no-untyped-call]
        else:
            out = _product(*tensors, *settings)
        return out.view(*input.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe!r}, fast_accum={self.fast_accum}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        key = f"{prefix}weight"
        if found := take_weight_scale(state_dict, prefix, self.out_features, self.in_features):
            if found[0] != self.recipe:
                self._use(found[0])
            state_dict[prefix + SCALE_NAMES[self.recipe]] = found[1]
        elif key in state_dict and is_wide(state_dict[key]):
            pair = quantized(state_dict[key].detach(), RECIPES[self.recipe].weights)
            state_dict[key], state_dict[prefix + SCALE_NAMES[self.recipe]] = pair
        if (input_scale := take_input_scale(state_dict, prefix)) is not None:
            if self.input_scale is None:
                self.input_scale = self.weight.new_ones(1, dtype=torch.float32)
            state_dict[f"{prefix}input_scale"] = input_scale
        elif key in state_dict:
            self.input_scale = None  # It belonged to the previous weight.
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _product(
    x: Tensor,
    bias: Tensor | None,
    weight: Tensor,
    scale: Tensor,
    input_scale: Tensor | None,
    recipe: str,
    fast_accum: bool,
    dtype: torch.dtype,
) -> Tensor:
    if input_scale is None:
        tokens = quantized(x, RECIPES[recipe].tokens)
    else:
        tokens = (x / input_scale).clamp_(-_LARGEST, _LARGEST).to(FP8), input_scale
    return multiply(tokens, (weight, scale), dtype, bias, fast_accum)


class FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        bias: Tensor | None,
        weight: Tensor,
        scale: Tensor,
        input_scale: Tensor | None,
        recipe: str,
        fast_accum: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.save_for_backward(weight, scale)
        ctx.recipe, ctx.dtypes = recipe, (x.dtype, None if bias is None else bias.dtype)
        return _product(x, bias, weight, scale, input_scale, recipe, fast_accum, dtype)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        if torch.is_grad_enabled():
            refuse_second_derivatives()
        weight, scale = ctx.saved_tensors
        x_dtype, bias_dtype = ctx.dtypes
        grad_bias = grad.sum(0, dtype=bias_dtype) if ctx.needs_input_grad[1] else None
        grad_x = None
        if ctx.needs_input_grad[0]:
            if ctx.recipe == "row":  # These scales now vary along the sum, so `grad` takes them.
                grad, scale = grad * scale.T, scale.new_ones(1, 1)
            grads = quantized(grad, RECIPES[ctx.recipe].tokens)
            grad_x = multiply(grads, (weight.T, scale.T), x_dtype)
        return grad_x, grad_bias, None, None, None, None, None, None
