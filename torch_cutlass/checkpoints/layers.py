"""Makes one layer's weight from its tensors in a checkpoint, as the checkpoint's config says."""

from typing import Any

from torch import Tensor

from ..weights.quantized_weight import QuantizedWeight
from .configs import Scheme
from .float8 import INPUT_SCALE_NAMES, SCALE_NAMES, read_float8
from .gptq_awq import read_awq, read_gptq

_INT4_KEYS = ("qweight", "qzeros", "scales")
WEIGHT_KEYS = {
    "gptq": (*_INT4_KEYS, "g_idx"),
    "awq": _INT4_KEYS,
    "fp8": ("weight", *SCALE_NAMES.values(), *INPUT_SCALE_NAMES),
}


def read_weight(scheme: Scheme, tensors: dict[str, Tensor], original: Tensor) -> QuantizedWeight:
    """`original` is the model's own (N, K) weight, which gives the dtype and the device."""
    needed: tuple[str, ...] = ("weight",) if scheme.method == "fp8" else _INT4_KEYS
    needed += ("g_idx",) if scheme.needs_order else ()
    if missing := [key for key in needed if key not in tensors]:
        raise ValueError(f"{scheme.method} layers have {missing}, but state_dict does not")
    device = tensors[needed[0]].device if original.is_meta else original.device
    # FP8 tensors become the layer's own, so they are copied unless the model has no memory yet.
    is_copied = scheme.method == "fp8" and not original.is_meta
    arguments: dict[str, Any] = {
        k: x.detach().to(device, copy=is_copied) for k, x in tensors.items()
    }
    if scheme.method == "fp8":
        weight = read_float8(scheme, arguments, original.dtype)
    elif scheme.method == "awq":
        weight = read_awq(**arguments, group_size=scheme.group_size).packed(original.dtype)
    else:
        arguments.setdefault("g_idx", None)
        read = read_gptq(**arguments, group_size=scheme.group_size, checkpoint_format=scheme.layout)
        weight = read.packed(original.dtype)
    if weight.shape != original.shape:
        raise ValueError(
            f"the weight is {tuple(weight.shape)} in state_dict, "
            f"but {tuple(original.shape)} in the model"
        )
    return weight
