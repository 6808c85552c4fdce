"""Finds and opens the shared libraries that a build makes."""

from array import array
from collections.abc import Sequence
from ctypes import CDLL, CFUNCTYPE, Array
from hashlib import sha256
from pathlib import Path
from typing import Any

from ..host.environment import path_setting
from ..host.packages import DSL_LIBRARIES, SHARED_DSL_RUNTIME, dsl_library, pip_install
from .elf import read_elf

REBUILD = "run `torch-cutlass build`"
# A plain build would leave an extra pack, or one that is built on request, as it is.
REPLACE = f"delete it, and {REBUILD} for its kernels"
_DEFAULT_FOLDER = Path(__file__).resolve().parents[1] / "_lib"

# The device and inode of each file that has been opened at a path.
_opened: dict[Path, list[tuple[int, int]]] = {}


class LibraryError(RuntimeError):
    """The launcher or a pack cannot be used. The message says why, and what to do."""


class Library(CDLL):
    def __init__(self, path: Path) -> None:
        elf = read_elf(path)
        # A hash of the contents. It is taken now, since a rebuild may replace the file.
        self.identity = (elf.build_id or sha256(path.read_bytes()).digest()).hex()[:20]
        # Whether it takes the DSL's run-time library from NVIDIA's package.
        self.shares_dsl_runtime = SHARED_DSL_RUNTIME.encode() in elf.names
        if self.shares_dsl_runtime:
            _load_dsl_runtime(path)
        super().__init__(_loader_name(path))

    def constant(self, symbol: str, result: type) -> Any:
        """What the function of that name returns. None if the library lacks it."""
        return CFUNCTYPE(result)((symbol, self))() if hasattr(self, symbol) else None


def library_folder() -> Path:
    setting = path_setting("TORCH_CUTLASS_LIB_DIR")
    return setting.absolute() if setting else _DEFAULT_FOLDER


def open_library(path: Path, remedy: str = REBUILD) -> Library:
    try:
        return Library(path)
    except OSError as error:
        raise LibraryError(f"cannot load {path}: {_cause(error, path)}; {remedy}") from None


def _loader_name(path: Path) -> str:
    """dlopen caches by name, so each rebuilt file at a path gets one more `./` in its name."""
    status = path.stat()
    files = _opened.setdefault(path, [])
    if (file := (status.st_dev, status.st_ino)) not in files:
        files.append(file)
    return f"{path.parent}/{'./' * files.index(file)}{path.name}"


def _load_dsl_runtime(pack: Path) -> None:
    """Preloads it from NVIDIA's package, or else from the loader's search path."""
    library = dsl_library(SHARED_DSL_RUNTIME)
    try:
        if library:
            read_elf(library)
        CDLL(str(library or SHARED_DSL_RUNTIME))
    except OSError as error:
        state = "which is not installed"
        remedy = pip_install(DSL_LIBRARIES)
        if library:
            state = f"and {library} cannot be loaded: {_cause(error, library)}"
            remedy = pip_install("--force-reinstall", "--no-deps", DSL_LIBRARIES)
        message = f"{pack} needs NVIDIA's {SHARED_DSL_RUNTIME}, {state}; {remedy}"
        raise LibraryError(message) from None


def _cause(error: OSError, path: Path) -> str:
    return error.strerror or str(error).removeprefix(f"{path}: ")


def c_array(element: Any, values: Sequence[float]) -> "Array[Any]":
    filled: Array[Any] = (element * len(values)).from_buffer(array(element._type_, values))
    return filled
