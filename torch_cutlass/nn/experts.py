"""The experts of a mixture-of-experts layer."""

import torch
from torch import Tensor

from ..ops.grouped.experts import EXPERTS, FLOAT8_EXPERTS, check_expert_count
from .converted.choice import why_experts_stay_wide
from .mlp import check_activation

# On experts that `convert` has given an FP8 recipe.
RECIPE = "cutlass_recipe"


class Experts(torch.nn.Module):
    """Gated MLPs with no biases, of which each token visits those that a router chose for it.

    The parameters are named and laid out as Hugging Face's are: `gate_up_proj` is
    (num_experts, 2 * intermediate_size, hidden_size), with the gate first, and `down_proj` is
    (num_experts, hidden_size, intermediate_size). `convert(experts, "fp8")` makes it train in FP8.
    """

    cutlass_recipe: str | None = None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        activation: str = "silu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_expert_count(num_experts)

        def stacked(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        self.gate_up_proj = stacked(2 * intermediate_size, hidden_size)
        self.down_proj = stacked(hidden_size, intermediate_size)
        check_activation("Experts", activation, self.down_proj)
        self.num_experts = num_experts
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.activation = activation
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws each expert's weights as `torch.nn.Linear` does."""
        for weight in (self.gate_up_proj, self.down_proj):
            bound = max(weight.shape[-1], 1) ** -0.5
            torch.nn.init.uniform_(weight, -bound, bound)

    def forward(self, tokens: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """Returns each token's weighted sum of its experts' outputs.

        Args:
            tokens: (..., hidden_size).
            expert_ids: (..., k). One outside 0..num_experts - 1 adds nothing.
            weights: (..., k).
        """
        tensors = tokens, expert_ids, weights, self.gate_up_proj, self.down_proj
        if self.cutlass_recipe and not why_experts_stay_wide(tensors[-1]):
            return FLOAT8_EXPERTS(*tensors, activation=self.activation, recipe=self.cutlass_recipe)
        return EXPERTS(*tensors, activation=self.activation)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, activation={self.activation!r}"
        ) + (f", recipe={self.cutlass_recipe!r}" if self.cutlass_recipe else "")
