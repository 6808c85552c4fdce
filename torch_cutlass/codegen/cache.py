"""Build products, stored by a hash of all that they are made from. No path enters a key."""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from filelock import FileLock

from ..host.environment import cache_folder
from .toolchain import CSRC

# A comment on a line of its own takes its newline with it.
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|^ *//.*\n| *//.*', re.MULTILINE)


def digest(*parts: str | bytes) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return hashed.hexdigest()[:40]


@cache
def folder_digest(folder: Path) -> str:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return digest(*(digest(str(f.relative_to(folder)), f.read_bytes()) for f in files))


def source_digest(source: str) -> str:
    """Of C++ source and the headers in csrc that it includes at any depth, less their comments."""
    source = _STRING_OR_COMMENT.sub(lambda match: match[1] or "", source)
    headers = (CSRC / name for name in re.findall(r'#include "([^"]+)"', source))
    return digest(source, *(source_digest(h.read_text()) for h in headers if h.is_file()))


def cached_path(suffix: str, *ingredients: str) -> Path:
    return cache_folder() / f"{digest(*ingredients)}{suffix}"


def install(source: Path, target: Path) -> None:
    """Copy atomically: a reader, or a process that has `target` loaded, sees a whole file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial") as folder:
        Path(shutil.copy(source, Path(folder, target.name))).replace(target)


@contextmanager
def workshop(first_product: Path) -> Iterator[Path]:
    """A scratch folder, under a lock that keeps racing builders from repeating each other."""
    first_product.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(first_product.with_suffix(".lock")), tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
