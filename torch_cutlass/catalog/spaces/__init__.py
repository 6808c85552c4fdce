"""Every kernel of an architecture at one level, from all the enumerators."""

from collections.abc import Iterator, Sequence

from ..levels import Level
from ..non_gemm import KINDS, load_kind
from ..shipped import shipped_tma
from ..spec import KernelSpec
from .sm80 import enumerate_sm80_style
from .sm90 import enumerate_sm90
from .sm100 import enumerate_sm100


def space(arch: int, level_text: str, wanted: Sequence[str]) -> Iterator[KernelSpec]:
    level = None if level_text == "default" else Level.parse(level_text)
    if arch in (90, 100):
        enumerate_tma = enumerate_sm90 if arch == 90 else enumerate_sm100
        yield from enumerate_tma(level, wanted) if level else shipped_tma(arch)
    yield from enumerate_sm80_style(arch, level, wanted)
    for kind in (load_kind(name) for name, ops in KINDS.items() if set(ops) & set(wanted)):
        yield from kind.space(arch, level) if level else kind.shipped(arch)
