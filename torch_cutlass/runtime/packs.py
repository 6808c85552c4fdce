"""The kernel packs of this process, loaded on first use."""

import os
from ctypes import CDLL, c_char_p
from functools import cache
from pathlib import Path

from ..catalog.manifest import load_specs, pack_file
from ..catalog.spec import KernelSpec
from .libraries import REBUILD, LibraryError, library_folder, open_library
from .settings import forget_plans

__all__ = ["added_packs", "kernels", "library_folder", "library_of", "load_pack"]

_Kernels = dict[str, tuple[KernelSpec, CDLL]]
_added: _Kernels = {}
_loads: list[tuple[str, CDLL]] = []


def kernels() -> list[KernelSpec]:
    """The kernels that are loaded: those that were built with the package, and `load_pack`'s."""
    return [spec for spec, _ in (_installed(library_folder()) | _added).values()]


def load_pack(path: str | os.PathLike[str]) -> list[KernelSpec]:
    """Add a pack that was built elsewhere, and return its kernels. They replace their namesakes."""
    file = Path(path).absolute()
    pack = _read(file)
    _added.update(pack)
    _loads.extend({(str(file), library) for _, library in pack.values()})
    forget_plans()
    return [spec for spec, _ in pack.values()]


def added_packs() -> list[str]:
    """The files from which `load_pack` has added kernels, in the order of loading."""
    in_use = {library for _, library in _added.values()}
    return [path for path, library in _loads if library in in_use]


def library_of(kernel: str) -> CDLL:
    return (_added.get(kernel) or _installed(library_folder())[kernel])[1]


@cache
def _installed(folder: Path) -> _Kernels:
    packs = map(_read, sorted(folder.glob(pack_file("*"))))
    return {name: kernel for pack in packs for name, kernel in pack.items()}


def _read(path: Path) -> _Kernels:
    library = open_library(path)
    if not hasattr(library, "tc_pack_manifest"):
        raise LibraryError(f"{path} is not a kernel pack; `torch-cutlass build` makes one")
    library.tc_pack_manifest.restype = c_char_p
    try:
        specs = load_specs(library.tc_pack_manifest())
    except (ValueError, KeyError, TypeError) as error:
        raise LibraryError(f"cannot read the manifest of {path}: {error}; {REBUILD}") from None
    return {spec.name: (spec, library) for spec in specs}
