"""Hugging Face's experts, and what they gain by conversion.

Their loop over experts cannot be traced. But transformers has a decorator by which a class declares
that it may be computed from its stacked weights, with flags for their layout. We rely on that, as
transformers' own grouped implementations do.
"""

import inspect
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..catalog.abi import MAX_GROUPS
from ..ops.experts import EXPERTS
from .choice import is_dense, multiplied_as, why_keep_grouped
from .fusion import Activation
from .patterns import attribute_activation

_FLAGS = {"has_gate": True, "has_bias": False, "is_transposed": False, "is_concatenated": True}
# Any other was registered by someone, and may do more, such as exchange tokens between ranks.
_PYTORCH_IMPLEMENTATIONS = (None, "auto", "eager", "batched_mm", "grouped_mm")


class ConvertedExperts(nn.Module):
    """Goes before the experts' own class among the bases of their new one."""

    gate_up_proj: Tensor
    down_proj: Tensor
    config: Any
    cutlass_activation: Activation
    cutlass_replace_all: bool

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inputs = hidden_states, top_k_index, top_k_weights
        parameters = self.gate_up_proj, self.down_proj
        if self.why_pytorch_runs(hidden_states, *parameters) is not None:
            out: Tensor = super().forward(*inputs)
            return out
        out = EXPERTS(*inputs, *parameters, activation=self.cutlass_activation.name)
        return out.to(hidden_states.dtype)

    def why_pytorch_runs(self, x: Tensor, gate_up: Tensor, down: Tensor) -> str | None:
        if not all(is_dense(t) and not hasattr(t, "placements") for t in (x, gate_up, down)):
            return "its weights are not plain dense tensors"
        if self.config._experts_implementation not in _PYTORCH_IMPLEMENTATIONS:
            return "its model chose an experts implementation other than PyTorch's"
        if not self.cutlass_activation.holds_for(self) or "_apply_gate" in self.__dict__:
            return "its activation is hooked, or has changed"
        if not multiplied_as(x) == multiplied_as(gate_up) == multiplied_as(down):
            return "its input and its weights differ in dtype"
        return why_keep_grouped(x, self.cutlass_replace_all)


def declared_experts(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules of whose classes, or their bases, transformers can replace the `forward`."""
    if moe := _interface():
        for name, module in model.named_modules():
            if any(_is_declared(vars(base).get("forward"), moe) for base in type(module).__mro__):
                yield name, module


def prove_experts(experts: Any, original: type[nn.Module]) -> Activation | str:
    """The activation of declared experts if they are the same as ours, or else how they differ."""
    moe: Any = _interface()
    if not _is_declared(original.forward, moe) or "forward" in vars(experts):
        return "it has a forward of its own"
    if moe.ALL_EXPERTS_FUNCTIONS not in inspect.getclosurevars(original.forward).nonlocals.values():
        return "it has implementations of its own, as quantized experts do"
    # A flag that we do not know must have its default.
    defaults = moe.use_experts_implementation.__kwdefaults__
    flags = {name: x for name, x in defaults.items() if isinstance(x, bool)} | _FLAGS
    for name, wanted in flags.items():
        if (value := getattr(experts, name, wanted)) != wanted:
            return f"it declares {name}={value}"
    if getattr(experts._apply_gate, "__func__", None) is not moe._default_apply_gate:
        return "it has a gate of its own"
    if not {"gate_up_proj", "down_proj"} <= experts._parameters.keys():
        return "its weights are not in gate_up_proj and down_proj"
    if len(experts.down_proj) > MAX_GROUPS:
        return f"it has more than {MAX_GROUPS} experts"
    return attribute_activation(experts, "act_fn") or "its activation is not one of ours"


def _interface() -> ModuleType | None:
    """No model holds such experts before this is imported, and transformers is slow to import."""
    return sys.modules.get("transformers.integrations.moe")


def _is_declared(forward: object, moe: ModuleType) -> bool:
    """Whether the decorator wrote `forward`. Its name and module are those of what it wraps."""
    return isinstance(forward, FunctionType) and forward.__globals__ is vars(moe)
