"""Hugging Face's experts, and what they gain by conversion.

Their loop over experts cannot be traced. But transformers has a decorator by which a class declares
that it may be computed from its stacked weights, with flags for their layout. We rely on that, as
transformers' own grouped implementations do.
"""

import inspect
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from ..catalog.abi import MAX_GROUPS
from ..nn.converted.choice import is_dense, multiplied_as, why_keep_grouped
from ..nn.converted.interception import Replacement
from ..nn.converted.wrappers import has_instance_forward
from ..ops.grouped.experts import EXPERTS
from .activations import Activation, attribute_activation

_FLAGS = {"has_gate": True, "has_bias": False, "is_transposed": False, "is_concatenated": True}
# Any other was registered by someone, and may do more, such as exchange tokens between ranks.
_PYTORCH_IMPLEMENTATIONS = (None, "auto", "eager", "batched_mm", "grouped_mm")


class ConvertedExperts(Replacement):
    """Goes before the experts' own class among the bases of their new one."""

    gate_up_proj: Tensor
    down_proj: Tensor
    config: Any
    cutlass_activation: Activation | None
    cutlass_replace_all: bool

    @staticmethod
    def usual_forward(original: type[nn.Module]) -> object:
        return original.forward if _is_declared(original.forward) else None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "cutlass_activation": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The activation's code may have changed since the module was pickled."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.cutlass_activation = attribute_activation(self, "act_fn")

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inputs = hidden_states, top_k_index, top_k_weights
        parameters = self.gate_up_proj, self.down_proj
        if reason := self.why_pytorch_runs(hidden_states, *parameters):
            return self.stand_aside(reason, *inputs)
        assert self.cutlass_activation is not None
        out = EXPERTS(*inputs, *parameters, activation=self.cutlass_activation.name)
        return out.to(hidden_states.dtype)

    def why_pytorch_runs(self, x: Tensor, gate_up: Tensor, down: Tensor) -> str | None:
        if reason := self.why_intercepted():
            return reason
        if not all(is_dense(t) and not hasattr(t, "placements") for t in (x, gate_up, down)):
            return "its weights are not plain dense tensors"
        if self.config._experts_implementation not in _PYTORCH_IMPLEMENTATIONS:
            return "its model chose an experts implementation other than PyTorch's"
        activation = self.cutlass_activation
        if activation is None or not activation.holds_for(self) or not _has_usual_gate(self):
            return "its activation is hooked, or has changed"
        if not multiplied_as(x) == multiplied_as(gate_up) == multiplied_as(down):
            return "its input and its weights differ in dtype"
        return why_keep_grouped(x, self.cutlass_replace_all)


def declared_experts(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules of whose classes, or their bases, transformers can replace the `forward`."""
    for name, module in model.named_modules() if _interface() else ():
        if any(_is_declared(vars(base).get("forward")) for base in type(module).__mro__):
            yield name, module


def prove_experts(experts: Any, original: type[nn.Module]) -> Activation | str:
    """The activation of declared experts if they are the same as ours, or else how they differ."""
    moe = _interface()
    if not _is_declared(original.forward) or has_instance_forward(experts):
        return "it has a forward of its own"
    if moe.ALL_EXPERTS_FUNCTIONS not in inspect.getclosurevars(original.forward).nonlocals.values():
        return "it has implementations of its own, as quantized experts do"
    # A flag that we do not know must have its default.
    defaults = moe.use_experts_implementation.__kwdefaults__
    flags = {name: x for name, x in defaults.items() if isinstance(x, bool)} | _FLAGS
    for name, wanted in flags.items():
        if (value := getattr(experts, name, wanted)) != wanted:
            return f"it declares {name}={value}"
    if not _has_usual_gate(experts):
        return "it has a gate of its own"
    if not {"gate_up_proj", "down_proj"} <= experts._parameters.keys():
        return "its weights are not in gate_up_proj and down_proj"
    if len(experts.down_proj) > MAX_GROUPS:
        return f"it has more than {MAX_GROUPS} experts"
    return attribute_activation(experts, "act_fn") or "its activation is not one of ours"


def _has_usual_gate(experts: Any) -> bool:
    is_usual = type(experts)._apply_gate is _interface()._default_apply_gate
    return is_usual and "_apply_gate" not in experts.__dict__


def _interface() -> Any:
    """No model holds such experts before this is imported, and transformers is slow to import."""
    return sys.modules.get("transformers.integrations.moe")


def _is_declared(forward: object) -> bool:
    """Whether the decorator wrote `forward`. Its name and module are those of what it wraps."""
    return isinstance(forward, FunctionType) and forward.__globals__ is vars(_interface())
