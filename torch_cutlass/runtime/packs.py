"""The kernel packs of this process, loaded on first use."""

import os
from ctypes import CDLL, c_char_p
from functools import cache
from pathlib import Path

from ..catalog import abi
from ..catalog.architectures import ARCHITECTURES
from ..catalog.dtypes import DTYPES
from ..catalog.manifest import ALL_OPS, load_named_specs, pack_file
from ..catalog.spec import KernelSpec
from .libraries import REPLACE, LibraryError, library_folder, open_library
from .settings import forget_plans

__all__ = ["added_packs", "installed_packs", "kernels", "library_folder", "library_of", "load_pack"]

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


def installed_packs() -> dict[Path, list[KernelSpec]]:
    """The kernels of each pack in the library folder."""
    return {path: [spec for spec, _ in _read(path).values()] for path in _files(library_folder())}


def library_of(kernel: str) -> CDLL:
    return (_added.get(kernel) or _installed(library_folder())[kernel])[1]


@cache
def _installed(folder: Path) -> _Kernels:
    return {name: kernel for path in _files(folder) for name, kernel in _read(path).items()}


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob(pack_file("*")))


def _read(path: Path) -> _Kernels:
    is_ours = path.is_file() and path.name.endswith(".so")
    library = open_library(path, REPLACE if is_ours else "`torch-cutlass build` makes a pack")
    if not hasattr(library, "tc_pack_manifest"):
        raise LibraryError(f"{path} is not a kernel pack; `torch-cutlass build` makes one")
    try:
        return {spec.name: (spec, library) for spec in _specs(library)}
    except (ValueError, KeyError, TypeError) as error:
        raise LibraryError(
            f"{path} is from another release of torch_cutlass: {error}; {REPLACE}"
        ) from None


def _specs(library: CDLL) -> list[KernelSpec]:
    # The earliest packs do not state it, and are of version 1.
    version = library.tc_abi_version() if hasattr(library, "tc_abi_version") else 1
    if version != abi.VERSION:
        raise ValueError(f"its ABI is version {version}, and this release's is {abi.VERSION}")
    library.tc_pack_manifest.restype = c_char_p
    names, specs = load_named_specs(library.tc_pack_manifest())
    for name, spec in zip(names, specs, strict=True):
        if not _is_known(spec, name):
            raise ValueError(f"this release does not know its {spec.op} kernel for sm_{spec.arch}")
    return specs


def _is_known(spec: KernelSpec, stored_name: str) -> bool:
    """A field that this release lacks is dropped, which changes the name."""
    return (
        spec.arch in ARCHITECTURES
        and spec.op in ALL_OPS
        and {spec.dtype_a, spec.dtype_b, spec.dtype_out} <= DTYPES.keys()
        and spec.name == stored_name
    )
