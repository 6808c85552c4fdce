"""Reads a shared library's ELF sections, before it is loaded."""

import os
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

# Elf64_Ehdr: the magic number, e_shoff, e_shentsize and e_shnum.
_HEADER = struct.Struct("<4s36xQ10xHH")
# Elf64_Shdr: sh_type, sh_offset, sh_size and sh_link.
_SECTION = struct.Struct("<4xI16xQQI20x")
_SHT_DYNAMIC, _SHT_NOTE = 6, 7
# Bytes 8 to 16 of a note, its type and owner, for NT_GNU_BUILD_ID. The ID follows.
_BUILD_ID_NOTE = b"\3\0\0\0GNU\0"


class Elf(NamedTuple):
    # The dynamic string table: the names of symbols, and of the libraries that this one needs.
    names: list[bytes]
    # The linker's hash of the contents. Empty if the linker took none.
    build_id: bytes


def read_elf(path: Path) -> Elf:
    """Raises OSError unless the file is whole: the loader dies of SIGBUS on one cut short."""
    names, build_id = [], b""
    with path.open("rb") as file:
        header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        magic, table, entry_bytes, entries = _HEADER.unpack(header)
        if magic != b"\x7fELF":
            raise OSError("it is not a shared library")
        try:
            sections = list(_SECTION.iter_unpack(_read(file, table, entry_bytes * entries)))
            for kind, offset, size, link in sections:
                if kind == _SHT_DYNAMIC:
                    names = _read(file, *sections[link][1:3]).split(b"\0")
                elif kind == _SHT_NOTE and _read(file, offset + 8, 8) == _BUILD_ID_NOTE:
                    build_id = _read(file, offset, size)[16:]
        except (struct.error, IndexError):
            raise OSError("it is damaged") from None
    return Elf(names, build_id)


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    if offset + size > file.seek(0, os.SEEK_END):
        raise OSError("it is cut short")
    file.seek(offset)
    return file.read(size)
