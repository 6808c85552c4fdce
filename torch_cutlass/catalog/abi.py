"""The argument structs and constants of the C headers, which also document them.

Names lose their prefix: `struct TcGemmArgs` is the ctypes Structure `GemmArgs`, with its `kKind` as
`KIND`, and `TC_TILE_ROW` is the int `TILE_ROW`. The reader takes only the plain C of these headers:
integer macros, enums, and structs of numbers, pointers, earlier structs and arrays, which may
derive from an earlier one.
"""

import re
from ctypes import Structure, c_double, c_int32, c_int64, c_uint32, c_void_p, sizeof
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries csrc inside the package; a checkout has it beside.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
HEADERS = (
    "abi.h",
    "kernels/blas3_abi.h",
    "kernels/conv/arguments.h",
    "kernels/heads_abi.h",
    "kernels/sparse_abi.h",
    "launcher/support_abi.h",
    "launcher/trace_abi.h",
)
_NUMBERS = {"int32_t": c_int32, "uint32_t": c_uint32, "int64_t": c_int64, "double": c_double}

STRUCTS: dict[str, type[Structure]] = {}
CONSTANTS: dict[str, int] = {}


def _integer(text: str) -> int:
    return CONSTANTS[text[3:]] if text.startswith("TC_") else int(text)


def _struct(name: str, base: Any, body: str) -> type[Structure]:
    members: dict[str, Any] = {"_fields_": []}
    if base:
        members = {"_fields_": [*base._fields_], "KIND": base.KIND}
    for declaration in body.split(";")[:-1]:
        kind, *declarators = declaration.replace(",", " ").split()
        if kind == "static":
            members["KIND"] = _integer(declarators[-1])
            continue
        element: Any = c_void_p if kind[-1] == "*" else _NUMBERS.get(kind) or STRUCTS[kind[2:]]
        for field, _, length in (each.removesuffix("]").partition("[") for each in declarators):
            members["_fields_"].append((field, element * _integer(length) if length else element))
    return type(name, (Structure,), members)


def _read(header: str) -> None:
    text = re.sub(r"//.*", "", (CSRC / header).read_text(encoding="utf-8"))
    CONSTANTS.update((name, int(x)) for name, x in re.findall(r"#define TC_(\w+) (\d+)\n", text))
    declarations = re.findall(r"\n(enum|struct) Tc(\w+)(?: : Tc(\w+))? \{([^}]*)\}", text)
    for keyword, name, base, body in declarations:
        if keyword == "struct":
            STRUCTS[name] = _struct(name, base and STRUCTS[base], body)
            continue
        value = -1
        for constant, given in re.findall(r"TC_(\w+)(?: = ([^,\s]+))?", body):
            CONSTANTS[constant] = value = _integer(given) if given else value + 1


for _header in HEADERS:
    _read(_header)
_DECLARED: dict[str, Any] = {**STRUCTS, **CONSTANTS}

VERSION = CONSTANTS["ABI_VERSION"]
GROUP_ENTRY_BYTES = sizeof(STRUCTS["GroupEntry"])
# The limits of launcher/route.cu and launcher/quantize_rows.cuh.
MAX_GROUPS = 1024
MAX_WHOLE_ROW_BYTES = 128 << 10


def __getattr__(name: str) -> Any:
    if name not in _DECLARED:
        raise AttributeError(f"no header of {HEADERS} declares Tc{name} or TC_{name}")
    return _DECLARED[name]
