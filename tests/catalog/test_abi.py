"""What `catalog.abi` reads from the headers, against the C++ compiler."""

import ctypes
import re

from torch_cutlass.catalog import abi
from torch_cutlass.catalog.dtypes import DTYPES
from torch_cutlass.catalog.epilogues.activations import CODES
from torch_cutlass.codegen.toolchain import host_compiler, run

NUMBERS = {getattr(ctypes, f"c_{name}"): f"{name}_t" for name in ("int32", "uint32", "int64")}


def c_type(kind):
    if issubclass(kind, ctypes.Structure):
        return f"Tc{kind.__name__}"
    if issubclass(kind, ctypes.Array):
        return f"{c_type(kind._type_)}[{kind._length_}]"
    return {**NUMBERS, ctypes.c_double: "double"}[kind]


def facts_of(name, struct):
    yield f"sizeof(Tc{name}) == {ctypes.sizeof(struct)}"
    if name.endswith("Args"):
        yield f"Tc{name}::kKind == {struct.KIND}"
    for field, kind in struct._fields_:
        yield f"offsetof(Tc{name}, {field}) == {getattr(struct, field).offset}"
        if kind is ctypes.c_void_p:
            yield f"std::is_pointer_v<decltype(Tc{name}::{field})>"
        else:
            yield f"std::is_same_v<decltype(Tc{name}::{field}), {c_type(kind)}>"


def test_python_and_the_compiler_agree(tmp_path):
    facts = [f"TC_{name} == {value}" for name, value in abi.CONSTANTS.items()]
    facts += [fact for name, struct in abi.STRUCTS.items() for fact in facts_of(name, struct)]
    lines = [f'#include "{header}"' for header in ("cstddef", "type_traits", *abi.HEADERS)]
    source = tmp_path / "facts.cpp"
    source.write_text("\n".join(lines + [f'static_assert({fact}, "{fact}");' for fact in facts]))
    # GCC and Clang have `offsetof` for a derived struct too.
    flags = ["-std=c++17", "-fsyntax-only", "-Wno-invalid-offsetof", f"-I{abi.CSRC}"]
    assert run([host_compiler().path, *flags, source]) == ""


def test_every_struct_in_csrc_is_read():
    sources = [path.read_text() for path in abi.CSRC.rglob("*") if path.is_file()]
    assert set(re.findall(r"struct Tc(\w+)", "".join(sources))) == set(abi.STRUCTS)


def test_the_catalogs_codes_are_the_headers():
    for dtype in DTYPES.values():
        assert dtype.code == getattr(abi, dtype.storage.name.upper())
    assert (CODES[None], CODES["relu"]) == (abi.IDENTITY, abi.RELU)
