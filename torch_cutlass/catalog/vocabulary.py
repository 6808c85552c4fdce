"""Every element type and layout that CUTLASS has a word for, and what becomes of each here."""

from dataclasses import dataclass

from .dtypes import DTYPES


@dataclass(frozen=True)
class ElementType:
    # CUTLASS's.
    name: str
    bits: int
    cpp: str

    @property
    def dtype(self) -> str | None:
        """Its name in a KernelSpec, or None if no kernel of ours has it."""
        name = _OUR_NAMES.get(self.name, self.name)
        return name if name in DTYPES else None


@dataclass(frozen=True)
class TensorLayout:
    name: str
    cpp: str
    rank: int
    # Elements of the second fastest axis that lie together.
    interleave: int = 1


_OUR_NAMES = {"cf32": "c64", "cf64": "c128", "ue8m0": "e8m0"}
_INTEGER_BITS = (2, 4, 8, 16, 32, 64)
_INTERLEAVES = (2, 32, 64)


def _integer(letter: str, bits: int) -> ElementType:
    stem = f"{'u' if letter == 'u' else ''}int{bits}"
    return ElementType(f"{letter}{bits}", bits, f"cutlass::{stem}b_t" if bits < 8 else f"{stem}_t")


def _complex(part: ElementType) -> ElementType:
    cpp = f"cutlass::{part.cpp}" if part.cpp.startswith(("int", "uint")) else part.cpp
    return ElementType(f"c{part.name}", 2 * part.bits, f"cutlass::complex<{cpp}>")


_INTEGERS = [_integer(letter, bits) for letter in "us" for bits in _INTEGER_BITS]
_FLOATS = [
    ElementType("f16", 16, "cutlass::half_t"),
    ElementType("bf16", 16, "cutlass::bfloat16_t"),
    ElementType("tf32", 32, "cutlass::tfloat32_t"),
    ElementType("f32", 32, "float"),
    ElementType("f64", 64, "double"),
]
_NARROW_BITS = {"e4m3": 8, "e5m2": 8, "ue8m0": 8, "ue4m3": 8, "e3m2": 6, "e2m3": 6, "e2m1": 4}

ELEMENT_TYPES: dict[str, ElementType] = {
    each.name: each
    for each in (
        ElementType("void", 0, "void"),
        ElementType("b1", 1, "cutlass::uint1b_t"),
        *_INTEGERS,
        *(ElementType(n, bits, f"cutlass::float_{n}_t") for n, bits in _NARROW_BITS.items()),
        # The format of these is a run-time argument.
        *(ElementType(f"f{n}", n, f"cutlass::type_erased_dynamic_float{n}_t") for n in (8, 6, 4)),
        *_FLOATS,
        *map(_complex, (*_FLOATS, *_INTEGERS)),
    )
}


def _layout(name: str, rank: int, template: str | None = None, interleave: int = 1) -> TensorLayout:
    cpp = f"{template}<{interleave}>" if template else name
    return TensorLayout(name, f"cutlass::layout::{cpp}", rank, interleave)


_MAJORS = ("ColumnMajor", "RowMajor")
_AXES = ("NWC", "NHWC", "NDHWC", "NCHW", "NGHWC", "KCS", "KCSR", "KCSRT")

TENSOR_LAYOUTS: dict[str, TensorLayout] = {
    each.name: each
    for each in (
        *(_layout(major, 2) for major in _MAJORS),
        *(
            _layout(f"{major}Interleaved{n}", 2, f"{major}Interleaved", n)
            for major in _MAJORS
            for n in _INTERLEAVES
        ),
        *(_layout(f"Tensor{axes}", len(axes)) for axes in _AXES),
        *(_layout(f"TensorNC{n}HW{n}", 4, "TensorNCxHWx", n) for n in (32, 64)),
        *(_layout(f"TensorC{n}RSK{n}", 4, "TensorCxRSKx", n) for n in (32, 64)),
    )
}
