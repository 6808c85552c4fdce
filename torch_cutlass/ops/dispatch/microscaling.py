"""MX and NVFP4 tensors as PyTorch holds them: FP4 in pairs, and scales in atoms."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...catalog.microscaling import ATOM_BLOCKS, ATOM_ROWS, FORMATS
from ...runtime.dtypes import torch_dtype

FP4 = torch.float4_e2m1fn_x2
# By the dtypes of an operand and of its scales.
FORMAT_OF = {
    (torch_dtype(element), torch_dtype(each.scale_type)): each
    for each in FORMATS
    for element in each.elements
}
MICROSCALE_DTYPES = tuple(dict.fromkeys(scale for _, scale in FORMAT_OF))

# In the order of their codes. The fourth bit is the sign.
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# An atom interleaves four bands of this many rows.
_BAND_ROWS = 32
_BANDS = ATOM_ROWS // _BAND_ROWS


def values_per_element(dtype: torch.dtype) -> int:
    return 2 if dtype == FP4 else 1


def in_atoms(scales: Tensor) -> Tensor:
    """A matrix of scales, with a row for each of the operand's, as a vector padded with zeros."""
    rows, blocks = scales.shape
    padded = F.pad(scales.view(torch.uint8), (0, -blocks % ATOM_BLOCKS, 0, -rows % ATOM_ROWS))
    down, along = padded.shape[0] // ATOM_ROWS, padded.shape[1] // ATOM_BLOCKS
    parts = padded.reshape(down, _BANDS, _BAND_ROWS, along, ATOM_BLOCKS)
    return parts.transpose(1, 3).flatten().view(scales.dtype)


def unpacked(q: Tensor) -> Tensor:
    """The values of a matrix in FP64. Pairs of FP4 lie along its rows."""
    if q.dtype != FP4:
        return q.double()
    magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=torch.float64, device=q.device)
    pairs = q.view(torch.uint8).int()
    codes = torch.stack((pairs & 15, pairs >> 4), -1).flatten(1)
    return torch.cat((magnitudes, -magnitudes))[codes]


def microscaled(q: Tensor, scales: Tensor) -> Tensor:
    """What a matrix whose rows run along K stands for, in FP64."""
    recipe = FORMAT_OF[q.dtype, scales.dtype]
    values = unpacked(q)
    rows, k = values.shape
    down, along = recipe.atoms(rows, k)
    parts = scales.double().reshape(down, along, _BAND_ROWS, _BANDS, ATOM_BLOCKS)
    by_row = parts.transpose(1, 3).reshape(down * ATOM_ROWS, along * ATOM_BLOCKS)
    return values * by_row[:rows].repeat_interleave(recipe.block, 1)[:, :k]
