"""The kernel packs of this process, loaded on first use."""

import os
from ctypes import c_char_p, c_int
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..catalog import abi
from ..catalog.architectures import ARCHITECTURES
from ..catalog.dtypes import DTYPES
from ..catalog.features import Features, pack_features
from ..catalog.manifest import ALL_OPS, Contents, load_manifest, pack_file
from ..catalog.spec import KernelSpec
from .libraries import REPLACE, Library, LibraryError, library_folder, open_library
from .settings import forget_plans


@dataclass(frozen=True, eq=False)
class Pack:
    path: Path
    library: Library
    specs: dict[str, KernelSpec]
    features: Features
    finishes: list[int]

    @property
    def is_current(self) -> bool:
        """Whether it is known to have all that this release may ask of a kernel."""
        return self.features == pack_features()


# By the kernel's name.
_added: dict[str, Pack] = {}
_loads: list[Pack] = []
# By the epilogue's id.
_finishes: dict[int, Pack] = {}


def kernels() -> list[KernelSpec]:
    """The kernels that are loaded: those that were built with the package, and `load_pack`'s."""
    return [pack.specs[name] for name, pack in (_installed(library_folder()) | _added).items()]


def load_pack(path: str | os.PathLike[str]) -> list[KernelSpec]:
    """Add a pack that was built elsewhere, and return its kernels. They replace their namesakes."""
    return list(add_pack(Path(path).absolute()).specs.values())


def add_pack(path: Path) -> Pack:
    pack = _read(path)
    _added.update(dict.fromkeys(pack.specs, pack))
    _finishes.update(dict.fromkeys(pack.finishes, pack))
    _loads.append(pack)
    forget_plans()
    return pack


def added_packs() -> list[str]:
    """The files from which `load_pack` has added kernels, in the order of loading."""
    in_use = {*_added.values(), *_finishes.values()}
    return [str(pack.path) for pack in _loads if pack in in_use]


def packs_in(folder: Path) -> list[Pack]:
    return [_read(path) for path in sorted(folder.glob(pack_file("*")))]


def pack_of(kernel: str) -> Pack | None:
    return _added.get(kernel) or _installed(library_folder()).get(kernel)


def library_of(kernel: str) -> Library:
    return (_added.get(kernel) or _installed(library_folder())[kernel]).library


def finish_library(epilogue_id: int) -> Library | None:
    """The pack that runs a user's epilogue on its own. The launcher runs those that ship."""
    return _finishes[epilogue_id].library if epilogue_id in _finishes else None


@cache
def _installed(folder: Path) -> dict[str, Pack]:
    found: dict[str, Pack] = {}
    for pack in packs_in(folder):
        # An extra pack that an upgrade has left must not hide the new build of its kernels.
        hides = pack.is_current
        found |= {x: pack for x in pack.specs if hides or not (x in found and found[x].is_current)}
    return found


def _read(path: Path) -> Pack:
    is_ours = path.is_file() and path.name.endswith(".so")
    library = open_library(path, REPLACE if is_ours else "`torch-cutlass build` makes a pack")
    if not hasattr(library, "tc_pack_manifest"):
        raise LibraryError(f"{path} is not a kernel pack; `torch-cutlass build` makes one")
    try:
        return Pack(path, library, *_contents(library))
    except (ValueError, KeyError, TypeError) as error:
        raise LibraryError(
            f"{path} is from another release of torch_cutlass: {error}; {REPLACE}"
        ) from None


def _contents(library: Library) -> Contents:
    version = library.constant("tc_abi_version", c_int) or 1
    if version != abi.VERSION:
        raise ValueError(f"its ABI is version {version}, and this release's is {abi.VERSION}")
    contents = load_manifest(library.constant("tc_pack_manifest", c_char_p))
    if contents.features.layout != pack_features().layout:
        raise ValueError("its arguments have other fields than this release's")
    for name, spec in contents.specs.items():
        if not _is_known(spec, name):
            raise ValueError(f"this release does not know its {spec.op} kernel for sm_{spec.arch}")
    return contents


def _is_known(spec: KernelSpec, stored_name: str) -> bool:
    """A field that this release lacks is dropped, which changes the name."""
    return (
        spec.arch in ARCHITECTURES
        and (spec.op in ALL_OPS or bool(spec.graph))
        and {spec.dtype_a, spec.dtype_b, spec.dtype_out} <= DTYPES.keys()
        and spec.name == stored_name
    )
