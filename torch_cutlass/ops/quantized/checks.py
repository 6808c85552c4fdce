"""The parts that the checks of the quantized ops are made of."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...catalog.dtypes import WEIGHT_TYPES
from ...catalog.microscaling import ATOM_BYTES, Format
from ...catalog.quantized import PACKED_BLOCK_BYTES, WEIGHT_GROUPS, packed_block_k
from ...runtime.dtypes import FLOAT_DTYPES, SCALED_DTYPES, torch_dtype
from ..dispatch.checks import Checks, known, shape_of
from ..dispatch.microscaling import FORMAT_OF, FP4, MICROSCALE_DTYPES, values_per_element
from .padding_axes import padding_of, plain_shape

# The catalog's type of the values that a weight of each dtype holds.
WEIGHT_DTYPES = {torch_dtype(name): name for name in WEIGHT_TYPES}

_OPERAND_DTYPES = (*(left for left, _ in SCALED_DTYPES), FP4)
_REMARKS = {
    torch.float8_e4m3fnuz: "; ROCm's fnuz FP8 is not supported",
    torch.float8_e5m2fnuz: "; ROCm's fnuz FP8 is not supported",
    torch.float8_e8m0fnu: "; only the scales of scaled_gemm may be MX",
    FP4: "; only the operands of scaled_gemm may be FP4",
}


def blocks_in(size: int, block: int) -> int:
    return (size + block - 1) // block


class QuantizedChecks(Checks):
    remarks = _REMARKS

    def matrix(self, name: str, tensor: Tensor, axes: str) -> None:
        if tensor.dim() != 2:
            self.fail(f"{name} has shape {shape_of(tensor)}, but must be a matrix, {axes}")

    def scaled_operands(self, a: Tensor, b: Tensor) -> None:
        for name, operand, axes in (("a", a, "(M, K)"), ("b", b, "(K, N)")):
            self.dtype(name, operand.dtype, _OPERAND_DTYPES)
            self.matrix(name, operand, axes)
        if (a.dtype, b.dtype) not in (*SCALED_DTYPES, (FP4, FP4)):
            self.fail(
                f"a is {a.dtype} and b is {b.dtype}, but both must be FP8 or both int8, or both FP4"
            )

    def scale_format(self, a: Tensor, scale_a: Tensor, scale_b: Tensor) -> Format | None:
        """The MX or NVFP4 format that the dtypes name. None means that the scales must be FP32."""
        if a.dtype != FP4 and not {scale_a.dtype, scale_b.dtype} & {*MICROSCALE_DTYPES}:
            return None
        if scale_a.dtype != scale_b.dtype or (a.dtype, scale_a.dtype) not in FORMAT_OF:
            choices = [] if a.dtype == FP4 else [str(torch.float32)]
            choices += [f"{key[1]} ({x.name})" for key, x in FORMAT_OF.items() if key[0] == a.dtype]
            self.fail(
                f"scale_a is {scale_a.dtype} and scale_b is {scale_b.dtype}, but with {a.dtype} "
                f"operands both must be {' or '.join(choices)}"
            )
        return FORMAT_OF[a.dtype, scale_a.dtype]

    def microscales(
        self, name: str, scale: Tensor, operand: Tensor, k_axis: int, recipe: Format
    ) -> None:
        """Checks only the number of MX or NVFP4 scales, as PyTorch does."""
        k = operand.shape[k_axis] * values_per_element(operand.dtype)
        down, along = recipe.atoms(operand.shape[1 - k_axis], k)
        if scale.numel() != down * along * ATOM_BYTES:
            self.fail(
                f"{name} has shape {shape_of(scale)}, but for an {recipe.name} operand of shape "
                f"{shape_of(operand)} it must have {down * along * ATOM_BYTES} elements, swizzled "
                f"and padded as quantize(x, {operand.dtype}, (1, {recipe.block})) makes them"
            )

    def global_scale(self, global_scale: Tensor | None, recipe: Format | None) -> None:
        if global_scale is None:
            return
        if not (recipe and recipe.name == "NVFP4"):
            self.fail(
                "global_scale belongs to NVFP4, which is FP4 with a torch.float8_e4m3fn scale for "
                f"each 16 values; with {recipe.name if recipe else 'FP32'} scales it must be None"
            )
        self.dtype("global_scale", global_scale.dtype, [torch.float32])
        if global_scale.numel() != 1:
            self.fail(f"global_scale has shape {shape_of(global_scale)}, but must be one value")

    def scale(
        self, name: str, scale: Tensor, operand: Tensor, recipes: Mapping[str, tuple[int, ...]]
    ) -> None:
        """`recipes` has the shape of the scales for each part of `operand` that may share one."""
        self.dtype(name, scale.dtype, [torch.float32])
        # One comparison at a time: sympy takes minutes to simplify them all as one guard.
        if not (known(scale.numel() == 1) or shape_of(scale) in recipes.values()):
            shapes = " or ".join(f"{shape} for each {part}" for part, shape in recipes.items())
            self.fail(
                f"{name} has shape {shape_of(scale)}, but for an operand of shape "
                f"{shape_of(operand)} it must be one value, or {shapes}"
            )

    def packed_weight(self, weight: Tensor, k: int) -> None:
        self.dtype("weight", weight.dtype, WEIGHT_DTYPES)
        if plain_shape(weight)[2:] != (PACKED_BLOCK_BYTES,):
            self.fail(
                f"weight has shape {shape_of(weight)}, but must be packed, "
                f"(N, blocks, {PACKED_BLOCK_BYTES}); call pack_weight(q, scales, zeros) first"
            )
        if k < 0:
            self.fail(f"k is {k}, but must be the K of the weight")
        block_k = packed_block_k(WEIGHT_DTYPES[weight.dtype])
        self.recorded_k("weight", weight, weight.shape[1] * block_k, k)
        shape = weight.shape[0], blocks_in(k, block_k), *weight.shape[2:]
        self.exact_shape("weight", weight, shape, f"the shape that pack_weight gives for K = {k}")

    def recorded_k(self, name: str, stored: Tensor, padded_k: int, k: int) -> None:
        padding = padding_of(stored)
        if padding is not None and padded_k - padding != k:
            self.fail(
                f"{name} has shape {shape_of(stored)}, which was made for K = {padded_k - padding}"
                f", but this call has K = {k}"
            )

    def weight_scales(self, scales: Tensor, zeros: Tensor | None, k: int, n: int) -> None:
        """Checks the scales of a `(k, n)` weight, and the shape of its zero points."""
        self.dtype("scales", scales.dtype, FLOAT_DTYPES)
        groups = scales.shape[0] if scales.dim() else 0
        divides_k = groups == 1 or any(groups * size == k for size in WEIGHT_GROUPS)
        if not (divides_k and shape_of(scales) == (groups, n)):
            shapes = [f"{(k // x, n)} for groups of {x}" for x in WEIGHT_GROUPS if k % x == 0]
            self.fail(
                f"scales has shape {shape_of(scales)}, but for K = {k} and N = {n} it must be "
                + " or ".join([*shapes, f"{(1, n)} for one group"])
            )
        if zeros is not None:
            self.exact_shape("zeros", zeros, scales.shape, "that of scales")
