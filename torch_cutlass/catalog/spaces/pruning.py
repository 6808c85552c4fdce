"""Which of an enumerator's specs a level keeps."""

from collections.abc import Callable, Iterable, Iterator

from ..levels import Level
from ..rules import why_illegal_blocking
from ..spec import KernelSpec


def wanted(
    level: Level, specs: Iterable[KernelSpec], why_pruned: Callable[[KernelSpec], str | None]
) -> Iterator[KernelSpec]:
    """Of specs of a legal kind, those that are legal and that this level builds."""
    for spec in specs:
        if why_illegal_blocking(spec) is None and not (level.prune and why_pruned(spec)):
            yield spec
