"""`compress_2to4` and its inverse. Both move bits with PyTorch's elementwise ops, on any device."""

from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from ...catalog.sparse.format import BLOCK_ROWS, FORMATS, Format
from ..dispatch.autograd import detach_arguments
from ..dispatch.describe import describe_by_sample
from ..dispatch.library import Result, TensorOp, common_device, declare, kernel
from ..dispatch.storage import check_storage
from ..quantized.padding_axes import with_padding
from .checks import SparseChecks
from .metadata import from_blocks, to_blocks

COMPRESS = declare("compress_2to4(Tensor a) -> (Tensor values, Tensor meta)")
DECOMPRESS: TensorOp = declare("decompress_2to4(Tensor values, Tensor meta, SymInt k) -> Tensor")

# Each makes a few temporaries of this many values, whatever the size of the matrix.
_SLICE_VALUES = 1 << 25
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
# The code of a group that keeps its first half. In FP32 the places are halves of a value.
_FIRST_HALF, _SECOND_HALF = 0b0100, 0b1110


def compress_2to4(a: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `sparse_gemm`'s `(values, meta)`, which are new and contiguous, with no gradient.

    It prunes nothing: any other matrix is refused, with the first place where it is not 2:4. On
    the GPU that check waits for `a`.

    Args:
        a: `(M, K)` in any strides, in bf16, fp16, FP8, int8 or uint8. Of each four columns from a
            multiple of four, a row has at most two values that are not zero. In FP32, one of two.
    """
    compressed: tuple[Tensor, Tensor] = COMPRESS(a)
    return compressed


def decompress_2to4(values: Tensor, meta: Tensor, k: int) -> Tensor:
    """Returns the `a (M, K)` that `compress_2to4` made these from, with no gradient."""
    return DECOMPRESS(values, meta, k)


@kernel(COMPRESS, "Meta")
def _allocate(a: Tensor) -> tuple[Tensor, Tensor]:
    stored = SparseChecks("compress_2to4").format_of("a", a, "(M, K)")
    m, k = a.shape
    values = Result((m, stored.columns(k)), a.dtype)
    meta = Result(with_padding(stored.meta_shape(m, k), -k % stored.group), torch.uint8)
    return values.allocate(a.device), meta.allocate(a.device)


@kernel(COMPRESS, "CPU")
@kernel(COMPRESS, "CUDA")
def _compress(a: Tensor) -> tuple[Tensor, Tensor]:
    values, meta = _allocate(a)
    check_storage("compress_2to4", a=a)
    stored = FORMATS[a.dtype.itemsize]
    for rows, blocks in _slices(*a.shape):
        words = _words(a)[rows]
        m, k = words.shape
        padded = functional.pad(words, (0, -k % stored.block_k, 0, -m % BLOCK_ROWS))
        groups = padded.unflatten(1, (-1, stored.group))
        # Without its sign bit, a negative zero is zero too.
        is_held = (groups & torch.iinfo(words.dtype).max if a.is_floating_point() else groups) != 0
        if (is_dense := is_held.sum(-1, dtype=torch.uint8) > stored.group // 2).any():
            _refuse(a, is_dense, rows.start, stored)
        kept, codes = (_two_of_four if stored.group == 4 else _one_of_two)(groups, is_held)
        _words(values)[rows] = kept[:m, : values.shape[1]]
        meta.flatten(2)[:, blocks] = to_blocks(codes, stored)
    return values, meta


def _two_of_four(groups: Tensor, is_held: Tensor) -> tuple[Tensor, Tensor]:
    """Where a group holds fewer than two values, its first zeros make up the number."""
    held = is_held.unbind(-1)
    second = torch.where(held[3], 3, held[2].byte() + 1)
    first = torch.where(held[2] & held[3], 2, (held[1] & (second > 1)).byte())
    kept = groups.gather(-1, torch.stack((first, second), -1).long())
    return kept.flatten(1), first | second << 2


def _one_of_two(groups: Tensor, is_held: Tensor) -> tuple[Tensor, Tensor]:
    is_second = is_held[..., 1]
    kept = torch.where(is_second, groups[..., 1], groups[..., 0])
    return kept, torch.where(is_second, _SECOND_HALF, _FIRST_HALF).byte()


def _refuse(a: Tensor, is_dense: Tensor, first_row: int, stored: Format) -> NoReturn:
    row, group = divmod(int(is_dense.flatten().byte().argmax()), is_dense.shape[1])
    row, start = first_row + row, group * stored.group
    found = a[row, start : start + stored.group].tolist()
    rule = "two of each four" if stored.group == 4 else "one of each two float32"
    SparseChecks("compress_2to4").fail(
        f"a is not 2:4 sparse: row {row} has {found} from column {start} on, but at most {rule} "
        "values may differ from zero; prune it first"
    )


@kernel(DECOMPRESS, "Meta")
def _allocate_dense(values: Tensor, meta: Tensor, k: int) -> Tensor:
    device = common_device(DECOMPRESS, {"values": values, "meta": meta})
    checks = SparseChecks("decompress_2to4")
    if k < 0:
        checks.fail(f"k is {k}, but must not be negative")
    checks.compressed(values, meta, k, "k")
    return Result((values.shape[0], k), values.dtype).allocate(device)


@kernel(DECOMPRESS, "CPU")
@kernel(DECOMPRESS, "CUDA")
def expanded(values: Tensor, meta: Tensor, k: int) -> Tensor:
    a = _allocate_dense(values, meta, k)
    check_storage("decompress_2to4", values=values, meta=meta)
    stored = FORMATS[a.dtype.itemsize]
    places = torch.arange(0, 4, 4 // stored.group, dtype=torch.uint8, device=a.device)
    for rows, blocks in _slices(*a.shape):
        kept = _words(values)[rows].unflatten(1, (-1, stored.group // 2))
        codes = from_blocks(meta[:, blocks].flatten(2), stored)
        codes = codes[: kept.shape[0], : kept.shape[1], None]
        groups = torch.where(codes & 3 == places, kept[..., :1], 0)
        if stored.group == 4:
            groups = torch.where(codes >> 2 == places, kept[..., 1:], groups)
        _words(a)[rows] = groups.flatten(1)[:, :k]
    return a


def _words(x: Tensor) -> Tensor:
    return x.view(_WORDS[x.dtype.itemsize])


def _slices(m: int, k: int) -> Iterator[tuple[slice, slice]]:
    """Slices of the rows, each with the slice of its blocks of metadata."""
    if k:
        blocks = max(1, _SLICE_VALUES // (BLOCK_ROWS * k))
        for row in range(0, m, blocks * BLOCK_ROWS):
            block = row // BLOCK_ROWS
            yield slice(row, row + blocks * BLOCK_ROWS), slice(block, block + blocks)


detach_arguments(COMPRESS)
detach_arguments(DECOMPRESS)
describe_by_sample(COMPRESS)
describe_by_sample(DECOMPRESS)
