"""Our Hopper space of plain and FP8 products, beside that of CUTLASS's own generator."""

from collections import Counter
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from torch_cutlass.catalog.dtypes import DTYPES
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.catalog.rules import why_illegal
from torch_cutlass.catalog.spaces.sm90 import why_pruned
from torch_cutlass.catalog.spec import KernelSpec

generator = pytest.importorskip("cutlass_library.generator")

LEVELS = ("0", "111", "1201")
FP8 = ("e4m3", "e5m2")
EPILOGUES = {"NoSmemWarpSpecialized": ("direct",), "EpilogueTransposed": ("transposed",)}


class Theirs(NamedTuple):
    a: str
    b: str
    c: str
    out: str
    sums: str
    layout: str
    alignment: int | None
    tile: tuple
    cluster: tuple
    schedule: str
    epilogue: str
    is_stream_k: bool


def theirs_at(level):
    found = []
    manifest = SimpleNamespace(
        append=found.append, kernel_filter="*", get_instantiation_level=lambda **_: int(level)
    )
    for types in ("16b", "tf32", "int8", "fp8"):
        for variant in ("gemm", "alignx_gemm"):
            getattr(generator, f"GenerateSM90_TensorOp_{types}_WGMMA_{variant}")(manifest, "13.0")
    return {
        Theirs(
            # One is rounded as it loads, and the other has been.
            *(x.element.name.replace("f32", "tf32").replace("ttf", "tf") for x in (op.A, op.B)),
            *(op.C.element.name, op.D.element.name, op.accumulator_type().name),
            (op.A.layout.name[0] + op.B.layout.name[0]).lower(),
            op.A.alignment if "CpAsync" in op.kernel_schedule.name else None,
            *map(tuple, (op.tile_description.tile_shape, op.tile_description.cluster_shape)),
            *(op.kernel_schedule.name, op.epilogue_schedule.name),
            op.tile_scheduler.name == "StreamK",
        )
        for op in found
    }


def as_ours(kernel):
    """Their results are column-major and ours row-major, which changes no other choice."""
    is_fp8 = kernel.a in FP8
    styles = [name for name in ("pingpong", "cooperative") if name in kernel.schedule.lower()]
    return KernelSpec(
        *("scaled_gemm" if is_fp8 else "gemm", "cutlass", 90, kernel.a, kernel.b, kernel.out),
        *(kernel.layout, kernel.tile, styles[0] if styles else "plain", kernel.cluster),
        alignment=kernel.alignment,
        fast_accum="FastAccum" in kernel.schedule,
        scheduler="streamk" if kernel.is_stream_k else None,
        no_source=kernel.c == "void" and not is_fp8,
        traits=EPILOGUES.get(kernel.epilogue, ()) + ("acc16",) * (kernel.sums == "f16"),
    )


def why_only_theirs(kernel, level):
    spec = as_ours(kernel)
    if kernel.schedule == "ScheduleAuto":
        return "an automatic schedule is another name for one that is listed"
    if kernel.a in FP8 and kernel.c != "void":
        return "scaled_gemm has a bias in place of a source"
    if kernel.a not in FP8 and "8" in kernel.out:
        return "an 8-bit result needs scales, so it is scaled_gemm's"
    return why_illegal(spec) or (why_pruned(spec) if len(level) < 4 else None)


# Those of `why_illegal` and `why_pruned` that their generator does not share.
OUR_RULES = {
    "the cp.async main loop masks its first step, even in mid-K",
    "stream-K clears its locks for the unswapped sizes",
    "only the TMA epilogue takes scales and groups, and only TMA's main loops feed it",
    "an epilogue with no bias needs its source to take one",
    "only TMA's main loop transposes TF32",
    "the accumulators would spill",
    "a persistent kernel hides its TMA stores, and not its direct ones",
}


def why_only_ours(spec, theirs):
    """`theirs` are all that they have at the level, as our specs."""
    for differs, reason in (
        ("c16" in spec.traits, "gemm takes a 16-bit `c` beside an FP32 result"),
        (spec.scale_block, "their blockwise kernels come from another generator"),
        (
            spec.op == "scaled_gemm" and "s8" in (spec.dtype_a, spec.dtype_out),
            "int8 with scales is ours",
        ),
        ("acc16" in spec.traits and spec.dtype_out == "f32", "any sums can be stored as FP32"),
        (spec.alignment and spec.schedule == "pingpong", "they leave out pingpong with cp.async"),
        (
            spec.schedule == "plain" and spec.traits[:1] not in EPILOGUES.values(),
            "they give the plain schedule no TMA epilogue",
        ),
        (spec.cluster not in theirs.clusters, "our lowest level has three clusters"),
        (spec.tile[0] == 192, "they have no tile of three instructions"),
        (
            spec.tile[0] * spec.tile[1] * bits_of_result_and_source(spec) > 1 << 20
            and spec.traits[:1] not in EPILOGUES.values(),
            "they keep a TMA epilogue's whole tile within 128 KiB, though it is stored in parts",
        ),
        (
            theirs.is_pruned and spec not in theirs.specs and spec in theirs.unpruned,
            "they prune it",
        ),
    ):
        if differs:
            return reason
    return None


def bits_of_result_and_source(spec):
    bits = DTYPES[spec.dtype_out].bits
    return bits if spec.no_source or spec.op == "scaled_gemm" else 2 * bits


def ours_at(level):
    specs = Manifest(ops=["gemm", "scaled_gemm"], level=level)
    return {spec for spec in specs if spec.family == "cutlass" and spec.uses_tma}


@pytest.mark.parametrize("level", LEVELS)
def test_what_only_they_have_has_a_reason(level):
    ours, theirs = ours_at(level), theirs_at(level)
    reasons = Counter(why_only_theirs(x, level) for x in theirs if as_ours(x) not in ours)
    stated = {
        reason
        for reason in reasons
        if reason and reason.startswith(("an auto", "scaled_gemm has", "an 8-bit"))
    }
    assert reasons.keys() - stated <= OUR_RULES
    assert len(ours & set(map(as_ours, theirs))) > 50


@pytest.mark.parametrize("level", LEVELS)
def test_what_only_we_have_has_a_reason(level):
    def specs(level):
        return {as_ours(x) for x in theirs_at(level) if x.schedule != "ScheduleAuto"}

    known = specs(level)
    theirs = SimpleNamespace(
        specs=known,
        unpruned=specs(f"1{level[-3:]:0>3}"),
        is_pruned=len(level) < 4,
        clusters={spec.cluster for spec in known if not spec.alignment},
    )
    assert [x.name for x in ours_at(level) - known if not why_only_ours(x, theirs)] == []
