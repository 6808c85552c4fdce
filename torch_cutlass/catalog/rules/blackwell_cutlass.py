"""The limits of CUTLASS's Blackwell templates."""

from ..spec import KernelSpec
from .rule import Rules


def cutlass_kind(spec: KernelSpec) -> Rules:
    yield from ()


def cutlass_blocking(spec: KernelSpec) -> Rules:
    yield from ()
