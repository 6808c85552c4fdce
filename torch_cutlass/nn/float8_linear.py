"""The linear layers that train in FP8."""

import torch
from torch import Tensor

from ..ops.fused.projections import Precision, Projection, project
from .converted.layers import PLAIN_FORWARDS, HighPrecisionLayer
from .float8_inference import Float8InferenceLinear
from .float8_products import check_recipe
from .quantized_layer import check_input
from .tensor_parallel import local_weight, parallel_linear


class Float8Layer(HighPrecisionLayer):
    """Goes before a layer's own class among the bases of its FP8 form."""

    recipe: str
    fast_accum: bool = False

    def forward(self, input: Tensor) -> Tensor:
        if reason := self.why_intercepted():
            return self.stand_aside(reason, input)
        weight = self.weight  # Once, as a parametrization computes it anew on each read.
        check_input("Float8Linear", input, weight.shape[1 if self.k_major else 0])
        if not hasattr(weight, "placements"):
            return self._multiply(input, weight, self.bias)

        def product(rows: Tensor, bias: Tensor | None) -> Tensor:
            return self._multiply(rows, local_weight(weight, input), bias)

        return parallel_linear(input, weight if self.k_major else weight.T, self.bias, product)

    def cutlass_precision(self) -> Precision:
        return Precision(self.recipe, self.fast_accum)

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight = weight if self.k_major else weight.t()
        precision = self.cutlass_precision()
        if bias is None or bias.shape == weight.shape[:1]:
            return project(x, Projection(weight, bias, None, precision))
        out = project(x, Projection(weight, None, None, precision))
        return out + bias.to(out.dtype)

    def for_inference(self) -> Float8InferenceLinear:
        """A layer that gives the same results from a weight that it holds in FP8."""
        return Float8InferenceLinear.from_linear(
            self, recipe=self.recipe, fast_accum=self.fast_accum
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe!r}, fast_accum={self.fast_accum}"


class Float8Conv1D(Float8Layer):
    k_major = False

    def forward(self, x: Tensor) -> Tensor:
        return Float8Layer.forward(self, x)


PLAIN_FORWARDS.update({Float8Layer.forward: True, Float8Conv1D.forward: False})


class Float8Linear(Float8Layer, torch.nn.Linear):
    """`torch.nn.Linear`, with its forward product and both backward ones in FP8.

    The weight and its gradient keep their dtype. `load_state_dict` also takes an FP8 checkpoint,
    and dequantizes it; `for_inference` and `Float8InferenceLinear` hold the weight in FP8.

    Args:
        recipe: "row" scales each operand's rows along the sum. "block" scales 1 x 128 values of
            activations and gradients, and 128 x 128 of the weight.
        fast_accum: lets the "row" recipe's forward product sum in the tensor cores' own precision.
    """

    k_major = True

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
        check_recipe("Float8Linear", recipe)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe, self.fast_accum = recipe, fast_accum
