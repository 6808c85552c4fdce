"""The limits of our own Blackwell kernel."""

from ..spec import KernelSpec
from .rule import Rules


def dsl_kind(spec: KernelSpec) -> Rules:
    yield from ()


def dsl_blocking(spec: KernelSpec) -> Rules:
    yield from ()
