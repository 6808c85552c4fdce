"""Reads the tensors that FP8 checkpoints hold for one layer."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..catalog.quantized import SCALE_BLOCK
from ..catalog.weight_formats import FP8_FORMATS
from ..weights.parts import FP8, WeightParts, dequantize
from ..weights.quantized_weight import QuantizedWeight
from .configs import Scheme

# Each recipe's usual key, which we also write. Both scales multiply the codes, despite `_inv`.
SCALE_NAMES = {"row": "weight_scale", "block": "weight_scale_inv"}
INPUT_SCALE_NAMES = ("input_scale", "activation_scale")


def is_float8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 1


def scale_shape(recipe: str, n: int, k: int) -> tuple[int, int]:
    return (n, 1) if recipe == "row" else (-(-n // SCALE_BLOCK), -(-k // SCALE_BLOCK))


def read_float8(scheme: Scheme, tensors: dict[str, Tensor], dtype: torch.dtype) -> QuantizedWeight:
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
    return QuantizedWeight(replace(format, activations=activations), parts, codes.shape[1], dtype)


def take_weight_scale(
    state_dict: dict[str, Any], prefix: str, n: int, k: int
) -> tuple[str, Tensor] | None:
    """Removes the scales of an (n, k) weight. Returns their recipe, and them in its shape."""
    key = next((prefix + x for x in SCALE_NAMES.values() if prefix + x in state_dict), None)
    weight = state_dict.get(f"{prefix}weight")
    if weight is not None and (key or is_float8(weight)) and weight.dtype != FP8:
        raise RuntimeError(f"{prefix}weight is {weight.dtype}, but an FP8 layer's must be {FP8}")
    if key is None:
        return None
    scale = _in_fp32(key, state_dict.pop(key))
    blocks = scale_shape("block", n, k)
    is_row = scale.numel() == 1 or scale.shape in ((n,), (n, 1))
    if scale.shape == blocks and (key.endswith(SCALE_NAMES["block"]) or not is_row):
        return "block", scale
    if not is_row:
        raise RuntimeError(
            f"{key} has shape {tuple(scale.shape)}, but for a weight of shape {(n, k)} it must "
            f"hold one value, one for each of {n} rows, or {blocks} for blocks of 128 x 128"
        )
    return "row", scale.reshape(-1, 1).expand(n, 1).contiguous()


def take_input_scale(state_dict: dict[str, Any], prefix: str) -> Tensor | None:
    key = next((prefix + x for x in INPUT_SCALE_NAMES if prefix + x in state_dict), None)
    if key is None:
        return None
    scale = _in_fp32(key, state_dict.pop(key))
    if scale.numel() != 1:
        raise RuntimeError(f"{key} has shape {tuple(scale.shape)}, but must hold one value")
    return scale.reshape(1)


def dequantize_entries(layer: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Dequantizes an FP8 weight for a high-precision layer, which would take codes for values."""
    key, held = f"{prefix}weight", layer._parameters.get("weight")
    codes = state_dict.get(key)
    if held is None or is_float8(held) or not (isinstance(codes, Tensor) and is_float8(codes)):
        return
    if (found := take_weight_scale(state_dict, prefix, *codes.shape)) is None:
        raise RuntimeError(f"{key} is FP8, but has no weight_scale or weight_scale_inv")
    format, parts = FP8_FORMATS[found[0]], WeightParts(codes, found[1])
    weight = dequantize(format, parts, codes.shape[1], held.dtype)
    state_dict[key] = weight if isinstance(layer, nn.Linear) else weight.T.contiguous()
    take_input_scale(state_dict, prefix)


def _in_fp32(key: str, scale: Tensor) -> Tensor:
    if not scale.is_floating_point():
        raise RuntimeError(f"{key} is {scale.dtype}, but must be floating-point")
    return scale.detach().to(torch.float32)
