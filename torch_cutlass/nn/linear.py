"""The linear layer."""

import torch
from torch import Tensor

from ..ops.dense.linear import linear
from ..ops.dispatch.checks import Checks


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with an optional activation in the same kernel."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        Checks("nn.Linear").activation(activation, self.weight)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, activation=self.activation)

    def extra_repr(self) -> str:
        suffix = f", activation={self.activation!r}" if self.activation else ""
        return super().extra_repr() + suffix
