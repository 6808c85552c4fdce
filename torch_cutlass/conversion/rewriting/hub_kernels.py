"""With Hugging Face's `kernels` installed, transformers wraps functions such as RoPE in modules.

Such a module calls the function in its closure, until `kernelize` gives a block's own copy of it
another `forward`.
"""

from types import FunctionType

from torch import nn

from .source import cells_of


def wrapped_function(module: nn.Module) -> FunctionType | None:
    forward = type(module).forward
    if not isinstance(forward, FunctionType) or not hasattr(module, "kernel_layer_name"):
        return None
    cell = cells_of(forward).get("func")
    is_theirs = forward.__globals__.get("__name__", "").startswith("kernels.")
    return cell.cell_contents if cell and is_theirs else None


def is_kernelized(block: nn.Module) -> bool:
    for copy in block.__dict__.get("_kernel_funcs", {}).values():
        if copy.forward.__func__ is not type(copy).forward:
            return True
    return False
