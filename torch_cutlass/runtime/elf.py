"""Reads what must be known of a shared library before it is loaded."""

import os
import struct
from pathlib import Path
from typing import BinaryIO

# The magic number, and where the section table starts, the size of its entries and their count.
_HEADER = struct.Struct("<4s36xQ10xHH")
# Its type, offset and size, and the section that holds its strings.
_SECTION = struct.Struct("<4xI16xQQI20x")
# Its tag and value.
_DYNAMIC_ENTRY = struct.Struct("<qQ")
_DYNAMIC_SECTION = 6
_NEEDED = 1


def needed_libraries(path: Path) -> list[str]:
    """Raises OSError unless the file is whole: the loader dies of SIGBUS on one cut short."""
    with path.open("rb") as file:
        header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        magic, table, entry_bytes, entries = _HEADER.unpack(header)
        if magic != b"\x7fELF":
            raise OSError("it is not a shared library")
        try:
            return _needed(file, _read(file, table, entry_bytes * entries))
        except (struct.error, IndexError):
            raise OSError("it is damaged") from None


def _needed(file: BinaryIO, table: bytes) -> list[str]:
    sections = list(_SECTION.iter_unpack(table))
    for kind, offset, size, link in sections:
        if kind == _DYNAMIC_SECTION:
            strings = _read(file, *sections[link][1:3])
            entries = _DYNAMIC_ENTRY.iter_unpack(_read(file, offset, size))
            names = (strings[at:].partition(b"\0")[0] for tag, at in entries if tag == _NEEDED)
            return [name.decode(errors="replace") for name in names]
    return []


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    if offset + size > file.seek(0, os.SEEK_END):
        raise OSError("it is cut short")
    file.seek(offset)
    return file.read(size)
