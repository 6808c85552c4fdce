"""Finds and opens the shared libraries that a build makes."""

import os
import struct
from ctypes import CDLL
from functools import cache
from pathlib import Path

REBUILD = "run `torch-cutlass build`"
# The magic number, and where the section table starts, the size of its entries and their count.
_ELF_HEADER = struct.Struct("<4s36xQ10xHH")


class LibraryError(RuntimeError):
    """The launcher or a pack cannot be used. The message says why, and what to do."""


def library_folder() -> Path:
    setting = os.environ.get("TORCH_CUTLASS_LIB_DIR")
    return Path(setting).absolute() if setting else _default_folder()


@cache
def _default_folder() -> Path:
    return Path(__file__).resolve().parents[1] / "_lib"


def open_library(path: Path) -> CDLL:
    try:
        _check_whole(path)
        return CDLL(str(path))
    except OSError as error:
        raise LibraryError(f"cannot load {path}: {error.strerror or error}; {REBUILD}") from None


def _check_whole(path: Path) -> None:
    """The dynamic loader dies of SIGBUS on a library that is cut short."""
    with path.open("rb") as file:
        header = file.read(_ELF_HEADER.size).ljust(_ELF_HEADER.size, b"\0")
    magic, table, entry_bytes, entries = _ELF_HEADER.unpack(header)
    if magic != b"\x7fELF":
        raise OSError("it is not a shared library")
    if path.stat().st_size < table + entry_bytes * entries:
        raise OSError("it is cut short")
