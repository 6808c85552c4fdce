"""What a linear layer that we did not write gains by conversion."""

import sys
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from ...checkpoints.float8 import dequantize_entries
from ...compat import any_autocast_enabled
from ...ops.dense.gemm import gemm
from ...ops.dense.linear import plain_linear
from ...ops.fused.projections import Precision, Projection, has_master, project
from .choice import why_keep
from .interception import Replacement
from .invariance import refuse_if_invariant
from .lazy.head import HEADS, lazy_logits

# Where a layer keeps the reason that it does not have the precision that was asked for.
WHY_HIGH_PRECISION = "cutlass_why_high_precision"


class HighPrecisionLayer(Replacement):
    """A linear layer whose weight is a parameter. It also loads an FP8 checkpoint."""

    weight: Tensor
    bias: Any
    # Whether the weight is (out_features, in_features).
    k_major: ClassVar[bool]
    cutlass_replace_all: bool = False
    # Whether a LoRA adapter round it may join its product.
    cutlass_takes_adapters: bool = True
    # Whether a base class has code between the layer and its parameters.
    cutlass_computes_parameters: ClassVar[bool] = True

    def cutlass_precision(self) -> Precision | None:
        """If it trains in FP8."""
        return None

    def plain_parameters(self) -> dict[str, Any] | None:
        """`_parameters`, if they are what `weight` and `bias` give. Reading those takes longer."""
        if self.cutlass_computes_parameters:
            return None
        # A property may have come since the class was made. A loop here would slow every call.
        own, original = type(self).__dict__, self.cutlass_replaces[0].__dict__  # type: ignore[index]
        instance, parameters = self.__dict__, self._parameters
        if "weight" in own or "weight" in original or "weight" in instance:
            return None
        if "bias" in own or "bias" in original or "bias" in instance:
            return None
        return parameters if "weight" in parameters and "bias" in parameters else None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        dequantize_entries(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class ConvertedLayer(HighPrecisionLayer):
    """Goes before the layer's own class among the bases of its new one."""


class ConvertedLinear(ConvertedLayer):
    k_major = True
    # Whether it is an output head, whose logits may be lazy.
    cutlass_is_head: bool = False

    def mark_as_head(self, is_head: bool) -> None:
        if is_head or self.cutlass_is_head:
            vars(self)["cutlass_is_head"] = is_head
            (HEADS.add if is_head else HEADS.discard)(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.mark_as_head(self.cutlass_is_head)

    def forward(self, input: Tensor) -> Tensor:
        if reason := self.why_intercepted():
            return self.stand_aside(reason, input)
        if parameters := self.plain_parameters():
            weight, bias = parameters["weight"], parameters["bias"]
        else:
            weight, bias = self.weight, self.bias  # Once, as a parametrization computes them anew.
        if reason := why_keep(input, weight, bias, self.cutlass_replace_all, True):
            refuse_if_invariant(self, reason)
            return functional.linear(input, weight, bias)
        is_deferred = self.cutlass_is_head and not is_compiling()
        if is_deferred and (logits := lazy_logits(self, input, weight, bias)) is not None:
            return logits
        if any_autocast_enabled() and parameters and has_master(weight):
            return project(input, Projection(weight, bias))
        return plain_linear(input, weight, bias)


class ConvertedConv1D(ConvertedLayer):
    k_major = False

    def forward(self, x: Tensor) -> Tensor:
        if reason := self.why_intercepted():
            return self.stand_aside(reason, x)
        weight, bias = self.weight, self.bias
        if reason := why_keep(x, weight, bias, self.cutlass_replace_all, False):
            return self.stand_aside(reason, x)
        if bias is None or bias.shape == weight.shape[1:]:
            if any_autocast_enabled() and has_master(weight) and self.plain_parameters():
                return project(x, Projection(weight.t(), bias))
            return gemm(x, weight, bias)
        return self.stand_aside("its bias is not one value for each output", x)


# Each `forward` that only multiplies and adds a bias, and whether its weight is (N, K).
PLAIN_FORWARDS: dict[object, bool] = {ConvertedLinear.forward: True, ConvertedConv1D.forward: False}


def computes_parameters(kind: type[nn.Module]) -> bool:
    has_property = hasattr(kind, "weight") or hasattr(kind, "bias")
    return has_property or kind.__getattr__ is not nn.Module.__getattr__


def reads_its_parameters(layer: nn.Module) -> bool:
    """Whether `layer.weight` and `layer.bias` are parameters, with no code in between."""
    names = {"weight", "bias"}
    is_registered = names <= layer._parameters.keys() and names.isdisjoint(vars(layer))
    return is_registered and not computes_parameters(type(layer))


def layer_kinds() -> dict[type[nn.Module], type[ConvertedLayer]]:
    """The layers that we know, each with its converted form."""
    kinds: dict[type[nn.Module], type[ConvertedLayer]] = {nn.Linear: ConvertedLinear}
    # No model holds a Conv1D before this is imported, and transformers is slow to import.
    if transformers := sys.modules.get("transformers.pytorch_utils"):
        kinds[transformers.Conv1D] = ConvertedConv1D
    return kinds
