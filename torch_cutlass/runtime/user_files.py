"""Reads and replaces files that people may have written, whichever editor they used."""

import io
import json
import os
import shutil
from pathlib import Path
from typing import BinaryIO

MOST_BYTES = 32 << 20
_QUOTED_CHARACTERS = 120


class ContentError(ValueError):
    """What is wrong with a file, and on which line if one is to blame."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line

    def within(self, path: Path | str) -> str:
        return f"{place(path, self.line)}: {self}"


def place(path: Path | str, line: int | None = None) -> str:
    """The path and line for a message, with any newline in the path escaped."""
    name = str(path) if str(path).isprintable() else repr(str(path))
    return f"{name}, line {line}" if line else name


def quoted(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}..."


def read_text(file: BinaryIO, errors: str = "strict") -> str:
    """From UTF-8, UTF-16 or UTF-32, with every kind of line end as a newline."""
    data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ContentError(f"it is over the limit of {MOST_BYTES >> 20} MiB")
    encoding = json.detect_encoding(data)
    try:
        return io.StringIO(data.decode(encoding, errors), newline=None).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ContentError("it is not Unicode text; save it as UTF-8", line) from None


def replace_text(path: Path, text: str) -> None:
    """Replaces the file atomically. Its permissions, and symbolic links to it, stay."""
    data, path = text.encode(), path.resolve()
    if len(data) > MOST_BYTES:
        raise OSError(f"it would be over the limit of {MOST_BYTES >> 20} MiB")
    if exists := path.exists():
        # Renaming alone would also replace a file that its owner has made read-only.
        path.open("ab").close()
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if exists:
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
