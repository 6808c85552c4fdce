"""The BLAS 3 plans: run by the emulator with `mirror`'s own source, and what they choose."""

import ctypes
from functools import cache, partial

import pytest
import torch

import torch_cutlass
from tests.support import HOST_CUDA
from tests.support.blas3_cases import (
    BROADCAST,
    DTYPES,
    EDGES,
    STRIDES,
    Case,
    rank_updates,
    variants,
)
from tests.support.emulator import steps as emulator
from tests.support.emulator.blas3 import STEPS, run_mirror
from tests.support.emulator.gpu import CPU, EmulatedGpu
from torch_cutlass.catalog import abi, blas3
from torch_cutlass.catalog.manifest import PACKS, Manifest
from torch_cutlass.codegen.toolchain import CSRC, host_compiler, nvcc, run
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.plan import PlanError
from torch_cutlass.planner.problem import Options
from torch_cutlass.runtime.calls import Operand
from torch_cutlass.runtime.operators import OPERATORS
from torch_cutlass.testing.cases import Size, Sizes
from torch_cutlass.testing.cases import blas3 as blas3_cases
from torch_cutlass.testing.verifier import Verifier

GPU = GPUS["H200"]
BF16, F64, C128 = torch.bfloat16, torch.float64, torch.complex128
OWN = list(Manifest([90], PACKS["blas3"]))
# One tile of each kind of GEMM keeps planning quick.
PLAIN = list(
    {
        (spec.dtype_a, spec.dtype_out, spec.layout, spec.operand_alignment): spec
        for spec in Manifest([90], ["gemm", "complex_gemm"])
        if spec.schedule in ("cooperative", "simt", "tensorop") and not spec.traits
    }.values()
)
TRIANGLE = "dsl_sm90_triangular_gemm_bf16_rc_128x256x64_2x1x1_cooperative"


@pytest.fixture(scope="module")
def host_mirror(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirror")
    (folder / "mirror.cpp").write_text('#include "launcher/mirror.cu"\n')
    search = (f"-I{HOST_CUDA}", f"-I{CSRC}")
    flags = ("-std=c++17", "-shared", "-cudart=none", "-cudadevrt=none", "-Xcompiler=-fPIC,-O1")
    command = (nvcc().path, "-ccbin", host_compiler().path, *flags, *search)
    run([*command, "mirror.cpp", "-o", "mirror.so"], cwd=folder)
    return ctypes.CDLL(str(folder / "mirror.so")).tc_mirror


@pytest.fixture(autouse=True)
def _steps(monkeypatch):
    for kind, step in STEPS.items():
        monkeypatch.setitem(emulator.OTHER_STEPS, kind, step)


@pytest.fixture
def _real_mirror(_steps, host_mirror, monkeypatch):
    def step(memory, _, args):
        for matrix in (args.source, args.c, args.out):
            assert not matrix.data or memory.matrix(matrix, (args.batch, args.m, args.n)).numel()
        assert host_mirror(ctypes.byref(args)) == 0

    monkeypatch.setitem(emulator.OTHER_STEPS, abi.MirrorArgs, step)


@cache
def defaults(op):
    return {x.name: x.default_value for x in OPERATORS[op].schema.arguments}


def pose(case, tensors):
    operands = {name: Operand.of(x) for name, x in tensors.items()}
    return OPERATORS[case.op].pose(defaults(case.op) | case.keywords | operands)


def check(case, tensors, plan):
    case.check(*emulator.run_plan(plan, tensors, defaults(case.op) | case.keywords), tensors)


def check_every_route(case, tensors):
    problem = pose(case, tensors)
    plain = problem.plan(PLAIN, GPU, Options())
    check(case, tensors, plain)
    if plain.spec:
        ranked, _ = problem.candidates(OWN, GPU, Options())
        for plan in {plan.spec.layout: plan for _, plan in ranked}.values():
            check(case, tensors, plan)


@pytest.mark.usefixtures("_real_mirror")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_variant_is_exact_over_several_tiles(dtype):
    for case in variants(75, 24):
        check_every_route(case, case.tensors(dtype))


@pytest.mark.usefixtures("_real_mirror")
@pytest.mark.parametrize("strides", STRIDES)
@pytest.mark.parametrize("dtype", [BF16, C128], ids=str)
def test_batches_broadcast_with_any_strides(dtype, strides):
    for case in variants(8, 5, BROADCAST):
        check_every_route(case, case.tensors(dtype, strides))


@pytest.mark.usefixtures("_real_mirror")
@pytest.mark.parametrize("dtype", [BF16, F64], ids=str)
def test_empty_and_single_axes_and_any_c(dtype):
    for case in EDGES:
        check_every_route(case, case.tensors(dtype))


@pytest.mark.parametrize("size", [(520, 1032), (269, 1032)])
def test_every_schedule_of_the_triangle_is_exact(size):
    case = next(rank_updates(*size))
    tensors = case.tensors(BF16)
    ranked, _ = pose(case, tensors).candidates(OWN, GPU, Options(kernel=TRIANGLE))
    assert {(x.schedule.cluster_split > 1, x.schedule.stream_k_workers > 0) for x, _ in ranked} == {
        (False, False),
        (True, False),
        (False, True),
    }
    for _, plan in ranked:
        check(case, tensors, plan)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_a_long_rank_update_adds_its_chunks_in_turn(dtype):
    longest = []
    for case in rank_updates(9, 700):
        tensors = case.tensors(dtype)
        ranked, _ = pose(case, tensors).candidates(OWN, GPU, Options())
        for _, plan in ranked:
            longest.append(max(x.arguments.k for x in plan.steps if x.entry == plan.kernel))
            check(case, tensors, plan)
    assert max(longest) <= 256


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_a_very_long_rank_update_is_left_to_a_gemm(dtype):
    problem = pose(Case("syrk", {}), {"a": torch.empty(64, 1 << 22, dtype=dtype, device="meta")})
    plan = problem.plan([*OWN, *PLAIN], GPU, Options())
    assert plan.spec.op == "gemm"
    assert max(x.arguments.terms for x in plan.steps if x.entry == "finish") >= 32
    if dtype == BF16:
        assert problem.plan(OWN, GPU, Options(kernel=TRIANGLE)).kernel == TRIANGLE


def test_mirror_refuses_what_it_cannot_do(host_mirror):
    case = Case("symm", {"a": (4, 4), "b": (4, 2)})
    step = pose(case, case.tensors(F64)).plan(PLAIN, GPU, Options()).steps[0]
    for field, value in (("n", 3), ("form", abi.GENERAL)):
        arguments = abi.MirrorArgs.from_buffer_copy(step.arguments)
        setattr(arguments, field, value)
        assert host_mirror(ctypes.byref(arguments)) == -2


def test_verify_reaches_every_variant_and_sees_a_fault(monkeypatch):
    small = Size(19, 11, 13, (2,))
    monkeypatch.setattr(blas3_cases, "CUTLASS_SIZES", [small])
    monkeypatch.setattr(blas3_cases, "TRIANGLES", Sizes(*3 * [small], Size(24, 24, 520)))
    space = Manifest([90], blas3.OPS, "1002", ["*_c128_*_i16x8x4_*"])
    specs = [*{(s.op, s.dtype_a, s.layout): s for s in OWN}.values(), *list(space)[::3]]
    verifiers = [Verifier(spec, CPU, repeat=1) for spec in specs]
    with EmulatedGpu(monkeypatch, specs) as gpu:
        for spec, verifier in zip(specs, verifiers, strict=True):
            gpu.plans.clear()
            assert verifier.faults(spec) == []
            assert {(plan.kernel, plan.copies) for plan in gpu.plans} == {(spec.name, ())}
        gpu.plans.clear()
        verifiers[0].faults(specs[0])
        assert any(
            plan.steps[0].arguments.schedule.cluster_split > 1
            for plan in gpu.plans
            if plan.steps[0].entry != "clear"
        )

        def forgetful(memory, spec, args):
            args.form = abi.TRIANGULAR
            run_mirror(memory, spec, args)

        monkeypatch.setitem(emulator.OTHER_STEPS, abi.MirrorArgs, forgetful)
        assert "wrong" in verifiers[0].faults(specs[0])[0]


def explained(op, *shapes, dtype=BF16, gpu="H200", **keywords):
    tensors = map(partial(torch.empty, dtype=dtype, device="meta"), shapes)
    return torch_cutlass.explain(op, *tensors, gpu=gpu, **keywords)


@pytest.mark.parametrize("shape", [(3072, 768), (5120, 5120), (16, 2048, 1024)])
def test_a_large_syrk_is_one_launch_of_the_triangle(shape):
    plan = explained("syrk", shape)
    assert (plan.spec.op, plan.copies) == ("triangular_gemm", ())
    assert [step.entry for step in plan.steps if step.entry != "clear"] == [plan.kernel]


@pytest.mark.parametrize(
    ("op", "dtype", "kernel_op"),
    [
        ("syrk", torch.float32, "syrk"),
        ("syrk", C128, "syrk"),
        ("trmm", F64, "trmm"),
        ("trmm", BF16, "gemm"),
        ("symm", BF16, "gemm"),
        ("syr2k", BF16, "gemm"),
    ],
)
def test_a_kernel_that_knows_the_triangle_wins_where_there_is_one(op, dtype, kernel_op):
    shapes = [(4000, 4000)] * (1 if op == "syrk" else 2)
    assert explained(op, *shapes, dtype=dtype).spec.op == kernel_op


def test_other_gpus_and_too_many_batches_take_the_plain_gemm():
    assert explained("syrk", (512, 512), gpu="A100").spec.op == "gemm"
    plan = explained("syrk", (70000, 8, 8), dtype=F64)
    assert plan.spec.op == "gemm"
    assert "its grid holds 65535 batches" in " ".join(plan.rejected.values())


def test_options_are_obeyed_or_refused_with_the_reason():
    with torch_cutlass.options(family="cutlass"):
        assert explained("syrk", (4000, 4000)).family == "cutlass"
    with torch_cutlass.options(batch_invariant=True):
        assert explained("syrk", (4000, 4000)).spec.op == "gemm"
    with torch_cutlass.options(sm_margin=32, kernel=TRIANGLE):
        assert explained("syrk", (4000, 4000)).steps[-1].arguments.schedule.workers <= 50
        with pytest.raises(PlanError, match=r"^syrk: .*it multiplies bfloat16, not float64"):
            explained("syrk", (8, 8), dtype=F64)
        with pytest.raises(PlanError, match=r"^symm: .*it computes triangular_gemm"):
            explained("symm", (8, 8), (8, 8))


def test_inexact_arithmetic_runs_only_when_forced():
    specs = list(Manifest([90], ["syrk"], "2", ["*3xtf32", "*_tf32_*"]))
    case = Case("syrk", {"a": (8, 8)})
    problem = pose(case, case.tensors(torch.float32))
    with pytest.raises(PlanError, match=r"^syrk: .*torch-cutlass build --arch 90"):
        problem.plan(specs, GPU, Options())
    assert problem.plan(specs, GPU, Options(allow_tf32=True)).spec.dtype_a == "tf32"
    forced = next(spec for spec in specs if spec.dtype_a == "f32")
    assert problem.plan(specs, GPU, Options(kernel=forced.name)).spec == forced
