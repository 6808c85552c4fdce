"""Our tables of types and layouts, against those of CUTLASS's own generator."""

import pytest

from torch_cutlass.catalog.dtypes import DTYPES
from torch_cutlass.catalog.layouts import CPP_LAYOUTS
from torch_cutlass.catalog.vocabulary import ELEMENT_TYPES, TENSOR_LAYOUTS

library = pytest.importorskip("cutlass_library.library")


def test_every_type_has_cutlasss_width_and_spelling():
    theirs = {
        each.name: (library.DataTypeSize[each], library.DataTypeTag[each])
        for each in library.DataType
        if each is not library.DataType.invalid
    }
    # The generator's table counts one part of this type, and both of every other complex one.
    theirs["ctf32"] = (64, theirs["ctf32"][1])
    assert {name: (each.bits, each.cpp) for name, each in ELEMENT_TYPES.items()} == theirs


def test_every_layout_has_cutlasss_spelling():
    theirs = {each.name: library.LayoutTag[each] for each in library.LayoutType}
    assert {name: each.cpp for name, each in TENSOR_LAYOUTS.items()} == theirs
    assert set(CPP_LAYOUTS.values()) <= set(theirs.values())


def test_the_types_of_our_kernels_are_in_the_vocabulary():
    ours = {each.dtype: each.bits for each in ELEMENT_TYPES.values() if each.dtype}
    # A pair of FP4 values is only a way to store them.
    assert ours == {name: dtype.bits for name, dtype in DTYPES.items() if name != "e2m1x2"}
