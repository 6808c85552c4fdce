"""What the files of shapes and of kernel names share: lines, comments and limits."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from ...runtime.user_files import ContentError, place, quoted, read_text
from .console import note

MOST_LINES = 100_000
LONGEST_LINE = 100_000
MOST_TITLE_LINES = 100
AS_COMMENT = "a comment starts with #"
STANDARD_INPUT = Path("-")
# Spreadsheets quote a comment that has a comma. Their errors, such as #REF!, are not comments.
_COMMENT = re.compile(r'(?:^")?#(?!n/a|[a-z/0]+[!?])(.*)')
# Byte order marks inside concatenated files, and zero-width characters pasted from web pages.
_INVISIBLE = re.compile("[\ufeff\u200b\u2060]")
_ODD_SPACE = re.compile(r"[^\S\t ]")


class Line(NamedTuple):
    number: int
    # What comes before the #, and what after.
    text: str
    comment: str


class Titles(dict[int, str]):
    """The lines above a file's contents, by their numbers."""

    def add(self, line: Line) -> None:
        if len(self) == MOST_TITLE_LINES:
            cause = f"its title is over the limit of {MOST_TITLE_LINES} lines"
            raise ContentError(f"{cause}; {AS_COMMENT}", min(self))
        self[line.number] = line.text


@contextmanager
def reading(path: Path) -> Iterator[tuple[str, Titles]]:
    """The file's name, which goes into each ContentError, and its titles, noted at the end."""
    name, titles = "standard input" if path == STANDARD_INPUT else str(path), Titles()
    try:
        yield name, titles
    except ContentError as error:
        raise ValueError(error.within(name)) from None
    for number, text in titles.items():
        note(f"{place(name, number)}: taking {quoted(text)} for a title")


def read_lines(path: Path) -> Iterator[Line]:
    """The lines that are not blank, in lower case."""
    with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file:
        # All but comments and titles is ASCII, so bytes that do not decode lose nothing.
        text = read_text(file, errors="replace").rstrip().lower()
    if "\0" in text:
        raise ContentError("it is not text; save a workbook as CSV")
    if text.count("\n") >= MOST_LINES:
        raise ContentError(f"it is over the limit of {MOST_LINES:,} lines")
    lines = list(enumerate(text.split("\n"), start=1))
    for number, line in lines:
        if len(line) > LONGEST_LINE:
            raise ContentError(f"it is over the limit of {LONGEST_LINE:,} characters", number)
    for number, line in lines:
        if not (line.isascii() and line.isprintable()):
            line = _ODD_SPACE.sub(" ", _INVISIBLE.sub("", line))
        comment = ""
        if "#" in line and (found := _COMMENT.search(line)):
            line, comment = line[: found.start()], found[1]
        if line.strip() or comment:
            yield Line(number, line.strip(" ") if line.strip() else "", comment)
