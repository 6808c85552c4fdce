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
from ..nn.converted.choice import is_dense, multiplied_as, why_experts_stay_wide, why_keep_grouped
from ..nn.converted.interception import Replacement
from ..nn.converted.wrappers import has_instance_forward
from ..ops.grouped.clamped_gate import ClampedGate
from ..ops.grouped.experts import CLAMPED_EXPERTS, EXPERTS, FLOAT8_CLAMPED_EXPERTS, FLOAT8_EXPERTS
from ..ops.grouped.grouped_gemm import GROUPED_GEMM
from ..ops.grouped.sort_by_expert import sort_by_expert
from ..ops.grouped.sum_choices import SUM_CHOICES
from .expert_gates import GateProof, identify_gate

# Those that we follow. `_apply_gate` says more than the last.
_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
# Any other was registered by someone, and may do more, such as exchange tokens between ranks.
_PYTORCH_IMPLEMENTATIONS = (None, "auto", "eager", "batched_mm", "grouped_mm")


class ConvertedExperts(Replacement):
    """Goes before the experts' own class among the bases of their new one."""

    config: Any
    cutlass_activation: GateProof | None
    cutlass_replace_all: bool
    cutlass_recipe: str | None = None

    @staticmethod
    def usual_forward(original: type[nn.Module]) -> object:
        return original.forward if _is_declared(original.forward) else None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "cutlass_activation": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The gate's code may have changed since the module was pickled."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.cutlass_activation = _prove_gate(self)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inputs = hidden_states, top_k_index, top_k_weights
        up, down, *biases = (getattr(self, name) for name in parameter_names(self))
        if reason := self.why_pytorch_runs(hidden_states, up, down, *biases):
            return self.stand_aside(reason, *inputs)
        assert self.cutlass_activation is not None
        if getattr(self, "is_transposed", False):
            up, down = up.mT, down.mT
        gate, parameters = self.cutlass_activation.gate, (up, down, *(biases or (None, None)))
        recipe = self.runs_in_float8(down) and self.cutlass_recipe
        if recipe and isinstance(gate, ClampedGate):
            out = FLOAT8_CLAMPED_EXPERTS(*inputs, *parameters, **gate._asdict(), recipe=recipe)
        elif recipe:
            out = FLOAT8_EXPERTS(*inputs, up, down, activation=gate, recipe=recipe)
        elif isinstance(gate, ClampedGate):
            out = CLAMPED_EXPERTS(*inputs, *parameters, **gate._asdict())
        elif gate is not None:
            out = EXPERTS(*inputs, up, down, activation=gate)
        else:
            out = _round_own_gate(self, *inputs, parameters)
        return out if out.dtype == hidden_states.dtype else out.to(hidden_states.dtype)

    def why_pytorch_runs(self, x: Tensor, *parameters: Tensor) -> str | None:
        if reason := self.why_intercepted():
            return reason
        if not all(is_dense(t) and not hasattr(t, "placements") for t in (x, *parameters)):
            return "its weights are not plain dense tensors"
        if self.config._experts_implementation not in _PYTORCH_IMPLEMENTATIONS:
            return "its model chose an experts implementation other than PyTorch's"
        if self.cutlass_activation is None or not self.cutlass_activation.holds_for(self):
            return "its activation is hooked, or has changed"
        dtype = multiplied_as(x)
        if any(multiplied_as(parameter) != dtype for parameter in parameters):
            return "its input and its weights differ in dtype"
        if self.runs_in_float8(parameters[1]):
            return None
        return why_keep_grouped(x, self.cutlass_replace_all)

    def runs_in_float8(self, weight: Tensor) -> bool:
        if not self.cutlass_recipe or self.cutlass_activation is None:
            return False
        return not (why_gate_stays_wide(self.cutlass_activation) or why_experts_stay_wide(weight))


def why_gate_stays_wide(proof: GateProof) -> str | None:
    """Why experts with this gate have no FP8 form, or None."""
    return None if proof.gate else "FP8 experts compute only act(gate) * up and clamped gates"


def _round_own_gate(
    experts: Any, tokens: Tensor, ids: Tensor, weights: Tensor, parameters: tuple[Any, ...]
) -> Tensor:
    """Our products, and between them the experts' own code, as transformers' grouped form has."""
    up, down, up_bias, down_bias = parameters
    choices, sources, positions, offs = sort_by_expert(ids, down.shape[0])
    between = experts._apply_gate if getattr(experts, "has_gate", True) else experts.act_fn
    hidden = between(GROUPED_GEMM(tokens, up.mT, offs, up_bias, sources))
    rows = GROUPED_GEMM(hidden, down.mT, offs, down_bias)
    return SUM_CHOICES(rows, weights, choices, sources, positions)


def declared_experts(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules of whose classes, or their bases, transformers can replace the `forward`."""
    for name, module in model.named_modules() if _interface() else ():
        if any(_is_declared(vars(base).get("forward")) for base in type(module).__mro__):
            yield name, module


def prove_experts(experts: Any, original: type[nn.Module]) -> GateProof | str:
    """The gate of declared experts if we can run them, or else why we cannot."""
    moe = _interface()
    if not _is_declared(original.forward) or has_instance_forward(experts):
        return "it has a forward of its own"
    if moe.ALL_EXPERTS_FUNCTIONS not in inspect.getclosurevars(original.forward).nonlocals.values():
        return "it has implementations of its own, as quantized experts do"
    # A flag that we do not know must have its default.
    for name, default in moe.use_experts_implementation.__kwdefaults__.items():
        is_unknown = isinstance(default, bool) and name not in _FLAGS
        if is_unknown and (value := getattr(experts, name, default)) != default:
            return f"it declares {name}={value}"
    if not set(names := parameter_names(experts)) <= experts._parameters.keys():
        return f"its weights are not in {', '.join(names[:-1])} and {names[-1]}"
    if len(experts.down_proj) > MAX_GROUPS:
        return f"it has more than {MAX_GROUPS} experts"
    return _prove_gate(experts) or "it has a gate of its own"


def parameter_names(experts: object) -> tuple[str, ...]:
    up = "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj"
    biases = (f"{up}_bias", "down_proj_bias") if getattr(experts, "has_bias", False) else ()
    return up, "down_proj", *biases


def _prove_gate(experts: Any) -> GateProof | None:
    """None for a gate that was put in later, which the declared `forward` may not call."""
    bases = (x for x in type(experts).__mro__ if _is_declared(vars(x).get("forward")))
    declared: Any = next(bases, None)
    method = getattr(type(experts), "_apply_gate", None)
    if declared is None or method is not declared._apply_gate or "_apply_gate" in vars(experts):
        return None
    if getattr(method, "__module__", None) not in (declared.__module__, _interface().__name__):
        return None
    if not getattr(experts, "has_gate", True):
        return GateProof(None, method)
    return identify_gate(experts, getattr(experts, "has_bias", False))


def _interface() -> Any:
    """No model holds such experts before this is imported, and transformers is slow to import."""
    return sys.modules.get("transformers.integrations.moe")


def _is_declared(forward: object) -> bool:
    """Whether the decorator wrote `forward`. Its name and module are those of what it wraps."""
    return isinstance(forward, FunctionType) and forward.__globals__ is vars(_interface())
