"""Our tables of types and layouts, against those of CUTLASS's own generator."""

import pytest

from torch_cutlass.catalog.dtypes import DTYPES
from torch_cutlass.catalog.layouts import CPP_LAYOUTS

library = pytest.importorskip("cutlass_library.library")

# TF32 lives in floats, and a pair of FP4 values in a byte.
THEIR_NAMES = {"c64": "cf32", "c128": "cf64", "e8m0": "ue8m0", "tf32": "f32", "e2m1x2": "u8"}


def test_every_type_has_cutlasss_width_and_spelling():
    for name, ours in DTYPES.items():
        theirs = library.DataType[THEIR_NAMES.get(name, name)]
        assert (ours.bits, ours.cpp) == (library.DataTypeSize[theirs], library.DataTypeTag[theirs])


def test_every_layout_has_cutlasss_spelling():
    theirs = {"r": library.LayoutType.RowMajor, "c": library.LayoutType.ColumnMajor}
    assert {letter: library.LayoutTag[each] for letter, each in theirs.items()} == CPP_LAYOUTS
