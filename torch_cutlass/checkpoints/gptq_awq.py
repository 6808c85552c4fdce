"""Reads the tensors that GPTQ and AWQ save for one layer.

Both fill int32 words from the lowest bits up. GPTQ packs its weight along K and its zeros along N.
AWQ packs both along N, and a word holds its four even columns before its four odd ones.
"""

from math import gcd

import torch
from torch import Tensor

from ..catalog.quantized import WEIGHT_GROUPS
from ..weights.integer import BITS, IntegerWeight, middle_level

GPTQ_FORMATS = ("gptq", "gptq_v2")
_WORD_BITS = 32


def read_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None,
    group_size: int | None,
    checkpoint_format: str,
) -> IntegerWeight:
    if checkpoint_format not in GPTQ_FORMATS:
        raise ValueError(
            f"GPTQ: the {checkpoint_format!r} format is not supported, only {GPTQ_FORMATS}"
        )
    shapes = _checked_shapes("GPTQ", qweight, qzeros, scales)
    groups, n = scales.shape
    if qweight.shape[1] != n or len(qzeros) != groups:
        raise ValueError(
            f"GPTQ: {shapes}, but they must be (K * bits / 32, N), "
            "(groups, N * bits / 32) and (groups, N); Marlin and BitBLAS are not supported"
        )
    bits = qzeros.shape[1] * _WORD_BITS // n
    if bits not in BITS or qzeros.shape[1] * _WORD_BITS != bits * n:
        raise ValueError(
            f"GPTQ: {bits}-bit weights are not supported, only 4-bit and 8-bit ones; {shapes}"
        )
    if checkpoint_format == "gptq":
        # It stores each zero less 1. A zero of 0 borrows from the next one in its word, so adding
        # to the fields one by one would leave that neighbour 1 too low.
        qzeros = qzeros.long() + sum(1 << shift for shift in range(0, _WORD_BITS, bits))
    levels = _fields(qweight.T, bits).T
    order = None
    if g_idx is not None and g_idx.numel():
        order, group_size = _sorted_into_groups(g_idx.to(levels.device), len(levels), groups)
        levels = levels if order is None else levels[order]
    weight = IntegerWeight(bits, levels, scales, _fields(qzeros, bits), order)
    return _in_our_groups("GPTQ", weight, group_size)


def read_awq(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, group_size: int | None
) -> IntegerWeight:
    shapes = _checked_shapes("AWQ", qweight, qzeros, scales)
    groups, n = scales.shape
    if qweight.shape[1] * 8 != n or qzeros.shape != (groups, n // 8):
        raise ValueError(
            f"AWQ: {shapes}, but the 4-bit GEMM version has (K, N / 8), "
            "(groups, N / 8) and (groups, N); GEMV and Marlin are not supported"
        )
    levels, zeros = (
        _fields(words, 4).unflatten(1, (-1, 2, 4)).mT.flatten(1) for words in (qweight, qzeros)
    )
    return _in_our_groups("AWQ", IntegerWeight(4, levels, scales, zeros), group_size)


def _fields(words: Tensor, bits: int) -> Tensor:
    """Spreads the low 32 bits of each word along the last axis."""
    shifts = range(0, _WORD_BITS, bits)
    fields = [((words >> shift) & ((1 << bits) - 1)).to(torch.uint8) for shift in shifts]
    return torch.stack(fields, -1).flatten(-2)


def _sorted_into_groups(g_idx: Tensor, k: int, groups: int) -> tuple[Tensor | None, int]:
    """The order of the input features that makes each group one run, and the runs' length."""
    if g_idx.shape != (k,):
        raise ValueError(f"GPTQ: g_idx has shape {tuple(g_idx.shape)}, but must have (K,), ({k},)")
    runs, order = g_idx.sort(stable=True)
    size = max(int((runs == 0).sum()), 1)
    if -(-k // size) != groups or (runs != torch.arange(k, device=runs.device) // size).any():
        raise ValueError(
            f"GPTQ: an uneven g_idx is not supported; each of the {groups} groups that have scales "
            "must hold as many input features as the first, and the last at most that many"
        )
    return None if runs.equal(g_idx) else order.int(), size


def _in_our_groups(method: str, weight: IntegerWeight, group_size: int | None) -> IntegerWeight:
    """Repeats the scales of larger groups, and drops zeros that say nothing."""
    k, groups = len(weight.levels), len(weight.scales)
    if weight.zeros is not None and (weight.zeros == middle_level(weight.bits)).all():
        weight = weight._replace(zeros=None)
    if groups == 1:
        return weight
    # With a short last group, only a power of two can be told from the shapes.
    if group_size is None and k % groups == 0 and (k // groups).bit_count() == 1:
        group_size = k // groups
    if group_size is None or group_size < 1 or -(-k // group_size) != groups:
        raise ValueError(
            f"{method}: group_size is {group_size}, but must be the size that gives {groups} "
            f"groups of {k} input features"
        )
    ours = gcd(group_size, k, max(WEIGHT_GROUPS))
    if ours not in WEIGHT_GROUPS:
        raise ValueError(
            f"{method}: group size {group_size} with {k} input features is not supported; "
            f"both must be multiples of {min(WEIGHT_GROUPS)}, or there must be one group"
        )
    rows = torch.arange(0, k, ours, device=weight.scales.device) // group_size
    zeros = None if weight.zeros is None else weight.zeros[rows]
    return weight._replace(scales=weight.scales[rows], zeros=zeros)


def _checked_shapes(method: str, qweight: Tensor, qzeros: Tensor, scales: Tensor) -> str:
    """Checks the types and the ranks. Returns the shapes, as messages state them."""
    shapes = "qweight, qzeros and scales have shapes {}, {} and {}".format(
        *(tuple(x.shape) for x in (qweight, qzeros, scales))
    )
    for name, words in (("qweight", qweight), ("qzeros", qzeros)):
        if words.dtype != torch.int32:
            raise ValueError(f"{method}: {name} is {words.dtype}, but only int32 words are read")
    if not scales.is_floating_point():
        raise ValueError(f"{method}: scales is {scales.dtype}, but must be floating-point")
    if not all(x.dim() == 2 and x.numel() for x in (qweight, qzeros, scales)):
        raise ValueError(f"{method}: {shapes}, but each must be a matrix with values")
    return shapes
