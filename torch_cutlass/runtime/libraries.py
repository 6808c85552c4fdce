"""Finds and opens the shared libraries that a build makes."""

from ctypes import CDLL, c_char_p
from functools import cache
from pathlib import Path

from ..catalog.features import launcher_stamp
from ..host.environment import path_setting
from ..host.packages import DSL_LIBRARIES, SHARED_DSL_RUNTIME, dsl_library, pip_install
from .elf import needed_libraries

REBUILD = "run `torch-cutlass build`"
# A plain build would leave an extra pack, or one that is built on request, as it is.
REPLACE = f"delete it, and {REBUILD} for its kernels"

# The device and inode of each file that has been opened at a path.
_opened: dict[Path, list[tuple[int, int]]] = {}


class LibraryError(RuntimeError):
    """The launcher or a pack cannot be used. The message says why, and what to do."""


def library_folder() -> Path:
    setting = path_setting("TORCH_CUTLASS_LIB_DIR")
    return setting.absolute() if setting else _default_folder()


@cache
def _default_folder() -> Path:
    return Path(__file__).resolve().parents[1] / "_lib"


def open_library(path: Path, remedy: str = REBUILD) -> CDLL:
    try:
        if links_shared_runtime(path):
            _load_dsl_runtime(path)
        return CDLL(_loader_name(path))
    except OSError as error:
        raise LibraryError(f"cannot load {path}: {_cause(error, path)}; {remedy}") from None


def _loader_name(path: Path) -> str:
    """The loader answers a name that it has seen with what it loaded then, rebuilt since or not.

    So each later file at a path gets another spelling of that path.
    """
    status = path.stat()
    files = _opened.setdefault(path, [])
    if (file := (status.st_dev, status.st_ino)) not in files:
        files.append(file)
    return f"{path.parent}/{'./' * files.index(file)}{path.name}"


def check_launcher(library: CDLL, path: Path) -> None:
    """Its kernels serve every pack, so it must know all that this release does."""
    if hasattr(library, "tc_launcher_stamp"):
        library.tc_launcher_stamp.restype = c_char_p
        if library.tc_launcher_stamp().decode() == launcher_stamp():
            return
    raise LibraryError(f"{path} is from another release of torch_cutlass; {REBUILD}")


def links_shared_runtime(path: Path) -> bool:
    """Whether a pack takes the DSL's run-time library from NVIDIA's package."""
    return SHARED_DSL_RUNTIME in needed_libraries(path)


def _load_dsl_runtime(pack: Path) -> None:
    """The loader then knows it by name. Without NVIDIA's package, it searches its own path."""
    library = dsl_library(SHARED_DSL_RUNTIME)
    try:
        if library:
            needed_libraries(library)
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
