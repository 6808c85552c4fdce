"""The 2:4-sparse kernels: those that ship, all that there are, and their C++."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from ..dtypes import DTYPES, FP8_TYPES, HALF_TYPES
from ..layouts import CPP_LAYOUTS, LAYOUTS
from ..levels import Level
from ..rule import Rules, first_broken
from ..shipped.rows import E4M3, Row, expand
from ..spaces import sm90
from ..spec import KernelSpec
from ..variants import HALF_SUMS
from .format import FORMATS, RESULTS
from .rules import OP, SCHEDULES, blocking_rules, kind_rules, why_pruned

HEADER = "kernels/sparse_gemm.cuh"
BATCHING = (5, 3.2, 0.85)
_SCHEDULE_TAGS = {"cooperative": "Cooperative", "pingpong": "Pingpong", "plain": "SparsePlain"}
_row = partial(Row, "cutlass", OP)


def rules(spec: KernelSpec) -> Rules:
    yield from kind_rules(spec)
    yield from blocking_rules(spec)


def _shipped_rows() -> Iterator[Row]:
    for half in HALF_TYPES:
        # A row of the sparse operand costs half the bytes of a column of `b`, so large tiles are
        # tall. CUTLASS waits for each stage's MMAs, and only a second warp group can fill that gap.
        yield _row("rc", "cooperative", "256x192/2x1 256x128/2x1 128x128/2x1", (half,))
        # For few columns, reading `values` takes the time, and short tiles put more SMs to it.
        yield _row("rc", "pingpong", "64x64 64x16", (half,))
        yield _row("rr", "cooperative", "256x192/2x1 256x128/2x1", (half,))
        yield _row("rr", "pingpong", "64x64", (half,))
        # It also writes the terms of a long sum.
        yield _row("rc", "pingpong", "64x64", ((half, half, "f32"),))
    yield _row("rc", "cooperative", "128x128/2x1", tuple(product(FP8_TYPES, FP8_TYPES, ["bf16"])))
    yield _row("rc", "pingpong", "64x64", E4M3[:1])
    yield _row("rc", "cooperative", "256x128/2x1", E4M3[:1], fast_accum=True)
    yield _row("rc", "cooperative", "256x128/2x1", ("s8",))
    yield _row("rc", "pingpong", "64x64", ("s8",))


def shipped(arch: int) -> Iterator[KernelSpec]:
    return (spec for row in _shipped_rows() for spec in expand(row) if spec.arch == arch)


def space(arch: int, level: Level) -> Iterator[KernelSpec]:
    for kind in legal_kinds(arch):
        yield from blockings(kind, level)


def blockings(kind: KernelSpec, level: Level) -> Iterator[KernelSpec]:
    """The tiles and clusters of the dense kernels, always with all the stages that fit."""
    return sm90.blockings(kind, replace(level, varies_stages=False), blocking_rules, why_pruned)


def legal_kinds(arch: int) -> Iterator[KernelSpec]:
    """Legal specs that lack only a tile."""
    variants = ((False, ()), (True, ()), (False, (HALF_SUMS,)))
    for (a, b), layout, schedule in product(RESULTS, LAYOUTS, SCHEDULES):
        for out, (fast_accum, traits) in product(RESULTS[a, b], variants):
            kind = KernelSpec(OP, "cutlass", arch, a, b, out, layout, (1, 1, 1), schedule)
            kind = replace(kind, fast_accum=fast_accum, traits=traits)
            if not first_broken(kind_rules(kind)):
                yield kind


def instance(spec: KernelSpec) -> str:
    layout_a, layout_b = (CPP_LAYOUTS[letter] for letter in spec.layout)
    accumulator = DTYPES["f16"] if HALF_SUMS in spec.traits else spec.accumulator
    arguments = (
        *(spec.operand.cpp, layout_a, DTYPES[spec.dtype_b].cpp, layout_b),
        *(DTYPES[spec.dtype_out].cpp, accumulator.cpp, str(spec.fast_accum).lower()),
        FORMATS[spec.operand.bytes].block_k,
        *(f"tc::Shape<{', '.join(map(str, shape))}>" for shape in (spec.tile, spec.cluster)),
        f"tc::{_SCHEDULE_TAGS[spec.schedule]}",
        spec.stages or 0,
    )
    return f"tc::Sm90SparseGemm<{', '.join(map(str, arguments))}>"
