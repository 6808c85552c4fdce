"""Reads files of problems: `M N K [dtype] [layout]` on each line."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path

from ..catalog.dtypes import BY_TORCH_NAME, DTYPES, RESULT_TYPES
from ..catalog.layouts import LAYOUTS

SIZES = ("m", "n", "k")
COLUMNS = (*SIZES, "dtype", "layout")
# A spreadsheet's errors, such as #REF! and #N/A, are no comments.
COMMENT = re.compile(r"#(?!n/a|[a-z/0]+[!?]).*")
DTYPE_SPELLINGS = {
    **{name: name for name in RESULT_TYPES},
    **{name: d.name for name, d in BY_TORCH_NAME.items() if d.name in RESULT_TYPES},
    **{f"fp{DTYPES[name].bits}": name for name in ("f16", "f32", "f64")},
}


@dataclass(frozen=True)
class Shape:
    m: int
    n: int
    k: int
    dtype: str = "bf16"
    layout: str = "rc"


def read_shapes(path: Path) -> list[Shape]:
    """The file's distinct problems. A header may name the columns, in any order."""
    columns: tuple[str, ...] = COLUMNS
    shapes = []
    for number, line in enumerate(_text(path).splitlines(), start=1):
        fields = _fields(line)
        try:
            if set(SIZES) <= set(fields):
                columns = _header(fields)
            elif fields:
                shapes.append(_shape(columns, fields))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not shapes:
        raise ValueError(f"{path} has no shapes; a line reads `M N K [dtype] [layout]`")
    return list(dict.fromkeys(shapes))


def _text(path: Path) -> str:
    data = path.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only a comment can hold anything but ASCII; elsewhere the replacement is refused.
    return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")


def _fields(line: str) -> list[str]:
    """A line has one kind of separator, so that `1,024 8 8` is refused and not misread."""
    content = COMMENT.sub("", line.lower()).strip(" ")
    # Tabs may also be mere spacing, and commas part of a number.
    has_spacing = re.search(r"\w +\w", content)
    for separator in ";" if has_spacing else ";\t,":
        if len(parts := content.split(separator)) >= len(SIZES):
            break
    else:
        parts = content.split()
    fields = [part.strip().strip('"') for part in parts]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _header(fields: list[str]) -> tuple[str, ...]:
    if not set(fields) <= set(COLUMNS) or len(set(fields)) < len(fields):
        raise ValueError(f"a header names each of {list(COLUMNS)} at most once, not {fields}")
    return tuple(fields)


def _shape(columns: tuple[str, ...], fields: list[str]) -> Shape:
    row = dict(zip(columns, fields, strict=False))
    if len(fields) > len(columns) or not set(SIZES) <= set(row):
        form = " ".join(name.upper() if name in SIZES else f"[{name}]" for name in columns)
        raise ValueError(f"expected `{form}`, not {fields}")
    for name in SIZES:
        if not re.fullmatch(r"[1-9][0-9]*", row[name]):
            raise ValueError(f"{name.upper()} must be a positive integer, not {row[name]!r}")
    dtype = (row.get("dtype") or Shape.dtype).removeprefix("torch.")
    layout = row.get("layout") or Shape.layout
    if dtype not in DTYPE_SPELLINGS:
        raise ValueError(f"dtype must be one of {list(RESULT_TYPES)}, not {dtype!r}")
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {list(LAYOUTS)}, not {layout!r}")
    return Shape(int(row["m"]), int(row["n"]), int(row["k"]), DTYPE_SPELLINGS[dtype], layout)
