"""Reads files of problems: `M N K [dtype] [layout]` on each line."""

import csv
import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path

from ..catalog.dtypes import BY_TORCH_NAME, DTYPES, RESULT_TYPES
from ..catalog.layouts import LAYOUTS
from ..runtime.user_files import ContentError, quoted
from .parsing.lines import AS_COMMENT, Line, Titles, read_lines, reading

Columns = tuple[str, ...]

SIZES = ("m", "n", "k")
COLUMNS: Columns = (*SIZES, "dtype", "layout")
# Columns that are ignored. Any other is refused: it might change the problem, as `batch` would.
LABELS = ("name", "model", "layer", "description", "note", "notes", "comment", "remarks")
SEPARATORS = ";|\t,"
# A matrix has at most 2 to this power of elements.
ELEMENT_BITS = 40
DTYPE_SPELLINGS = {
    **{name: name for name in RESULT_TYPES},
    **{name: d.name for name, d in BY_TORCH_NAME.items() if d.name in RESULT_TYPES},
    **{f"fp{DTYPES[name].bits}": name for name in ("f16", "f32", "f64")},
}
# pandas writes 4096.0 in a column that has gaps. 4.000 is refused: it may mean four thousand.
_SIZE = re.compile(r"[1-9][0-9]*(\.00?)?|[1-9](\.[0-9]+)?e\+?[0-9]{1,2}")
_CONTENT = re.compile(r"[^\W_]|#")
_SIZE_WORD = re.compile(r"(?<![^\W_])(?:[mnk](?:x?[mnk]){2}|[mnk])(?![^\W_])")
# What explains one column, as in `K (hidden size)` or `M=tokens`.
_GLOSS = re.compile(r"(?<=\b[mnk])(?: ?\([^()]{0,99}\)| ?= ?\w+)")


@dataclass(frozen=True)
class Shape:
    m: int
    n: int
    k: int
    dtype: str = "bf16"
    layout: str = "rc"


def read_shapes(path: Path) -> list[Shape]:
    """The file's distinct problems. A header, even after a #, may name the columns in any order."""
    columns, has_header = COLUMNS, False
    # The comments since the last row or header that mention M, N and K.
    comments: list[Line] = []
    shapes: list[Shape] = []
    with reading(path) as (_, titles):
        for line in read_lines(path):
            comments += [line] if _names_all_sizes(line.comment) else []
            if not _CONTENT.search(line.text):
                continue  # An empty row of a spreadsheet, or a horizontal rule.
            try:
                fields = _fields(line.text, columns)
                if set(SIZES) <= set(fields):
                    columns, has_header, comments = _header(fields), True, []
                    continue
                if not has_header and (named := _columns_named_by(comments, line.text)):
                    columns, fields = named, _fields(line.text, named)
                if not (has_header or shapes):
                    if _is_title(line.text, fields):
                        titles.add(line)
                        continue
                    _refuse_unknown_header(titles, line.text, columns)
                _refuse_other_orders(comments, columns, len(fields))
                shapes.append(_shape(columns, fields))
                comments = []
            except ContentError as error:
                raise ContentError(str(error), error.line or line.number) from None
        if not shapes:
            cause = "it has no shapes; a line reads `M N K [dtype] [layout]`"
            raise ContentError(cause, None if has_header else min(titles, default=None))
    return list(dict.fromkeys(shapes))


def _fields(line: str, header: Columns) -> list[str]:
    """A line has one kind of separator, so that `1,024 8 8` is refused and not misread."""
    # Tabs may also be mere spacing, and commas part of a number.
    has_spacing = re.search(r"\w +\w", line) and not set(header) & {*LABELS, ""}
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
    """A title has words, and too few numbers to be a row with one size mistyped."""
    numbers = sum(bool(re.fullmatch(r"[\d.,]+", field)) for field in fields)
    starts_with_word = bool(re.match(r"[^\w#]*[^\W\d]", line))
    return numbers < 2 and (starts_with_word or any(x.isalpha() for x in line.split() if x[2:]))


def _sizes_in(text: str) -> Columns:
    """M, N and K in the order that `text` mentions them, as in `dim_k` or `KxMxN`."""
    return tuple(x for word in _SIZE_WORD.findall(text) for x in word if x != "x")


def _names_all_sizes(comment: str) -> bool:
    """Whether it mentions each of M, N and K, and few enough times to be a list of columns."""
    most = 2 * len(SIZES)
    words = [found[0] for found in islice(_SIZE_WORD.finditer(comment), most + 1)]
    return len(words) <= most and set(SIZES) <= set("".join(words))


def _columns_named_by(comments: list[Line], row: str) -> Columns | None:
    """The columns of the last comment that is only a header, as `numpy.savetxt` writes it."""
    for line in reversed(comments):
        fields = _fields(re.sub(r'[][#"]', "", line.comment).strip(" "), COLUMNS)
        if not line.text and set(SIZES) <= set(fields):
            with suppress(ContentError):
                columns = _header(fields)
                # `# M N K` also heads rows that have a dtype, and `# model M N K` may be prose.
                is_usual = _order(columns) == SIZES and _is_usual(row)
                return COLUMNS if is_usual else columns
    return None


def _is_usual(row: str) -> bool:
    with suppress(ContentError):
        return bool(_shape(COLUMNS, _fields(row, COLUMNS)))
    return False


def _order(columns: Columns) -> Columns:
    return tuple(name for name in columns if name in SIZES)


def _refuse_other_orders(comments: list[Line], columns: Columns, width: int) -> None:
    """Refuses a comment such as `sizes: K x M x N` that disagrees with `columns`. Prose passes."""
    order = _order(columns)
    for line in comments:
        if (sizes := _sizes_in(line.comment)) == order:
            continue
        words = re.findall(r"\w+", _GLOSS.sub(" ", line.comment))
        letters = "".join("".join(_sizes_in(word)) or " " for word in words if word != "x")
        listed = {tuple(run) for run in letters.split() if sorted(run) == sorted(SIZES)}
        is_as_wide = width in (len(words), len(_fields(line.comment.strip(" "), LABELS)))
        if is_as_wide and len(sizes) == len(SIZES):
            listed.add(sizes)
        if listed - {order}:
            raise ContentError(
                f"the comment {quoted(line.comment.strip())} seems to order the columns otherwise "
                f"than {' '.join(order).upper()}; make it a header such as `K M N`, or put a "
                "header below it",
                line.number,
            )


def _refuse_unknown_header(titles: Titles, first_row: str, columns: Columns) -> None:
    """Refuses a title that looks like a header: skipping it might swap the sizes."""
    for number, line in titles.items():
        sizes = _sizes_in(line)
        is_tabular = any(line.strip(x).count(x) >= 2 and x in first_row for x in SEPARATORS)
        if sizes != _order(columns) and (sizes or is_tabular):
            cause = f"a header names the columns M, N and K, not {quoted(line)}; {AS_COMMENT}"
            raise ContentError(cause, number)


def _header(fields: list[str]) -> Columns:
    # pandas numbers the rows in a first column with no name.
    names = fields if fields[0] else fields[1:]
    known = (*COLUMNS, *LABELS)
    for name in names:
        if name not in known or names.count(name) > 1:
            raise ContentError(
                f"the column {quoted(name)} is {'repeated' if name in known else 'unknown'}; "
                f"a header names each of {', '.join(known)} at most once, and {AS_COMMENT}"
            )
    return tuple(fields)


def _shape(columns: Columns, fields: list[str]) -> Shape:
    row = dict(zip(columns, fields, strict=False))
    if len(fields) > len(columns) or not set(SIZES) <= set(row):
        form = " ".join(name.upper() if name in SIZES else f"[{name}]" for name in columns)
        raise ContentError(f"expected `{form}`, not {quoted(fields)}; {AS_COMMENT}")
    if {"total", "sum"} & {row.get(label) for label in (*LABELS, "")}:
        raise ContentError(f"a row of totals is no problem to time; {AS_COMMENT}")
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
    if _SIZE.fullmatch(text):
        size = Decimal(text)
        # NumPy's 4.096e+03 has all its digits. A spreadsheet's 2.87E+04 has too few to be exact.
        if size == size.to_integral_value() and int(size.as_tuple().exponent) <= 0:
            # A larger one is over the limit anyway, and slow to convert.
            return int(min(size, Decimal(2 << ELEMENT_BITS)))
    raise ContentError(
        f"{name.upper()} must be a positive integer, not {quoted(text)}; write digits alone"
    )
