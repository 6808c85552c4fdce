"""Puts poison in and round what an op allocates.

This replaces `aten::empty_strided`, and has the launcher get its results and its workspace there.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CDLL

import torch
from torch import Tensor

from torch_cutlass.catalog.manifest import LAUNCHER_FILE
from torch_cutlass.runtime.libraries import library_folder

from .layouts import POISON, extent

# It keeps the allocator's alignment.
FENCE_BYTES = 2048


def _allocate_through_dispatcher(wanted: bool) -> None:
    """The CPU reference needs no launcher."""
    if (path := library_folder() / LAUNCHER_FILE).exists():
        CDLL(str(path)).tc_allocate_through_dispatcher(wanted)


@contextmanager
def fenced_allocations(device: torch.device) -> Iterator[list[Tensor]]:
    """Yields a list that gains the two guard bands of each allocation."""
    bands = []

    def empty_strided(size, stride, *, dtype=None, **_: object) -> Tensor:
        dtype = dtype or torch.get_default_dtype()
        end = FENCE_BYTES + extent(size, stride) * dtype.itemsize
        block = torch.full((end + FENCE_BYTES,), POISON, dtype=torch.uint8, device=device)
        bands.extend((block[:FENCE_BYTES], block[end:]))
        # A slice of the storage, since callers take a new tensor to start at an offset of 0.
        inside = block.untyped_storage()[FENCE_BYTES:end]
        return torch.empty(0, dtype=dtype, device=device).set_(inside, 0, size, stride)

    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of replacing a kernel.
            library.impl("empty_strided", empty_strided, device.type.upper())
        _allocate_through_dispatcher(True)
        yield bands
    finally:
        _allocate_through_dispatcher(False)
        library._destroy()


def can_fence(device: torch.device) -> bool:
    """Whether this release of PyTorch lets its allocations be replaced so."""
    try:
        with fenced_allocations(device) as bands:
            x = torch.empty_strided((2, 3), (1, 2), dtype=torch.float16, device=device)
            starts_as_nan = bool(x.isnan().all())
            copy = x.fill_(3).to(torch.float32)
        is_intact = bool(torch.cat(bands).eq(POISON).all())
        return starts_as_nan and is_intact and copy.sum().item() == 18
    except Exception:
        return False


def poison_free_memory(device: torch.device) -> None:
    """For PyTorch's other allocations. Its cache keeps blocks of up to 1 MiB apart."""
    if device.type == "cuda":
        sizes = [1 << 20] * 4 + [1 << 26]
        blocks = [torch.full((size,), POISON, dtype=torch.uint8, device=device) for size in sizes]
        blocks.clear()
