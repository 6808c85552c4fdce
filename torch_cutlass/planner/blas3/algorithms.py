"""The ways to run a BLAS 3 call: a plain GEMM, our triangular kernel, or one of CUTLASS's."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from typing import Any

from ...catalog import abi
from ...catalog.dtypes import COMPLEX_TYPES, DTYPES
from ...catalog.epilogues.definitions.linear import SYMMETRIC
from ...catalog.spec import KernelSpec
from ..cost.model import elementwise_seconds, gemm_seconds
from ..gemm.candidates import COUNTER_BYTES
from ..gemm.encoding import COUNTERS, PARTIALS, Writer, finish_step, gemm_steps
from ..gemm.launches import Finish, Gemm, Ports
from ..gemm.long_sums import CHAIN_STEP, MOST_TURNS, longest_chain
from ..gemm.requirements import TMA_STORE
from ..gpus import Gpu
from ..matrices import COLUMNS, ROWS, Matrix, Need, ceil_div, round_up
from ..plan import Buffer, Plan
from ..problem import Options, Problem
from ..schedules import Schedule, Workload, schedules, tile_grid
from ..views import TMA_ALIGNMENT_BYTES
from .sequence import Draft
from .support import adds_in_turn


def through_gemm(draft: Draft, plan_gemm: Callable[[Problem], Plan]) -> Plan:
    """syr2k needs only `a @ b.mT`, so neither it nor symm does more work this way."""
    call, out = draft.call, draft.call.out

    def multiply(problem: Problem) -> Plan:
        draft.include(inner := plan_gemm(problem))
        return inner

    if not call.is_rank_update:
        # GEMM has the most tiles for factors that run along K.
        square = draft.expanded("r" if call.left else "c")
        left, right = (square, call.b) if call.left else (call.b, square)
        inner = multiply(Problem("gemm", left, right, out.dtype, out=out))
        return replace(draft.plan(inner.spec), rejected=inner.rejected)

    right = (draft.conjugated(call.b) if call.hermitian else call.b).transposed()
    problem = Problem("gemm", call.a, right, out.dtype, out=out, has_scalars=True)
    if call.op == "syrk" and call.c and out.dtype.name not in COMPLEX_TYPES:
        inner = multiply(replace(problem, inputs={"c": call.c}))
    else:
        # A GEMM may add up the two halves in different orders, so one is mirrored even for syrk.
        sums = out
        if call.op == "syr2k" and out.dtype.bits == 16:
            sums = draft.allocate("sums", DTYPES["f32"], out.shape)
        inner = multiply(replace(problem, out=sums, out_dtype=sums.dtype))
        form = abi.SYMMETRIC if call.op == "syrk" else abi.SYMMETRISED
        draft.complete(form, call.batched(sums))
    return replace(draft.plan(inner.spec), rejected=inner.rejected)


def through_triangle(
    draft: Draft, spec: KernelSpec, options: Options
) -> Iterator[tuple[Schedule, Plan]]:
    """The kernel writes both halves of an aligned result. Otherwise `mirror` follows it."""
    call = draft.call
    a = draft.readable(call.batched(call.a), Need(spec.layout[0], TMA_ALIGNMENT_BYTES))
    out = call.batched(call.out)
    is_direct = not call.c and TMA_STORE.accepts(out)
    if not is_direct:
        dtype = DTYPES["f32"] if call.c else out.dtype
        out = call.batched(draft.allocate("sums", dtype, call.out.shape))
    ports = Ports({}, {"out": out}, SYMMETRIC, scalars=("alpha",))
    gemm = Gemm({"a": a, "b": a.transposed()}, ports, spills=True)
    # Over both halves, the bytes for each element of the result are those of one store.
    work = gemm.workload
    if is_direct:
        gemm = replace(gemm, ports=replace(ports, outputs={"out": out, "mirror": out}))

    longest = longest_chain(spec, call.sums, draft.gpu)
    found = list(schedules(spec, work, draft.gpu, options, longest))
    # A kernel that is forced by name runs even if it cannot split K that finely.
    for schedule in (
        schedules(spec, work, draft.gpu, options) if options.kernel and not found else found
    ):
        each = copy(draft)
        each.steps = [*draft.steps, *gemm_steps(gemm, spec, schedule, draft.overlap)]
        each.workspace, each.copies = list(draft.workspace), list(draft.copies)
        each.seconds += gemm_seconds(spec, work, schedule, draft.gpu)
        if words := schedule.counter_words:
            each.workspace += [
                Buffer(PARTIALS, DTYPES["f32"], (schedule.partial_floats,), (1,)),
                Buffer(COUNTERS, DTYPES["s32"], (words,), (1,)),
            ]
            each.seconds += elementwise_seconds(words * COUNTER_BYTES, draft.gpu)
        if not is_direct:
            each.complete(abi.SYMMETRIC, out)
        yield schedule, each.plan(spec)


def through_cutlass(draft: Draft, spec: KernelSpec) -> tuple[Schedule, Plan]:
    """These kernels have a block for each tile, and so no schedule to choose."""
    call, out = draft.call, draft.call.batched(draft.call.out)
    if call.is_rank_update:
        left, right = call.a, call.b.transposed()
    else:
        # A kernel that reads the diagonal serves a unit one from a copy.
        writes_ones = call.unit_diagonal and "unit" not in spec.traits
        square = draft.expanded(spec.layout[not call.left]) if writes_ones else call.a
        left, right = (square, call.b) if call.left else (call.b, square)
    a = draft.readable(call.batched(left), Need(spec.layout[0]))
    b = a.transposed()
    if call.op != "syrk":
        b = draft.readable(call.batched(right), Need(spec.layout[1]))

    turns = min(ceil_div(call.k, longest_chain(spec, call.sums, draft.gpu)), MOST_TURNS)
    chunk = round_up(ceil_div(call.k, turns), CHAIN_STEP) if adds_in_turn(spec, call) else call.k
    term = (
        call.batched(draft.allocate("term", out.dtype, call.out.shape)) if chunk < call.k else out
    )
    for start in range(0, call.k, chunk):
        span = start, min(chunk, call.k - start)
        _multiply(
            draft, spec, a.window(COLUMNS, *span), b.window(ROWS, *span), term if start else out
        )
        if start:
            addition = Finish(Ports({"c": out}, {"out": out}), {"product": term}, terms=1)
            draft.steps.append(finish_step(addition, draft.overlap))
            draft.seconds += elementwise_seconds(addition.bytes_moved, draft.gpu)

    if call.is_rank_update:
        is_upper = "upper" in spec.traits
        # Column-major factors give the conjugate, and so does the transpose of the upper half.
        conjugates = call.hermitian and is_upper != (spec.layout == "cr")
        draft.complete(abi.SYMMETRIC, out.transposed() if is_upper else out, conjugates)
    return Schedule(workers=0), draft.plan(spec)


def _multiply(draft: Draft, spec: KernelSpec, a: Matrix, b: Matrix, out: Matrix) -> None:
    (batch, m, n), k = out.shape, a.shape[COLUMNS]
    writer = Writer(abi.Blas3Args, False, batch=batch, m=m, n=n, k=k, alpha=1)
    for role, matrix, major in zip(("a", "b", "out"), (a, b, out), spec.layout + "r", strict=True):
        writer.matrix(writer.arguments, role, matrix, major)
    if draft.call.is_rank_update:
        writer.relocate(writer.arguments, "alpha", "alpha")
    draft.steps.append(writer.step(spec.name))
    draft.seconds += _cutlass_seconds(spec, Workload(batch, m, n, k, out.dtype.bytes), draft.gpu)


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
