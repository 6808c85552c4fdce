"""Feed-forward blocks with their activations fused into the GEMMs, forward and backward."""

import torch
from torch import Tensor

from ..ops.dispatch.activations import ACTIVATIONS
from ..ops.dispatch.checks import Checks
from ..ops.fused import mlp
from .converted.interception import only_runs_forward
from .linear import Linear

_FORWARD = Linear.forward


def _is_plain(layer: torch.nn.Module) -> bool:
    """Whether calling `layer` would do nothing but multiply, so that it may be bypassed."""
    is_ours = type(layer) is Linear and Linear.forward is _FORWARD
    return is_ours and layer.activation is None and only_runs_forward(layer)


def check_activation(module: str, activation: str, weight: Tensor) -> None:
    checks = Checks(f"nn.{module}")
    if activation is None:
        checks.fail("activation is None, but must be named; without one, use nn.Linear layers")
    checks.activation(activation, weight)


class MLP(torch.nn.Module):
    """`down_proj(activation(up_proj(x)))`. `out_features` defaults to `in_features`.

    If a layer is replaced, parametrized or hooked, the layers are called one by one.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        activation: str = "gelu",
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        out_features = in_features if out_features is None else out_features
        self.up_proj = Linear(in_features, hidden_features, bias, device, dtype)
        self.down_proj = Linear(hidden_features, out_features, bias, device, dtype)
        check_activation("MLP", activation, self.up_proj.weight)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        up, down = self.up_proj, self.down_proj
        if _is_plain(up) and _is_plain(down):
            return mlp.MLP(
                x, up.weight, up.bias, down.weight, down.bias, activation=self.activation
            )
        out: Tensor = down(ACTIVATIONS[self.activation].forward(up(x)))
        return out

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class GatedMLP(torch.nn.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))` with no biases: SwiGLU by default.

    If a layer is replaced, parametrized or hooked, the layers are called one by one.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        activation: str = "silu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        out_features = in_features if out_features is None else out_features
        self.gate_proj = Linear(in_features, hidden_features, False, device, dtype)
        self.up_proj = Linear(in_features, hidden_features, False, device, dtype)
        self.down_proj = Linear(hidden_features, out_features, False, device, dtype)
        check_activation("GatedMLP", activation, self.up_proj.weight)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = layers = self.gate_proj, self.up_proj, self.down_proj
        if all(_is_plain(layer) and layer.bias is None for layer in layers):
            weights = gate.weight, up.weight, down.weight
            return mlp.GATED_MLP(x, *weights, activation=self.activation)
        out: Tensor = down(ACTIVATIONS[self.activation].forward(gate(x)) * up(x))
        return out

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
