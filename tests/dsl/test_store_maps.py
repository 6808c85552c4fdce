"""The tensor maps through which a ragged M is stored, against the driver's limits."""

import pytest

from torch_cutlass.catalog.epilogues.graph import STRIP_ROWS
from torch_cutlass.catalog.manifest import Manifest

staging = pytest.importorskip("torch_cutlass.dsl.epilogue.staging")
groups = pytest.importorskip("torch_cutlass.dsl.groups")

DATA, WIDTH, STRIDE = 1 << 20, 24, 40
HEIGHTS = [1, 15, 16, 17, 40, (1 << 30) - 1]


def window_of(arch):
    return staging.strip_window(next(iter(Manifest([arch], include=["dsl*_grouped_gemm_*_rc_*"]))))


@pytest.mark.parametrize("arch", [90, 100])
@pytest.mark.parametrize("height", HEIGHTS)
def test_a_map_is_one_that_the_driver_encodes(arch, height):
    """The limits of cuTensorMapEncodeTiled. Sizes and strides count 16-bit units."""
    address, sizes, strides = window_of(arch).map_of(DATA, WIDTH, height, STRIDE)
    assert address % 16 == 0
    assert all(0 < size <= 1 << 32 for size in sizes)
    assert all(2 * stride % 16 == 0 and 2 * stride < 1 << 40 for stride in strides)


@pytest.mark.parametrize("height", [height for height in HEIGHTS if height >= STRIP_ROWS])
def test_on_blackwell_a_map_spans_the_result_and_no_more(height):
    """TMA may touch a map's start, and its first 128 KiB if it spans them."""
    address, sizes, strides = window_of(100).map_of(DATA, WIDTH, height, STRIDE)
    rows = sum((size - 1) * stride for size, stride in zip(sizes[1:], strides, strict=True))
    assert (address, rows) == (DATA, (height - 1) * STRIDE)


@pytest.mark.parametrize("arch", [90, 100])
def test_a_strip_is_stored_up_to_the_end_of_its_group(monkeypatch, arch):
    monkeypatch.setattr(groups.ptx, "minimum", min)
    window, height = window_of(arch), 40
    address, (_, window_rows, slides), _ = window.map_of(DATA, WIDTH, height, STRIDE)
    first = (address - DATA) // (2 * STRIDE)
    for end in range(1, height + 1):
        for row in range(end + 2 * STRIP_ROWS):
            missing, slide = window.at(row, end)
            # A negative coordinate has the lanes store the strip.
            assert (slide < 0) == (arch == 100 and end < STRIP_ROWS)
            assert missing >= 0
            assert slide < slides
            stored = [first + slide + i for i in range(missing, window_rows)]
            assert stored == list(range(row, min(row + STRIP_ROWS, end)))
