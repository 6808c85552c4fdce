"""The packs that were built for users' epilogues, in the user's cache.

A pack lies at `epilogues/<family>/k<kinds>-<release>-<archs>-<variant>-<checksum>.so`. Graphs of
one family differ only in their inputs' kinds, which a call whose M or N is 1 cannot tell apart.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from ..catalog.epilogues.graph import COLUMN, MATRIX, ROW, Epilogue
from ..catalog.features import launcher_stamp
from ..catalog.targets import is_compatible
from ..host.environment import cache_folder
from . import packs
from .libraries import LibraryError
from .notices import warn_once

_LETTERS = {ROW: "r", COLUMN: "c", MATRIX: "m"}
_KINDS = {letter: kind for kind, letter in _LETTERS.items()}
_NAME = re.compile(r"k([rcm]*)-(\w+)-(\d+(?:_\d+)*)-\w+-(\w+)")
_REMEDY = "The epilogue runs unfused until its .build() is called again"

# The ids of epilogues, each with a GPU's capability, for which the cache has been searched.
_searched: set[tuple[int, int]] = set()
# By an epilogue's id, the architectures of the pack whose `finish` runs it.
_loaded: dict[int, Sequence[int]] = {}


class Stored(NamedTuple):
    path: Path
    kinds: tuple[str, ...]
    release: str
    archs: tuple[int, ...]
    checksum: str

    def serves(self, epilogue: Epilogue, capability: int) -> bool:
        return self.kinds == _kinds(epilogue) and _covers(self.archs, capability)

    @property
    def fault(self) -> str | None:
        if self.release != _release():
            return "is from another release of torch_cutlass"
        return None if _checksum(self.path.read_bytes()) == self.checksum else "is damaged"


def folder_of(epilogue: Epilogue) -> Path:
    inputs = tuple(port._replace(kind=ROW) for port in epilogue.inputs)
    return cache_folder() / "epilogues" / f"{Epilogue(inputs, epilogue.outputs).id:015x}"


def store(built: Path, epilogue: Epilogue, archs: Sequence[int], variant: str) -> Path:
    """Moves a pack from the cache's file system into place, and deletes its damaged copies."""
    kinds = "".join(_LETTERS[kind] for kind in _kinds(epilogue))
    stem = "-".join([f"k{kinds}", _release(), "_".join(map(str, archs)), variant])
    path = built.replace(folder_of(epilogue) / f"{stem}-{_checksum(built.read_bytes())}.so")
    for other in _stored(folder_of(epilogue)):
        if other.path.name.startswith(f"{stem}-") and other.fault:
            other.path.unlink(missing_ok=True)
    _searched.difference_update([key for key in list(_searched) if key[0] == epilogue.id])
    return path


def built_kinds(epilogue: Epilogue) -> list[tuple[str, ...]]:
    """The kinds of the inputs of each graph of its family that this release has built."""
    return [each.kinds for each in _stored(folder_of(epilogue)) if each.release == _release()]


def is_stored(epilogue: Epilogue, capability: int) -> bool:
    """As `is_loaded`, for a GPU that this machine need not have."""
    return any(x.serves(epilogue, capability) and not x.fault for x in _stored(folder_of(epilogue)))


def is_loaded(epilogue: Epilogue, capability: int) -> bool:
    """Loads its packs the first time. A backward graph comes with its forward one."""
    if (epilogue.id, capability) not in _searched:
        if epilogue.products:
            _load(epilogue, capability)
        _searched.add((epilogue.id, capability))
    return _covers(_loaded.get(epilogue.id, ()), capability)


def load_all(capability: int) -> None:
    """Every pack in the cache that such a GPU can run."""
    for folder in (cache_folder() / "epilogues").glob("*"):
        for each in _stored(folder):
            if _covers(each.archs, capability):
                _add(each)


def _load(epilogue: Epilogue, capability: int) -> None:
    found = [each for each in _stored(folder_of(epilogue)) if each.serves(epilogue, capability)]
    # The last one's `finish` serves all GPUs.
    faults = [_add(each) for each in sorted(found, key=lambda each: len(each.archs))]
    if faults and all(faults):
        warn_once(f"{faults[0]}. {_REMEDY}", UserWarning)


def _add(stored: Stored) -> str | None:
    """Returns why it cannot be loaded, if so."""
    try:
        if fault := stored.fault:
            return f"{stored.path} {fault}"
        _loaded.update(dict.fromkeys(packs.add_pack(stored.path).finishes, stored.archs))
    except (LibraryError, OSError) as error:
        return str(error)
    return None


def _stored(folder: Path) -> Iterator[Stored]:
    for path in sorted(folder.glob("*.so")):
        if found := _NAME.fullmatch(path.stem):
            letters, release, archs, checksum = found.groups()
            kinds = tuple(_KINDS[letter] for letter in letters)
            yield Stored(path, kinds, release, tuple(map(int, archs.split("_"))), checksum)


def _kinds(epilogue: Epilogue) -> tuple[str, ...]:
    return tuple(port.kind for port in epilogue.inputs)


def _covers(archs: Sequence[int], capability: int) -> bool:
    return capability in archs or any(is_compatible(arch, capability) for arch in archs)


def _checksum(data: bytes) -> str:
    return sha256(data).hexdigest()[:16]


@cache
def _release() -> str:
    """A hash of the ABI, and of the sources that say what a graph's kernels do."""
    package = Path(__file__).parents[1]
    folders = (package / name for name in ("catalog", "codegen", "dsl"))
    sources = (path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")))
    return _checksum(b"".join([launcher_stamp().encode(), *sources]))
