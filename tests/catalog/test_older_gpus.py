"""What is enumerated, emitted and planned for GPUs before Hopper, and for an RTX 50 card."""

from dataclasses import replace

import pytest
import torch

from tests.support.emulator.gpu import EmulatedGpu
from tests.support.older_gpus import products
from tests.support.older_gpus.hopper_pack import OLDER_GPUS, kernels_of
from tests.support.plan_cases import A100, H100, Case, meta
from tests.support.small_cases import shrink_cases
from torch_cutlass.catalog.architectures import ARCHITECTURES
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.catalog.rules import why_illegal
from torch_cutlass.catalog.rules.sm80 import shared_bytes
from torch_cutlass.cli.verify import verify
from torch_cutlass.codegen import emit, toolchain
from torch_cutlass.codegen.objects import Objects
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.plan import PlanError
from torch_cutlass.runtime import verification

OPS = ("gemm", "complex_gemm")
# From NVIDIA's tables: the most shared memory of a block in KiB, and what its tensor cores take.
AMPERE = {"f16", "bf16", "tf32", "s8", "u8", "f64"}
TARGETS = {
    61: (48, set()),
    70: (96, {"f16"}),
    75: (64, {"f16", "s8", "u8"}),
    80: (163, AMPERE),
    86: (99, AMPERE),
    89: (99, AMPERE),
    120: (99, AMPERE),
}


def product(m, n, k, dtype=torch.float16, **keywords):
    return Case({"a": meta(m, k, dtype=dtype), "b": meta(n, k, dtype=dtype).T}, **keywords)


@pytest.fixture
def emulated(monkeypatch):
    monkeypatch.setattr(verification, "warn_once", lambda *notice: None)
    return lambda name: EmulatedGpu(monkeypatch, kernels_of(name), gpu=name)


@pytest.mark.parametrize("arch", TARGETS)
def test_kernels_keep_to_their_targets_types_and_memory(arch):
    kib, tensor_types = TARGETS[arch]
    shipped, space = list(Manifest([arch], OPS)), list(Manifest([arch], OPS, "0"))
    assert set(shipped) < set(space)
    assert len({spec.name for spec in space}) == len(space)
    assert not any(map(why_illegal, space))
    assert max(map(shared_bytes, space)) <= kib * 1024
    on_tensor_cores = [s for s in space if s.schedule == "tensorop" and s.op == "gemm"]
    assert {spec.dtype_a for spec in on_tensor_cores if not spec.traits} == tensor_types
    wanted = {"f16", "bf16", "f32", "f64", "s8", "c64", "c128"} | tensor_types
    assert {spec.dtype_a for spec in shipped if not spec.traits} == wanted


def test_each_digit_of_a_level_adds_kernels():
    def space(level):
        return set(Manifest([75], ["gemm"], level))

    least = space("0")
    assert all(least < space(level) for level in ("2", "10", "100", "1000"))


def test_simt_tiles_follow_from_their_constraints():
    [spec] = Manifest([75], include=["*_f32_rc_128x128x8_*simt*"])
    for changes, reason in (
        ({"tile": (128, 128, 16), "warp_tile": (32, 64, 16)}, "tile K of 8"),
        ({"tile": (64, 128, 8), "warp_tile": (16, 64, 8)}, "near square"),
        ({"warp_tile": (16, 16, 8)}, "2 to 8 warps"),
        ({"tile": (256, 128, 8), "warp_tile": (128, 64, 8)}, "registers of sums"),
        ({"stages": 3}, "sm_80's cp.async"),
        ({"traits": ("gaussian",)}, "traits must be"),
        ({"op": "complex_gemm"}, "complex types go with"),
    ):
        assert reason in why_illegal(replace(spec, **changes))


@pytest.mark.parametrize("name", ["A100", "T4"])
def test_every_dtype_is_exact_at_any_size_and_alignment(emulated, name):
    with emulated(name) as gpu:
        products.check_every_dtype("cpu")
        products.check_training_step("cpu")
    assert {plan.spec.schedule for plan in gpu.plans} == {"tensorop", "simt", "gemv"}


@pytest.mark.parametrize("name", ["A100", "T4"])
def test_verify_reaches_every_kernel(emulated, monkeypatch, name):
    shrink_cases(monkeypatch)
    # One layout of each, since the others differ only in their strides.
    specs = [spec for spec in kernels_of(name) if spec.layout == "rc" or spec.dtype_a == "f16"]
    with emulated(name) as gpu:
        assert not any(faults for _, faults in verify(specs, torch.device("cpu")))
    assert {plan.spec for plan in gpu.plans} >= set(specs)


@pytest.mark.parametrize("name", OLDER_GPUS)
def test_the_widest_alignment_that_the_sizes_allow_is_chosen(name):
    specs, gpu = kernels_of(name), GPUS[name]
    for size, alignment in ((4096, 8), (4094, 2), (4095, 1)):
        plan = product(size, size, size).plan(specs, gpu)
        assert (plan.spec.alignment, plan.copies, len(plan.steps)) == (alignment, (), 1)


def test_a_forced_kernel_says_which_size_it_cannot_take():
    [spec] = Manifest([80], include=["*_f16_rc_128x256*"])
    with pytest.raises(PlanError, match="8 elements at a time along K, which is 36"):
        product(64, 64, 36).plan([spec], A100, kernel=spec.name)


@pytest.mark.parametrize("name", OLDER_GPUS)
def test_few_tiles_split_a_long_k_unless_rows_must_keep_their_bits(name):
    specs, gpu = kernels_of(name), GPUS[name]
    first, *_, last = product(16, 512, 16384).plan(specs, gpu).steps
    assert (first.arguments.batch > 1, last.entry) == (True, "finish")
    plans = [product(m, 512, 16384).plan(specs, gpu, batch_invariant=True) for m in (1, 7, 4096)]
    assert len({plan.kernel for plan in plans}) == 1
    assert all(len(plan.steps) == 1 for plan in plans)


def test_an_rtx_50_card_gets_the_sm80_style_kernels():
    card = replace(GPUS["L40S"], name="RTX 5090", arch=120)
    plan = product(4096, 4096, 4096, torch.bfloat16).plan(list(Manifest([120])), card)
    assert (plan.spec.arch, plan.spec.schedule, plan.spec.alignment) == (120, "tensorop", 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_only_a_vector_gets_the_matrix_vector_kernel(dtype):
    for sizes, is_vector in (((1, 4096), True), ((4096, 1), True), ((2, 4096), False)):
        plan = product(*sizes, 4096, dtype).plan(gpu=H100)
        assert (plan.spec.schedule == "gemv", plan.copies) == (is_vector, ())
    assert product(1, 4096, 4096, dtype).plan(batch_invariant=True).spec.schedule != "gemv"


@pytest.mark.parametrize(("arch", "words"), [(70, "tc::Shape<8, 8, 4>"), (61, "Shape<1, 1, 4>")])
def test_dropped_architectures_are_emitted_but_not_built(monkeypatch, arch, words):
    specs = [spec for spec in Manifest([arch]) if spec.schedule != "gemv"]
    assert words in emit.cutlass_source(specs)
    with pytest.raises(toolchain.BuildError, match=f"sm_{arch} needs CUDA 12"):
        Objects().add_kernels(specs)
    with pytest.raises(PlanError, match="needs CUDA 12"):
        product(8, 8, 8).plan([], replace(A100, arch=arch))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", f"{arch / 10}")
    with pytest.raises(toolchain.BuildError, match="needs CUDA 12"):
        toolchain.target_archs()
    assert ARCHITECTURES[arch].needs_cuda_12


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(("dtype", "largest"), [(torch.int8, 128), (torch.uint8, 255)])
@pytest.mark.parametrize("side", [8, 4096])
def test_no_integer_sum_is_long_enough_to_saturate(side, dtype, largest, batch_invariant):
    case = product(side, side, 140_001, dtype, out_dtype=torch.int32)
    plan = case.plan(gpu=A100, batch_invariant=batch_invariant)
    chains = [step.arguments.k for step in plan.steps if step.entry == plan.kernel]
    assert max(chains) * largest**2 < 1 << 31


def test_the_chunks_of_an_integer_sum_add_up():
    a, b = (torch.randint(0, 100, (rows, 33_300), dtype=torch.uint8) for rows in (3, 5))
    case = Case({"a": a, "b": b.T}, out_dtype=torch.int32)
    case.check(case.plan(gpu=A100, batch_invariant=True))
