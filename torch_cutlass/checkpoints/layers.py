"""Makes one layer's weight from its tensors in a checkpoint, as the checkpoint's config says."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..catalog.weight_formats import FP8_FORMATS
from ..weights.parts import WeightParts
from ..weights.quantized_weight import QuantizedWeight
from .configs import Scheme
from .float8 import INPUT_SCALE_NAMES, SCALE_NAMES, scale_shape, take_input_scale, take_weight_scale
from .gptq_awq import read_awq, read_gptq

_INT4_KEYS = ("qweight", "qzeros", "scales")
WEIGHT_KEYS = {
    "gptq": (*_INT4_KEYS, "g_idx"),
    "awq": _INT4_KEYS,
    "fp8": ("weight", *SCALE_NAMES.values(), *INPUT_SCALE_NAMES),
}


def read_weight(scheme: Scheme, tensors: dict[str, Tensor], wide: Tensor) -> QuantizedWeight:
    """`wide` is the model's own (N, K) weight, which gives the dtype and the device."""
    needed: tuple[str, ...] = ("weight",) if scheme.method == "fp8" else _INT4_KEYS
    needed += ("g_idx",) if scheme.needs_order else ()
    if missing := [key for key in needed if key not in tensors]:
        raise ValueError(f"{scheme.method} layers have {missing}, but state_dict does not")
    device = tensors[needed[0]].device if wide.is_meta else wide.device
    # FP8 tensors become the layer's own, so they are copied unless the model has no memory yet.
    is_copied = scheme.method == "fp8" and not wide.is_meta
    arguments: dict[str, Any] = {
        k: x.detach().to(device, copy=is_copied) for k, x in tensors.items()
    }
    if scheme.method == "fp8":
        weight = _read_float8(scheme, arguments, wide)
    elif scheme.method == "awq":
        weight = read_awq(**arguments, group_size=scheme.group_size).packed(wide.dtype)
    else:
        arguments.setdefault("g_idx", None)
        read = read_gptq(**arguments, group_size=scheme.group_size, checkpoint_format=scheme.layout)
        weight = read.packed(wide.dtype)
    if weight.shape != wide.shape:
        raise ValueError(
            f"the weight is {tuple(weight.shape)} in state_dict, "
            f"but {tuple(wide.shape)} in the model"
        )
    return weight


def _read_float8(scheme: Scheme, tensors: dict[str, Tensor], wide: Tensor) -> QuantizedWeight:
    codes = tensors["weight"]
    if codes.dim() != 2:
        raise ValueError(f"the weight has shape {tuple(codes.shape)}, but must be a matrix")
    if scheme.power_of_two_scales:  # Some writers store such scales as their exponents' bytes.
        for key in SCALE_NAMES.values():
            if key in tensors and tensors[key].dtype == torch.uint8:
                tensors[key] = tensors[key].view(torch.float8_e8m0fnu)
    blocks, given = scale_shape("block", *codes.shape), tensors.get(SCALE_NAMES["block"])
    if scheme.block_scales and given is not None and given.shape != blocks:
        raise ValueError(
            f"weight_scale_inv has shape {tuple(given.shape)}, but the config's weight_block_size "
            f"gives {blocks}; pass the quantization_config of config.json as it is"
        )
    if (found := take_weight_scale(tensors, "", *codes.shape)) is None:
        raise ValueError(f"the weight is FP8, but has no {' or '.join(SCALE_NAMES.values())}")
    (recipe, scales), input_scale = found, take_input_scale(tensors, "")
    if spare := tensors.keys() - {"weight"}:
        raise ValueError(f"it has two scales for one tensor, of which one is {spare.pop()}")
    if scheme.static_inputs and input_scale is None:
        raise ValueError("the config has static activations, but state_dict has no input_scale")
    format = FP8_FORMATS[recipe]
    assert format.activations is not None
    rules = {"bound": scheme.activation_bound, "power_of_two": scheme.power_of_two_scales}
    activations = None if scheme.weight_only else replace(format.activations, **rules)  # type: ignore[arg-type]
    parts = WeightParts(
        codes,
        scales.reciprocal() if scheme.inverse_scales else scales,
        input_scale=None if scheme.static_inputs is False else input_scale,
    )
    return QuantizedWeight(
        replace(format, activations=activations), parts, codes.shape[1], wide.dtype
    )
