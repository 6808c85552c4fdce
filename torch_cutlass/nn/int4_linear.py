"""The linear layer whose weight is 4-bit or 8-bit integers in groups."""

from typing import Any

import torch
from torch import Tensor, nn

from ..catalog.dtypes import DTYPES
from ..catalog.quantized import PACKED_BLOCK_BYTES, PACKED_FORMAT_VERSION, packed_block_k
from ..catalog.weight_formats import WHOLE, integer_format
from ..checkpoints.gptq_awq import read_awq, read_gptq
from ..ops.quantized.mixed_gemm import mixed_gemm
from ..runtime.dtypes import torch_dtype
from ..weights.integer import IntegerWeight, count_groups, packed_weight, round_to_nearest
from ..weights.parts import WeightParts
from ..weights.quantized_weight import QuantizedWeight
from .converted.choice import autocast_dtype
from .quantized_layer import QuantizedLayer, check_shape, weight_of

# In a state_dict, for the first fields of WeightParts.
_KEYS = ("weight", "scales", "zeros", "input_order")


class Int4Layer(QuantizedLayer):
    """The scales and the zero points follow casts, and have the dtype of the weight."""

    buffer_names = ("codes", "scales", "zeros", "input_order")
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    input_order: Tensor | None
    format_version = PACKED_FORMAT_VERSION

    @property
    def parts(self) -> WeightParts:
        held: dict[str, Any] = self._buffers
        return WeightParts(held["codes"], held["scales"], held["zeros"], held["input_order"])

    @property
    def weight_dtype(self) -> torch.dtype:
        return self.scales.dtype

    def _as_buffers(self, parts: WeightParts, dtype: torch.dtype) -> tuple[Tensor | None, ...]:
        zeros = None if parts.zeros is None else parts.zeros.to(dtype)
        return parts.codes, parts.scales.to(dtype), zeros, parts.input_order

    def _product(self, parts: WeightParts, x: Tensor, bias: Tensor | None) -> Tensor:
        if autocast_dtype(x) is None:
            if x.dtype == torch.float32:
                return self._product(parts, x.bfloat16(), bias).float()
            if bias is not None and bias.dtype != x.dtype:
                bias = bias.to(x.dtype)
        if parts.input_order is not None:
            x = x.index_select(-1, parts.input_order)
        return mixed_gemm(x, parts.codes, parts.scales, parts.zeros, bias)

    @property
    def bits(self) -> int:
        return DTYPES[self.format.element].bits

    @property
    def group_size(self) -> int:
        return self.in_features if self.format.group[1] == WHOLE else self.format.group[1]

    def stored(self) -> dict[str, Tensor]:
        entries = {key: x for key, x in zip(_KEYS, self.parts, strict=False) if x is not None}
        return entries | {"format_version": torch.tensor(self.format_version, device="cpu")}

    def take_weight(self, state_dict: dict[str, Any], prefix: str) -> QuantizedWeight:
        version = f"{prefix}format_version"
        _check_version(version, int(state_dict.pop(version, PACKED_FORMAT_VERSION)))
        weight = state_dict.get(f"{prefix}weight")
        if weight is not None and weight.dtype != self.codes.dtype:
            raise RuntimeError(
                f"nn.Int4Linear: {prefix}weight is {weight.dtype}, but with bits={self.bits} it "
                f"must be packed {self.codes.dtype}; from_linear quantizes a high-precision one"
            )
        tensors: list[Any] = []
        for key, held in zip(_KEYS, self.parts, strict=False):
            given = state_dict.pop(prefix + key, held)
            if given is not held:
                if held is None:  # Without it the codes mean something else, strict or not.
                    raise RuntimeError(f"nn.Int4Linear: {prefix}{key} has no place in {self}")
                check_shape(prefix + key, given, held.shape)
            tensors.append(given if given is held else given.detach())
        parts = WeightParts(*tensors)
        return QuantizedWeight(self.format, parts, self.in_features, parts.scales.dtype)

    def reset_parameters(self) -> None:
        for tensor in (self.codes, self.scales, self.zeros, self.bias):
            if tensor is not None:
                tensor.detach().zero_()
        if self.input_order is not None:
            self.input_order.copy_(torch.arange(self.in_features))

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, group_size={self.group_size}, "
            f"zero_points={self.zeros is not None}, bits={self.bits}, "
            f"act_order={self.input_order is not None}"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "format_version": self.format_version}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        _check_version("format_version", state["format_version"])
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "weight" in self._buffers:  # Version 1 had no `format`, and held the codes there.
            tensors: list[Any] = [self._buffers.pop(key) for key in _KEYS]
            parts, bits = WeightParts(*tensors), vars(self).pop("bits")
            del vars(self)["group_size"]
            self.hold(packed_weight(bits, parts, self.in_features))


class Int4Linear(Int4Layer, nn.Linear):  # type: ignore[override]
    """`x @ ((q - zeros) * scales) + bias`, with `q` packed in `codes` for `mixed_gemm`.

    A new layer gives zeros: fill it with `load_state_dict`, or use one of the `from_` methods.
    Gradients reach the input and the bias.

    Args:
        group_size: input features that share a scale: 32, 64, 128, or -1 for all.
        zero_points: whether each group has a zero point. Without, it is the middle level.
        bits: 4 or 8.
        act_order: whether the groups are runs of `x[..., input_order]` rather than of `x`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        group_size: int = 128,
        zero_points: bool = True,
        bits: int = 4,
        act_order: bool = False,
    ) -> None:
        groups = count_groups("nn.Int4Linear", bits, in_features, group_size)
        element = integer_format(bits, group_size, zero_points, act_order).element
        shape = out_features, -(-in_features // packed_block_k(element)), PACKED_BLOCK_BYTES
        codes = torch.zeros(shape, device=device, dtype=torch_dtype(element))
        scales = torch.zeros(groups, out_features, device=device, dtype=dtype)
        order = torch.arange(in_features, device=device, dtype=torch.int32) if act_order else None
        parts = WeightParts(codes, scales, torch.zeros_like(scales) if zero_points else None, order)
        self._init(packed_weight(bits, parts, in_features), bias)

    @classmethod
    def from_linear(
        cls, linear: nn.Module, *, group_size: int = 128, zero_points: bool = True, bits: int = 4
    ) -> "Int4Linear":
        """Rounds the weight of a `Linear` or a `Conv1D` to the nearest level."""
        function = "nn.Int4Linear.from_linear"
        weight = weight_of(function, linear)
        if not (weight.is_meta or weight.isfinite().all()):
            raise ValueError(f"{function}: the weight holds an infinity or NaN")
        groups = count_groups(function, bits, weight.shape[1], group_size)
        rounded = round_to_nearest(weight, bits, groups, zero_points)
        return cls._holding(rounded, getattr(linear, "bias", None), None).train(linear.training)

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        group_size: int | None = None,
        checkpoint_format: str = "gptq",
        dtype: torch.dtype | None = None,
    ) -> "Int4Linear":
        """Takes one layer's tensors under their names in the checkpoint. They tell the bits.

        Args:
            group_size: needed only without `g_idx`, and unless it is a power of two that divides K.
            checkpoint_format: "gptq" stores each zero point less 1, and "gptq_v2" as it is.
            dtype: of the layer; that of `scales` by default.
        """
        weight = read_gptq(qweight, qzeros, scales, g_idx, group_size, checkpoint_format)
        return cls._holding(weight, bias, dtype)

    @classmethod
    def from_awq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        bias: Tensor | None = None,
        *,
        group_size: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> "Int4Linear":
        """As `from_gptq`, for AWQ's GEMM version."""
        return cls._holding(read_awq(qweight, qzeros, scales, group_size), bias, dtype)

    @classmethod
    def _holding(
        cls, weight: IntegerWeight, bias: Tensor | None, dtype: torch.dtype | None
    ) -> "Int4Linear":
        n, dtype = weight.levels.shape[1], dtype or weight.scales.dtype
        if bias is not None and bias.shape != (n,):
            raise ValueError(f"nn.Int4Linear: bias has shape {tuple(bias.shape)}, not ({n},)")
        return cls(1, 1, False, "meta", group_size=-1)._fill(weight.packed(dtype), bias)


INT4_FORMS = Int4Linear, Int4Layer


def _check_version(key: str, version: int) -> None:
    if version != PACKED_FORMAT_VERSION:
        raise RuntimeError(
            f"nn.Int4Linear: {key} is {version}, but this torch_cutlass reads packed weights of "
            f"format {PACKED_FORMAT_VERSION}; a newer format needs a newer torch_cutlass"
        )
