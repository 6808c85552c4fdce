"""The sparse kernels' catalog and plans. The emulator runs those from their launch arguments."""

import random
import re
from dataclasses import replace

import pytest
import torch

from tests.support.emulator import sparse as emulated_sparse  # noqa: F401
from tests.support.emulator.gpu import CPU, EmulatedGpu
from tests.support.quantized_cases import BF16, E4M3, F32
from tests.support.sparse_cases import SparseValues, pruned
from torch_cutlass import explain, options
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.catalog.rules import why_illegal
from torch_cutlass.ops.sparse import compress_2to4, sparse_gemm
from torch_cutlass.planner.gemm import long_sums
from torch_cutlass.planner.plan import PlanError
from torch_cutlass.testing.cases import Size
from torch_cutlass.testing.cases import sparse as sparse_cases
from torch_cutlass.testing.verifier import Verifier

OPS = ["sparse_gemm"]
SHIPPED = list(Manifest(ops=OPS))
LARGEST = SHIPPED[0]
TF32 = {"dtype_a": "tf32", "dtype_b": "tf32", "dtype_out": "f32"}


class TestEmulated(SparseValues):
    device = "cpu"

    @pytest.fixture(autouse=True)
    def _gpu(self, monkeypatch):
        with EmulatedGpu(monkeypatch, Manifest(ops=["gemm", *OPS])) as gpu:
            yield
        assert gpu.plans


@pytest.fixture(scope="module")
def space():
    return list(Manifest(ops=OPS, level="1122"))


def stand_ins(m, n, k, dtype=BF16):
    """As a linear layer's."""
    a, x = (torch.empty(rows, k, dtype=dtype, device="meta") for rows in (m, n))
    return *compress_2to4(a), x.T


def planned(*sizes, dtype=BF16, gpu="H200", **keywords):
    return explain("sparse_gemm", *stand_ins(*sizes, dtype), gpu=gpu, **keywords)


def test_the_space_is_legal_distinct_and_wide(space):
    assert len({spec.name for spec in space}) == len(space)
    assert not any(map(why_illegal, [*space, *SHIPPED]))
    assert {s.dtype_a for s in space} == {"bf16", "f16", "tf32", "e4m3", "e5m2", "s8", "u8"}
    assert {s.schedule for s in space} == {"cooperative", "pingpong", "plain"}
    assert any(s.fast_accum for s in space)
    assert any(s.traits for s in space)
    assert set(Manifest(ops=OPS, level="0")) < set(space)
    assert not list(Manifest([100], OPS, "max"))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"tile": (128, 128, 128)}, "reads the stored metadata"),
        ({"tile": (256, 256, 64)}, "would spill"),
        ({"tile": (64, 128, 64)}, "multiple of 64 rows"),
        ({"tile": (64, 128, 64), "schedule": "plain", "cluster": (1, 8, 1)}, "part of `meta`"),
        (TF32 | {"tile": (128, 48, 32)}, "whole swizzle periods"),
        ({"stages": 6}, "do not fit"),
        ({"dtype_b": "f16"}, "the operands must be"),
        ({"fast_accum": True}, "for FP8"),
        ({"traits": ("acc16",)}, "take f16 operands"),
        ({"family": "dsl"}, "only the cutlass family"),
    ],
)
def test_illegal_specs(fields, reason):
    assert reason in why_illegal(replace(LARGEST, **fields))


def test_forced_kernels_pass_their_cases(monkeypatch, space):
    monkeypatch.setattr(sparse_cases, "SIZES", (Size(70, 24, 136), Size(9, 21, 39)))
    specs = [*SHIPPED, *random.Random(0).sample(space, 40)]
    with EmulatedGpu(monkeypatch, dict.fromkeys(specs)) as gpu:
        for spec in specs:
            assert Verifier(spec, CPU, repeat=1).faults(spec) == []
            assert gpu.plans[-1].kernel == spec.name
            assert not gpu.plans[-1].copies


def test_tiles_suit_the_columns():
    large, few = planned(8192, 8192, 8192), planned(8192, 8, 8192)
    assert (large.spec.tile[0], few.spec.tile[:2]) == (256, (64, 16))
    assert len(large.steps) == len(few.steps) == 1


def test_only_what_tma_cannot_read_is_copied():
    values, meta, b = stand_ins(4096, 4096, 4096)
    assert explain("sparse_gemm", values, meta, b.contiguous(), gpu="H100").copies == ()
    assert planned(4096, 4096, 4104).copies == ("values",)
    assert planned(4096, 4096, 4095).copies == ("b",)


def test_a_wave_is_about_square():
    schedule = planned(32768, 32768, 4096).steps[0].arguments.schedule
    assert schedule.workers == 66
    assert 4 <= schedule.group <= 16


def test_a_margin_leaves_sms_free():
    with options(sm_margin=33):
        plan = planned(8192, 8192, 1024)
    assert 97 < plan.steps[0].arguments.schedule.workers * plan.spec.cluster_size <= 99


def test_fast_sums_need_asking_and_yield_to_batch_invariance():
    sizes = (8192, 8192, 8192)
    assert not planned(*sizes, dtype=E4M3).spec.fast_accum
    assert planned(*sizes, dtype=E4M3, fast_accum=True).spec.fast_accum
    with options(batch_invariant=True):
        assert not planned(*sizes, dtype=E4M3, fast_accum=True).spec.fast_accum


def test_fp16_sums_run_only_when_forced(monkeypatch):
    exact = next(s for s in SHIPPED if s.dtype_a == "f16" and s.layout == "rr")
    rough = replace(exact, layout="rc", traits=("acc16",))
    values, meta = compress_2to4(torch.zeros(8, 16, dtype=torch.float16))
    with EmulatedGpu(monkeypatch, [rough, exact]) as gpu:
        sparse_gemm(values, meta, torch.ones(8, 16, dtype=torch.float16).T)
    assert "only when forced by name" in gpu.plans[0].rejected[rough.name]


def test_refusals():
    with pytest.raises(PlanError, match=r"no kernel for 2:4 sparsity on the A100"):
        planned(8, 8, 16, gpu="A100")
    with pytest.raises(PlanError, match="set_float32_matmul_precision"):
        planned(8, 8, 16, dtype=F32)
    with pytest.raises(PlanError, match="M, N and K must be below"):
        planned(8, 1 << 30, 16)
    with options(family="dsl"), pytest.raises(PlanError, match="leave the family option unset"):
        planned(8, 8, 16)
    with pytest.MonkeyPatch.context() as patch:
        EmulatedGpu(patch, SHIPPED)
        with options(kernel=LARGEST.name), pytest.raises(PlanError, match="multiplies bfloat16 by"):
            planned(8, 8, 16, dtype=torch.int8)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_a_long_sum_is_split_into_fp32_terms(monkeypatch, dtype):
    monkeypatch.setattr(long_sums, "HIDDEN_CHAINS", {"bf16": 1152})
    a = pruned(torch.randint(-1, 2, (70, 9001)).float(), 4).to(BF16)
    b, bias = torch.randint(-1, 2, (9001, 5)).to(BF16), torch.arange(70).to(dtype)
    with EmulatedGpu(monkeypatch, SHIPPED) as gpu:
        result = sparse_gemm(*compress_2to4(a), b, bias, out_dtype=dtype)
    assert torch.equal(result, (a.double() @ b.double() + bias[:, None]).to(dtype))
    assert gpu.plans[-1].steps[-1].arguments.terms == 4


def test_a_missing_kernel_names_its_build(monkeypatch):
    with pytest.raises(PlanError) as error:
        planned(8, 8, 16, dtype=E4M3, out_dtype=F32)
    level, name = re.search(r"--level (\d+) --include (\w+)`", str(error.value)).groups()
    assert [s.dtype_out for s in Manifest(ops=OPS, level=level, include=[name])] == ["f32"]
    command = "`torch-cutlass build --arch 90 --op sparse_gemm`"
    with EmulatedGpu(monkeypatch, []), pytest.raises(PlanError, match=command):
        sparse_gemm(*compress_2to4(torch.zeros(8, 16, dtype=BF16)), torch.ones(16, 8, dtype=BF16))
