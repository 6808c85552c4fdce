"""The linear layer whose weight is 4-bit or 8-bit integers in groups."""

from typing import Any

import torch
from torch import Tensor

from ..catalog.narrow import PACKED_BLOCK_BYTES, PACKED_FORMAT_VERSION, packed_block_k
from ..ops.mixed_gemm import mixed_gemm
from ..ops.pack_weight import pack_weight
from .choice import autocast_dtype
from .frozen import FrozenLinear, check_input, copied_bias, weight_of
from .grouped_weights import BITS, GroupedWeight, count_groups, round_to_nearest
from .int4_formats import read_awq, read_gptq


class Int4Linear(FrozenLinear):
    """`x @ ((q - zeros) * scales) + bias`, with `q` packed in `weight` for `mixed_gemm`.

    A new layer gives zeros: fill it with `load_state_dict`, or use one of the `from_` methods.
    Gradients reach the input and the bias.

    Args:
        group_size: input features that share a scale: 32, 64, 128, or -1 for all.
        zero_points: whether each group has a zero point. Without, it is the middle level.
        bits: 4 or 8.
        act_order: whether the groups are runs of `x[..., input_order]` rather than of `x`.
    """

    fixed_dtype = ("weight", "input_order")
    scales: Tensor
    zeros: Tensor | None
    input_order: Tensor | None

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
        super().__init__(in_features, out_features, bias, device, dtype)
        if bits not in BITS:
            raise ValueError(f"nn.Int4Linear: bits is {bits!r}, but must be 4 or 8")
        groups = count_groups("nn.Int4Linear", in_features, group_size)
        self.bits, self.group_size = bits, in_features // groups
        self.format_version = PACKED_FORMAT_VERSION
        name, storage = ("u4", torch.uint8) if bits == 4 else ("s8", torch.int8)
        shape = out_features, -(-in_features // packed_block_k(name)), PACKED_BLOCK_BYTES
        scales = torch.zeros(groups, out_features, device=device, dtype=dtype)
        order = torch.arange(in_features, device=device, dtype=torch.int32) if act_order else None
        self.register_buffer("weight", torch.zeros(shape, device=device, dtype=storage))
        self.register_buffer("scales", scales)
        self.register_buffer("zeros", torch.zeros_like(scales) if zero_points else None)
        self.register_buffer("input_order", order)

    @classmethod
    def from_linear(
        cls,
        linear: torch.nn.Module,
        *,
        group_size: int = 128,
        zero_points: bool = True,
        bits: int = 4,
    ) -> "Int4Linear":
        """Rounds the weight of a `Linear` or a `Conv1D` to the nearest level."""
        function = "nn.Int4Linear.from_linear"
        weight = weight_of(function, linear)
        if bits not in BITS:
            raise ValueError(f"{function}: bits is {bits!r}, but must be 4 or 8")
        if not (weight.is_meta or weight.isfinite().all()):
            raise ValueError(f"{function}: the weight holds an infinity or NaN")
        groups = count_groups(function, weight.shape[1], group_size)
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
        cls, weight: GroupedWeight, bias: Tensor | None, dtype: torch.dtype | None
    ) -> "Int4Linear":
        (k, n), dtype = weight.levels.shape, dtype or weight.scales.dtype
        if bias is not None and bias.shape != (n,):
            raise ValueError(f"nn.Int4Linear: bias has shape {tuple(bias.shape)}, not ({n},)")
        layer = cls(k, n, False, "meta", group_size=k // len(weight.scales), bits=weight.bits)
        packed, layer.scales, layer.zeros = pack_weight(*weight.operands(dtype))
        layer.register_buffer("weight", packed.flatten(2))
        layer.register_parameter("bias", copied_bias(bias, dtype))
        layer.input_order = weight.order
        return layer

    def reset_parameters(self) -> None:
        for tensor in (self.weight, self.scales, self.zeros, self.bias):
            if tensor is not None:
                tensor.detach().zero_()
        if self.input_order is not None:
            self.input_order.copy_(torch.arange(self.in_features))

    def forward(self, input: Tensor) -> Tensor:
        check_input("Int4Linear", input, self.in_features)
        bias: Tensor | None = self.bias
        if autocast_dtype(input.device.type) is None:
            if input.dtype == torch.float32:
                return self.forward(input.bfloat16()).float()
            if bias is not None and bias.dtype != input.dtype:
                bias = bias.to(input.dtype)
        if self.input_order is not None:
            input = input.index_select(-1, self.input_order)
        return mixed_gemm(input, self.weight, self.scales, self.zeros, bias)

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, group_size={self.group_size}, "
            f"zero_points={self.zeros is not None}, bits={self.bits}, "
            f"act_order={self.input_order is not None}"
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}format_version"] = torch.tensor(self.format_version, device="cpu")

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        *rest: Any,
    ) -> None:
        key = f"{prefix}format_version"
        if key in state_dict:
            _check_version(key, int(state_dict.pop(key)))
        else:
            missing_keys.append(key)
        weight = state_dict.get(f"{prefix}weight")
        if weight is not None and weight.dtype != self.weight.dtype:
            raise RuntimeError(
                f"nn.Int4Linear: {prefix}weight is {weight.dtype}, but with bits={self.bits} it "
                f"must be packed {self.weight.dtype}; from_linear quantizes a wide weight"
            )
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, *rest
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        _check_version("format_version", state["format_version"])
        super().__setstate__(state)  # type: ignore[no-untyped-call]


def _check_version(key: str, version: int) -> None:
    if version != PACKED_FORMAT_VERSION:
        raise RuntimeError(
            f"nn.Int4Linear: {key} is {version}, but this torch_cutlass reads packed weights of "
            f"format {PACKED_FORMAT_VERSION}; a newer format needs a newer torch_cutlass"
        )
