"""Which specs can be compiled and run. Every rule says why it refuses."""

from ..non_gemm import kind_of
from ..rule import Rules, first_broken
from ..spec import KernelSpec
from .blackwell import blackwell_blocking, blackwell_kind
from .field_types import field_types
from .hopper import WGMMA_TYPES, hopper_blocking, hopper_kind
from .operations import vocabulary, words
from .sm80 import WARP_INSTRUCTIONS, sm80_style

__all__ = [
    "WARP_INSTRUCTIONS",
    "WGMMA_TYPES",
    "why_illegal",
    "why_illegal_blocking",
    "why_illegal_kind",
]


def why_illegal(spec: KernelSpec) -> str | None:
    """The first rule that `spec` breaks, or None."""
    if reason := first_broken(field_types(spec)):
        return reason
    if kind := kind_of(spec.op):
        return first_broken(words(spec)) or first_broken(kind.rules(spec))
    return why_illegal_kind(spec) or why_illegal_blocking(spec)


def why_illegal_kind(spec: KernelSpec) -> str | None:
    """By the rules that no other tile, cluster or count of stages would satisfy."""
    return first_broken(_kind(spec))


def why_illegal_blocking(spec: KernelSpec) -> str | None:
    """By the other rules, for a spec of a legal kind."""
    if spec.is_blackwell:
        return first_broken(blackwell_blocking(spec))
    return first_broken(hopper_blocking(spec) if spec.uses_tma else sm80_style(spec))


def _kind(spec: KernelSpec) -> Rules:
    yield from vocabulary(spec)
    if spec.is_blackwell:
        yield from blackwell_kind(spec)
    elif spec.uses_tma:
        yield from hopper_kind(spec)
