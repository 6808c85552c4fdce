"""`pack_weight` and its inverse. docs/quantization.md describes the format."""

import torch
from torch import Tensor
from torch.nn import functional

from ...catalog.dtypes import DTYPES
from ...catalog.quantized import PACKED_BLOCK_BYTES, packed_block_k
from ..dispatch.autograd import detach_arguments
from ..dispatch.library import Result, common_device, declare, kernel
from ..dispatch.storage import check_storage
from .checks import WEIGHT_DTYPES, QuantizedChecks, blocks_in
from .padding_axes import with_padding

PackedWeight = tuple[Tensor, Tensor, Tensor | None]

PACK_WEIGHT = declare(
    "pack_weight(Tensor q, Tensor scales, Tensor? zeros=None)"
    " -> (Tensor weight, Tensor scales, Tensor? zeros)"
)

_CHECKS = QuantizedChecks("pack_weight")
# Packing makes a few temporaries of this many values, whatever the size of the weight.
_SLICE_VALUES = 1 << 23
_LANES, _WORDS_PER_LANE, _HALVES = 4, 4, 2


def pack_weight(q: Tensor, scales: Tensor, zeros: Tensor | None = None) -> PackedWeight:
    """Returns `mixed_gemm`'s `(weight, scales, zeros)` for the weight `(q - zeros) * scales`.

    The results are new and contiguous, with no gradient. On the GPU, checking `q` waits for it.

    Args:
        q: `(K, N)` in any strides: uint8 that holds 0 to 15, int8, or FP8.
        scales: `(K / group, N)`, for a group of 32, 64, 128 or all of K. They keep their dtype,
            which is bf16, fp16 or FP32. That of the activations saves a copy in every call.
        zeros: Integers or floats of the same shape, which get the dtype of `scales`. None means
            8 for 4-bit values and 0 for the others.
    """
    packed: PackedWeight = PACK_WEIGHT(q, scales, zeros)
    return packed


def unpack_weight(weight: Tensor, k: int) -> Tensor:
    """Returns the `q (K, N)` that `pack_weight` made `weight` from. It is contiguous along K."""
    QuantizedChecks("unpack_weight").packed_weight(weight, k)
    check_storage("unpack_weight", weight=weight)
    values, per_half = weight.view(torch.uint8).flatten(2), _values_per_half(weight.dtype)
    if weight.dtype == torch.uint8:
        values = torch.stack((values & 0xF, values >> 4), -1).flatten(2)
    values = torch.unflatten(values, 2, (_LANES, _WORDS_PER_LANE, _HALVES, per_half))
    return values.permute(0, 1, 3, 5, 2, 4).flatten(1)[:, :k].T.view(weight.dtype)


def _values_per_half(dtype: torch.dtype) -> int:
    """How many values lie in half of a 32-bit word."""
    return 16 // DTYPES[WEIGHT_DTYPES[dtype]].bits


def _packed_columns(q: Tensor) -> Tensor:
    """The bytes of these columns of a weight."""
    block_k, per_half = packed_block_k(WEIGHT_DTYPES[q.dtype]), _values_per_half(q.dtype)
    values = functional.pad(q.view(torch.uint8).T, (0, -q.shape[0] % block_k))
    values = torch.unflatten(values, 1, (-1, _WORDS_PER_LANE, per_half, _LANES, _HALVES))
    values = values.permute(0, 1, 4, 2, 5, 3).flatten(2)
    return values[..., ::2] | values[..., 1::2] << 4 if q.dtype == torch.uint8 else values


@kernel(PACK_WEIGHT, "Meta")
def _allocate(q: Tensor, scales: Tensor, zeros: Tensor | None = None) -> PackedWeight:
    device = common_device(PACK_WEIGHT, {"q": q, "scales": scales, "zeros": zeros})
    _CHECKS.dtype("q", q.dtype, WEIGHT_DTYPES)
    _CHECKS.matrix("q", q, "(K, N)")
    k, n = q.shape
    _CHECKS.weight_scales(scales, zeros, k, n)
    if zeros is not None and (zeros.is_complex() or zeros.dtype == torch.bool):
        _CHECKS.fail(f"zeros is {zeros.dtype}, but must hold integers or floats")
    block_k = packed_block_k(WEIGHT_DTYPES[q.dtype])
    shape, padding = (n, blocks_in(k, block_k), PACKED_BLOCK_BYTES), -k % block_k
    # Beside the number of blocks, that of the groups fixes K only from three on.
    is_implied = scales.shape[0] > 2 and padding == 0
    weight = Result(shape if is_implied else with_padding(shape, padding), q.dtype).allocate(device)
    groups = Result(scales.shape, scales.dtype)
    return weight, groups.allocate(device), None if zeros is None else groups.allocate(device)


@kernel(PACK_WEIGHT, "CPU")
@kernel(PACK_WEIGHT, "CUDA")
def _pack(q: Tensor, scales: Tensor, zeros: Tensor | None = None) -> PackedWeight:
    weight, packed_scales, packed_zeros = _allocate(q, scales, zeros)
    check_storage("pack_weight", q=q, scales=scales, zeros=zeros)
    packed_scales.copy_(scales)
    if zeros is not None and packed_zeros is not None:
        packed_zeros.copy_(zeros)
    if q.numel() == 0:
        return weight, packed_scales, packed_zeros
    if q.dtype == torch.uint8 and (largest := int(q.amax())) > 0xF:
        _CHECKS.fail(
            f"q is torch.uint8 and holds {largest}, but must hold one 4-bit value, 0 to 15, in "
            "each byte; pass 8-bit values as torch.int8"
        )
    width = max(1, _SLICE_VALUES // q.shape[0])
    for target, columns in zip(weight.split(width), q.split(width, 1), strict=True):
        target.view(torch.uint8).flatten(2).copy_(_packed_columns(columns))
    return weight, packed_scales, packed_zeros


detach_arguments(PACK_WEIGHT)
