"""What the files of shapes and of kernel names share: lines, comments and limits."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from ..runtime.user_files import ContentError, place, quoted, read_text
from .console import note

MOST_LINES = 100_000
LONGEST_LINE = 100_000
STANDARD_INPUT = Path("-")
# A spreadsheet's errors, such as #REF! and #N/A, are no comments. It quotes one with a comma in it.
_COMMENT = re.compile(r'(?:^")?#(?!n/a|[a-z/0]+[!?]).*')
# Byte order marks stay inside files that were joined, and the others come from web pages.
_INVISIBLE = re.compile("[\ufeff\u200b\u2060]")
_ODD_SPACE = re.compile(r"[^\S\t ]")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the file into the message of a ContentError."""
    try:
        yield
    except ContentError as error:
        raise ValueError(error.within(name_of(path))) from None


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The number of each line that is not blank, and its text in lower case with no comment."""
    with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file:
        # Only a comment or a title can hold anything but ASCII.
        text = read_text(file, errors="replace").rstrip().lower()
    if "\0" in text:
        raise ContentError("it is not text; save a workbook as CSV")
    if text.count("\n") >= MOST_LINES:
        raise ContentError(f"it is over the limit of {MOST_LINES:,} lines")
    for number, line in enumerate(text.split("\n"), start=1):
        if len(line) > LONGEST_LINE:
            raise ContentError(f"it is over the limit of {LONGEST_LINE:,} characters", number)
        line = _COMMENT.sub("", _ODD_SPACE.sub(" ", _INVISIBLE.sub("", line)))
        if line.strip():
            yield number, line.strip(" ")


def note_title(path: Path, number: int, line: str) -> None:
    note(f"{place(name_of(path), number)}: taking {quoted(line)} for a title")
