"""What a linear layer that we did not write gains by conversion."""

import sys
from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional

from ..ops.gemm import gemm
from ..ops.linear import linear
from .choice import is_dense, why_keep


class ConvertedLayer(nn.Module):
    """Goes before the layer's own class among the bases of its new one."""

    weight: Tensor
    bias: Tensor | None
    cutlass_replace_all: bool = False
    # Whether the weight is (out_features, in_features).
    k_major: ClassVar[bool]

    def runs_ours(self, x: Tensor, weight: Tensor) -> bool:
        return (
            is_dense(x)
            and is_dense(weight)
            and why_keep(x, self.cutlass_replace_all, self.k_major) is None
        )


class ConvertedLinear(ConvertedLayer):
    k_major = True

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight  # Once, as a parametrization computes it anew on each read.
        if self.runs_ours(input, weight):
            return linear(input, weight, self.bias)
        return functional.linear(input, weight, self.bias)


class ConvertedConv1D(ConvertedLayer):
    k_major = False

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if self.runs_ours(x, weight):
            return gemm(x, weight, self.bias)
        out: Tensor = super().forward(x)
        return out


def layer_kinds() -> dict[type[nn.Module], type[ConvertedLayer]]:
    """The layers that we know, each with its converted form."""
    kinds: dict[type[nn.Module], type[ConvertedLayer]] = {nn.Linear: ConvertedLinear}
    # No model holds a Conv1D before this is imported, and transformers is slow to import.
    if transformers := sys.modules.get("transformers.pytorch_utils"):
        kinds[transformers.Conv1D] = ConvertedConv1D
    return kinds
