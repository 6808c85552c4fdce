"""Which specs can be compiled and run. Every rule says why it refuses."""

from ..non_gemm import kind_of
from ..rule import Rules, first_broken
from ..spec import KernelSpec
from .blackwell import blackwell_blocking, blackwell_kind
from .field_types import field_types
from .hopper import hopper_blocking, hopper_kind
from .operations import vocabulary, words
from .sm80 import sm80_style


def why_illegal(spec: KernelSpec) -> str | None:
    """The first rule that `spec` breaks, or None."""
    if reason := first_broken(field_types(spec)):
        return reason
    if kind := kind_of(spec.op):
        return first_broken(words(spec)) or first_broken(kind.rules(spec))
    return first_broken(kind_rules(spec)) or first_broken(blocking_rules(spec))


def kind_rules(spec: KernelSpec) -> Rules:
    """Those that no other tile, cluster or count of stages would satisfy."""
    yield from vocabulary(spec)
    if spec.uses_tma:
        yield from blackwell_kind(spec) if spec.is_blackwell else hopper_kind(spec)


def blocking_rules(spec: KernelSpec) -> Rules:
    """The others, for a spec of a legal kind."""
    if spec.is_blackwell:
        return blackwell_blocking(spec)
    return hopper_blocking(spec) if spec.uses_tma else sm80_style(spec)
