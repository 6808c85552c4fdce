"""A head and its loss as one module."""

import math

import torch
from torch import Tensor, nn

from ..ops.loss.functions import linear_cross_entropy


class LinearCrossEntropyLoss(nn.Module):
    """`linear_cross_entropy`, with the head as its child `linear`, as in PyTorch's module.

    Tie it to an embedding with `loss.linear.weight = embedding.weight`.
    """

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = -100,
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        logit_scale: float = 1.0,
        z_loss: float = 0.0,
    ) -> None:
        super().__init__()
        self.num_classes, self.out_features = num_classes, tuple(out_features)
        logits = num_classes * math.prod(out_features)
        self.linear = nn.Linear(in_features, logits, bias, device, dtype)
        self.register_buffer("weight", weight)
        self.reduction, self.ignore_index = reduction, ignore_index
        self.label_smoothing, self.softcap = label_smoothing, softcap
        self.logit_scale, self.z_loss = logit_scale, z_loss

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        weight: Tensor = self.linear.weight
        bias: Tensor | None = self.linear.bias
        if self.out_features:
            shape = (self.num_classes, *self.out_features)
            weight, bias = weight.view(*shape, -1), None if bias is None else bias.view(shape)
        return linear_cross_entropy(
            input,
            weight,
            target,
            linear_bias=bias,
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
            logit_scale=self.logit_scale,
            z_loss=self.z_loss,
        )

    def extra_repr(self) -> str:
        names = ("reduction", "ignore_index", "label_smoothing", "softcap", "logit_scale", "z_loss")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
