"""Under `batch_invariant`, a product that a converted model leaves to PyTorch is an error."""

from typing import Any

from torch import nn

from ... import compat
from .choice import needs_invariance


def refuse_if_invariant(module: nn.Module, reason: str) -> None:
    if needs_invariance():
        raise RuntimeError(
            f"batch_invariant is on, but a {type(module).__name__} of this converted model runs "
            f"PyTorch's kernels, whose bits change with the batch: {reason}"
        )


def _hook(module: nn.Module, args: object) -> None:
    refuse_if_invariant(module, "conversion_report(model) says why")


def set_guard(module: nn.Module, is_left: bool) -> None:
    """Adds or removes the hook that raises, for a module whose class `convert` cannot change."""
    compat.remove_forward_pre_hook(module, _hook)
    if is_left:
        module.register_forward_pre_hook(_hook)


class GuardedAttention(nn.Module):
    """A base for `nn.MultiheadAttention`, on which a hook would end the encoder's fast path."""

    _REASON = "it multiplies by its weights itself"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        refuse_if_invariant(self, self._REASON)
        return super().forward(*args, **kwargs)

    def merge_masks(self, *args: Any, **kwargs: Any) -> Any:
        """The fast path calls this, and not `forward`."""
        refuse_if_invariant(self, self._REASON)
        return super().merge_masks(*args, **kwargs)  # type: ignore[misc]
