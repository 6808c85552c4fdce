"""When a fused block may skip the call of one of its children."""

from torch import nn
from torch.nn.modules import module as modules


def only_runs_forward(module: nn.Module) -> bool:
    """Whether calling `module` would run its class's `forward`, and nothing else."""
    return not (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or "forward" in module.__dict__
        or modules._has_any_global_hook()
    )
