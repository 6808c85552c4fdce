"""Reads files of problems: `M N K [dtype] [layout]` on each line."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

from ..catalog.dtypes import BY_TORCH_NAME, DTYPES, RESULT_TYPES
from ..catalog.layouts import LAYOUTS
from ..runtime.user_files import ContentError, quoted
from .lines import naming, note_title, read_lines

SIZES = ("m", "n", "k")
COLUMNS = (*SIZES, "dtype", "layout")
# Columns for people to read. Any other might change the problem, as `batch` would.
LABELS = ("name", "model", "layer", "description", "note", "notes", "comment", "remarks")
SEPARATORS = ";|\t,"
# A matrix has at most 2 to this power of elements.
ELEMENT_BITS = 40
DTYPE_SPELLINGS = {
    **{name: name for name in RESULT_TYPES},
    **{name: d.name for name, d in BY_TORCH_NAME.items() if d.name in RESULT_TYPES},
    **{f"fp{DTYPES[name].bits}": name for name in ("f16", "f32", "f64")},
}
# Programs write 4096.0 in a column that has gaps, whereas 4.000 may be four thousand.
_SIZE = re.compile(r"([1-9][0-9]*)(?:\.00?)?")
# As NumPy writes it. A spreadsheet's 2.87E+04 has too few digits to be exact.
_SCIENTIFIC = re.compile(r"([1-9])(?:\.([0-9]+))?e\+?([0-9]{1,2})")
_AS_COMMENT = "a comment starts with #"


@dataclass(frozen=True)
class Shape:
    m: int
    n: int
    k: int
    dtype: str = "bf16"
    layout: str = "rc"


def read_shapes(path: Path) -> list[Shape]:
    """The file's distinct problems. A header may name the columns, in any order."""
    header: tuple[str, ...] | None = None
    titles: dict[int, str] = {}
    shapes: list[Shape] = []
    with naming(path):
        for number, line in read_lines(path):
            if not re.search(r"[^\W_]|#", line):
                continue  # An empty row of a spreadsheet, or a rule.
            try:
                fields = _fields(line, header)
                if set(SIZES) <= set(fields):
                    header = _header(fields)
                elif not (header or shapes) and _is_title(line, fields):
                    titles[number] = line
                else:
                    if not (header or shapes):
                        _refuse_unknown_header(titles, line)
                    shapes.append(_shape(header or COLUMNS, fields))
            except ContentError as error:
                raise ContentError(str(error), error.line or number) from None
        if not shapes:
            cause = "it has no shapes; a line reads `M N K [dtype] [layout]`"
            raise ContentError(cause, None if header else min(titles, default=None))
    for number, line in titles.items():
        note_title(path, number, line)
    return list(dict.fromkeys(shapes))


def _fields(line: str, header: tuple[str, ...] | None) -> list[str]:
    """A line has one kind of separator, so that `1,024 8 8` is refused and not misread."""
    # Tabs may also be mere spacing, and commas part of a number.
    has_spacing = re.search(r"\w +\w", line) and not set(header or ()) & {*LABELS, ""}
    for separator in ";|" if has_spacing else SEPARATORS:
        if len(parts := _split(line, separator)) >= len(SIZES):
            break
    else:
        parts = _split(line.replace("\t", " "), " ")
    fields = [part.strip().strip('"') for part in parts]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _split(line: str, separator: str) -> list[str]:
    # A Markdown table has a bar at the start of each row.
    line = line.removeprefix("|")
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _is_title(line: str, fields: list[str]) -> bool:
    """It has words, and could not be a row with one size mistyped."""
    numbers = sum(bool(re.fullmatch(r"[\d.,]+", field)) for field in fields)
    starts_with_word = bool(re.match(r"[^\w#]*[^\W\d]", line))
    return numbers < 2 and (starts_with_word or any(x.isalpha() for x in line.split() if x[2:]))


def _refuse_unknown_header(titles: dict[int, str], first_row: str) -> None:
    """Passing over a header might swap the sizes."""
    for number, line in titles.items():
        sizes = tuple(re.findall(r"(?<![^\W_])[mnk](?![^\W_])", line))
        is_tabular = any(line.strip(x).count(x) >= 2 and x in first_row for x in SEPARATORS)
        if sizes != SIZES and (sizes or is_tabular):
            cause = f"a header names the columns M, N and K, not {quoted(line)}; {_AS_COMMENT}"
            raise ContentError(cause, number)


def _header(fields: list[str]) -> tuple[str, ...]:
    # pandas numbers the rows in a first column with no name.
    names = fields if fields[0] else fields[1:]
    known = (*COLUMNS, *LABELS)
    for name in names:
        if name not in known or names.count(name) > 1:
            raise ContentError(
                f"the column {quoted(name)} is {'repeated' if name in known else 'unknown'}; "
                f"a header names each of {', '.join(known)} at most once, and {_AS_COMMENT}"
            )
    return tuple(fields)


def _shape(columns: tuple[str, ...], fields: list[str]) -> Shape:
    row = dict(zip(columns, fields, strict=False))
    if len(fields) > len(columns) or not set(SIZES) <= set(row):
        form = " ".join(name.upper() if name in SIZES else f"[{name}]" for name in columns)
        raise ContentError(f"expected `{form}`, not {quoted(fields)}; {_AS_COMMENT}")
    if {"total", "sum"} & {row.get(label) for label in (*LABELS, "")}:
        raise ContentError(f"a row of totals is no problem to time; {_AS_COMMENT}")
    m, n, k = (_size(name, row[name]) for name in SIZES)
    if max(m * k, k * n, m * n) > 1 << ELEMENT_BITS:
        raise ContentError(f"a matrix is over the limit of 2^{ELEMENT_BITS} elements")
    dtype = (row.get("dtype") or Shape.dtype).removeprefix("torch.")
    layout = row.get("layout") or Shape.layout
    if dtype not in DTYPE_SPELLINGS:
        raise ContentError(f"dtype must be one of {list(RESULT_TYPES)}, not {quoted(dtype)}")
    if layout not in LAYOUTS:
        raise ContentError(f"layout must be one of {list(LAYOUTS)}, not {quoted(layout)}")
    return Shape(m, n, k, DTYPE_SPELLINGS[dtype], layout)


def _size(name: str, text: str) -> int:
    if found := _SCIENTIFIC.fullmatch(text):
        digits, length = found[1] + (found[2] or ""), int(found[3]) + 1
        if len(digits.rstrip("0")) <= length <= len(digits):
            return int(digits[:length])
    if not (found := _SIZE.fullmatch(text)):
        raise ContentError(
            f"{name.upper()} must be a positive integer, not {quoted(text)}; write digits alone"
        )
    # Further digits are over the limit anyway, and slow to convert.
    return int(found[1][:ELEMENT_BITS])
