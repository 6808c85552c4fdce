"""Names a build by the contents of its libraries."""

import struct
from collections.abc import Iterator
from ctypes import CDLL, Structure, byref, c_char_p, c_void_p, cast, string_at
from functools import cache
from hashlib import sha256
from os import fsdecode
from pathlib import Path

from . import packs
from .launcher import installed_launcher
from .libraries import REBUILD, LibraryError

# Where the table of segments starts, the size of its entries and their count.
_ELF_HEADER = struct.Struct("<32xQ14xHH")
# Its type, address, size and alignment.
_SEGMENT = struct.Struct("<I12xQ8xQ8xQ")
# The sizes of its owner's name and of its contents, and its type.
_NOTE = struct.Struct("<III")
_NOTES_SEGMENT = 4
_BUILD_ID_NOTE = (b"GNU\0", 3)
_DIGITS = 20


class _Place(Structure):
    """Dl_info of dlfcn.h."""

    _fields_ = (("file", c_char_p), ("base", c_void_p), ("name", c_char_p), ("symbol", c_void_p))


def build_of(kernel: str) -> str:
    """Of the pack that holds a loaded kernel, and of the launcher."""
    pack = identity(packs.library_of(kernel), "tc_pack_manifest")
    return f"{pack}-{identity(installed_launcher().library, 'tc_abi_version')}"


@cache
def identity(library: CDLL, symbol: str) -> str:
    """The hash that the linker took of the library, which exports `symbol`.

    It is read from memory, since a rebuild may have replaced the file.
    """
    place = _Place()
    CDLL(None).dladdr(cast(library[symbol], c_void_p), byref(place))
    for kind, contents in _notes(place.base):
        if kind == _BUILD_ID_NOTE:
            return contents.hex()[:_DIGITS]
    # Not every linker takes one unasked.
    path = Path(fsdecode(place.file))
    try:
        return sha256(path.read_bytes()).hexdigest()[:_DIGITS]
    except OSError as error:
        raise LibraryError(f"cannot read {path}: {error.strerror}; {REBUILD}") from None


def _notes(base: int) -> Iterator[tuple[tuple[bytes, int], bytes]]:
    table, entry_bytes, entries = _ELF_HEADER.unpack(string_at(base, _ELF_HEADER.size))
    for entry in range(base + table, base + table + entries * entry_bytes, entry_bytes):
        segment, address, size, alignment = _SEGMENT.unpack(string_at(entry, _SEGMENT.size))
        notes = string_at(base + address, size) if segment == _NOTES_SEGMENT else b""
        step = max(alignment, 4)
        while len(notes) >= _NOTE.size:
            name_bytes, content_bytes, kind = _NOTE.unpack_from(notes)
            name_end = _NOTE.size + name_bytes
            start = name_end + -name_end % step
            end = start + content_bytes
            yield (notes[_NOTE.size : name_end], kind), notes[start:end]
            notes = notes[end + -end % step :]
