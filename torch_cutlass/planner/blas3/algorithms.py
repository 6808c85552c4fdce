"""The algorithms of a BLAS 3 call: a plain GEMM, our triangular kernel, or one of CUTLASS's."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...catalog import abi
from ...catalog.dtypes import COMPLEX_TYPES, DTYPES
from ...catalog.epilogues.definitions.linear import SYMMETRIC
from ...catalog.spec import KernelSpec
from ..cost.model import gemm_seconds
from ..gemm.encoding import Writer
from ..gemm.launches import Finish, Gemm, Ports
from ..gemm.long_sums import CHAIN_STEP, MOST_TURNS, longest_chain
from ..gemm.requirements import TMA_STORE
from ..gemm.split_k import along_k
from ..gpus import Gpu
from ..matrices import COLUMNS, Matrix, Need, ceil_div, round_up
from ..plan import Plan
from ..problem import Options, Problem
from ..schedules import Schedule, Workload, schedules, tile_grid
from ..views import TMA_ALIGNMENT_BYTES
from .sequence import Blas3Sequence
from .support import adds_in_turn

Ways = list[tuple[Schedule, Plan]]


def through_gemm(sequence: Blas3Sequence, plan_gemm: Callable[[Problem], Plan]) -> Plan:
    """syr2k needs only `a @ b.mT`, so neither it nor symm does more work this way."""
    call, out = sequence.call, sequence.call.out

    if not call.is_rank_update:
        # GEMM has the most tiles for factors that run along K.
        square = sequence.expanded("r" if call.left else "c")
        left, right = (square, call.b) if call.left else (call.b, square)
        sequence.include(inner := plan_gemm(Problem("gemm", left, right, out.dtype, out=out)))
        return replace(sequence.priced(inner.spec), rejected=inner.rejected)

    right = (sequence.conjugated(call.b) if call.hermitian else call.b).transposed()
    problem = Problem("gemm", call.a, right, out.dtype, out=out, has_scalars=True)
    if call.op == "syrk" and call.c and out.dtype.name not in COMPLEX_TYPES:
        sequence.include(inner := plan_gemm(replace(problem, inputs={"c": call.c})))
    else:
        # A GEMM may add up the two halves in different orders, so one is mirrored even for syrk.
        sums = out
        if call.op == "syr2k" and out.dtype.bits == 16:
            sums = sequence.temporary("sums", DTYPES["f32"], out.shape, "r")
        sequence.include(inner := plan_gemm(replace(problem, out=sums, out_dtype=sums.dtype)))
        form = abi.SYMMETRIC if call.op == "syrk" else abi.SYMMETRISED
        sequence.complete(form, call.batched(sums))
    return replace(sequence.priced(inner.spec), rejected=inner.rejected)


def through_triangle(sequence: Blas3Sequence, spec: KernelSpec, options: Options) -> Ways:
    """The kernel writes both halves of an aligned result. Otherwise `mirror` follows it."""
    call = sequence.call
    a = sequence.readable("copy", call.batched(call.a), Need(spec.layout[0], TMA_ALIGNMENT_BYTES))
    out = call.batched(call.out)
    is_direct = not call.c and TMA_STORE.accepts(out)
    if not is_direct:
        dtype = DTYPES["f32"] if call.c else out.dtype
        out = call.batched(sequence.temporary("sums", dtype, call.out.shape, "r"))
    outputs = {"out": out, "mirror": out} if is_direct else {"out": out}
    ports = Ports({}, outputs, SYMMETRIC, scalars=("alpha",))
    gemm = Gemm({"a": a, "b": a.transposed()}, ports, spills=True)
    sequence.launches.append(gemm)
    work = gemm.workload
    if not is_direct:
        sequence.complete(abi.SYMMETRIC, out)

    longest = longest_chain(spec, call.sums, sequence.gpu)
    found = list(schedules(spec, work, sequence.gpu, options, longest))
    if options.kernel and not found:
        # A kernel that is forced by name runs even if it cannot split K that finely.
        found = list(schedules(spec, work, sequence.gpu, options))
    return [(schedule, sequence.priced(spec, {work: schedule})) for schedule in found]


def through_cutlass(sequence: Blas3Sequence, spec: KernelSpec, options: Options) -> Ways:
    """These kernels have a block for each tile, and so no schedule to choose."""
    call, out = sequence.call, sequence.call.batched(sequence.call.out)
    if call.is_rank_update:
        left, right = call.a, call.b.transposed()
    else:
        # A kernel that reads the diagonal serves a unit one from a copy.
        writes_ones = call.unit_diagonal and "unit" not in spec.traits
        square = sequence.expanded(spec.layout[not call.left]) if writes_ones else call.a
        left, right = (square, call.b) if call.left else (call.b, square)
    a = sequence.readable("copy", call.batched(left), Need(spec.layout[0]))
    b = a.transposed()
    if call.op != "syrk":
        b = sequence.readable("copy", call.batched(right), Need(spec.layout[1]))

    turns = min(ceil_div(call.k, longest_chain(spec, call.sums, sequence.gpu)), MOST_TURNS)
    chunk = round_up(ceil_div(call.k, turns), CHAIN_STEP) if adds_in_turn(spec, call) else call.k
    _multiply(sequence, spec, out, **along_k(a, b, 0, chunk))
    if chunk < call.k:
        term = call.batched(sequence.temporary("term", out.dtype, call.out.shape, "r"))
        addition = Finish(Ports({"c": out}, {"out": out}), {"product": term}, terms=1)
        for start in range(chunk, call.k, chunk):
            _multiply(sequence, spec, term, **along_k(a, b, start, chunk))
            sequence.launches.append(addition)

    if call.is_rank_update:
        is_upper = "upper" in spec.traits
        # Column-major factors give the conjugate, and so does the transpose of the upper half.
        conjugates = call.hermitian and is_upper != (spec.layout == "cr")
        sequence.complete(abi.SYMMETRIC, out.transposed() if is_upper else out, conjugates)
    return [(Schedule(workers=0), sequence.priced(spec))]


def _multiply(sequence: Blas3Sequence, spec: KernelSpec, out: Matrix, a: Matrix, b: Matrix) -> None:
    (batch, m, n), k = out.shape, a.shape[COLUMNS]
    writer = Writer(abi.Blas3Args, batch=batch, m=m, n=n, k=k, alpha=1)
    for role, matrix, major in zip(("a", "b", "out"), (a, b, out), spec.layout + "r", strict=True):
        writer.matrices({role: matrix}, major)
    if sequence.call.is_rank_update:
        writer.relocate(writer.arguments, "alpha", "alpha")
    sequence.launches.append(writer.step(spec.name))
    sequence.seconds += _cutlass_seconds(
        spec, Workload(batch, m, n, k, out.dtype.bytes), sequence.gpu
    )


def _cutlass_seconds(spec: KernelSpec, work: Workload, gpu: Gpu) -> float:
    """As a GEMM of this blocking that has as many tiles, and walks as much of K."""
    op = "complex_gemm" if spec.dtype_a in COMPLEX_TYPES else "gemm"
    plain, (tile_m, tile_n, _) = replace(spec, op=op, traits=()), spec.tile

    def seconds(**sizes: Any) -> float:
        part = replace(work, **sizes)
        return gemm_seconds(plain, part, Schedule(tile_grid(plain, part).tiles), gpu)

    side = tile_n if "right" in spec.traits else tile_m
    if spec.op == "symm":
        # It walks the tiles on the diagonal twice.
        return seconds(k=work.k + side)
    if spec.op == "trmm":
        # The mean tile walks half of K, but the longest all of it.
        return max(seconds(k=min(work.k, (work.k + side) // 2)), seconds(batch=1, m=1, n=1))
    ends = range(tile_m, work.m + tile_m, tile_m)
    tiles = sum(ceil_div(min(end, work.n), tile_n) for end in ends)
    return seconds(m=tiles * tile_m, n=1, k=work.k * (2 if spec.op == "syr2k" else 1))
