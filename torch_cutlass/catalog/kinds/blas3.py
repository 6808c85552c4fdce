from collections.abc import Iterator

from ..levels import Level
from ..spec import KernelSpec


def shipped(arch: int) -> Iterator[KernelSpec]:
    yield from ()


def space(arch: int, level: Level) -> Iterator[KernelSpec]:
    yield from ()
