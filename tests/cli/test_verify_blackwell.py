"""The cases of Blackwell's kernels: against the ops' references, and through the emulator."""

from dataclasses import replace

import pytest
import torch

from tests.support.emulator.gpu import CPU, EmulatedGpu
from tests.support.emulator.steps import run_plan
from tests.support.small_cases import shrink_cases
from torch_cutlass import options
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.catalog.microscaling import ATOM_BLOCKS, FORMATS
from torch_cutlass.cli.tuning.workloads import from_calls
from torch_cutlass.cli.verify import verify
from torch_cutlass.ops.dispatch.microscaling import microscaled
from torch_cutlass.ops.quantized.rounding import LARGEST
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.planning import tuning_key
from torch_cutlass.runtime.dispatch import record_plans
from torch_cutlass.testing.cases import cases_of, quantized
from torch_cutlass.testing.cases import microscaled as microscaled_cases
from torch_cutlass.testing.operands import torch_dtype
from torch_cutlass.testing.verifier import by_kind

pytestmark = pytest.mark.filterwarnings("ignore::torch_cutlass.runtime.notices.NeverRunWarning")

SHIPPED = [spec for spec in Manifest([100]) if spec.is_blackwell]
# Kernels for fp16 differ from those for bf16 only in a dtype.
KINDS = [alike[0] for alike in by_kind(SHIPPED) if "_f16_" not in alike[0].name]
SCALED = [spec for spec in KINDS if spec.op == "scaled_gemm"]
MICROSCALED = {(spec.operand.bits, spec.scale_type): spec for spec in SCALED if spec.scale_type}


def named(spec):
    return spec.name


@pytest.fixture
def gpu(monkeypatch):
    shrink_cases(monkeypatch)
    with EmulatedGpu(monkeypatch, KINDS, gpu="B200") as gpu:
        yield gpu


@pytest.mark.parametrize("spec", KINDS, ids=named)
def test_a_right_kernel_passes_and_reads_its_operands_in_place(gpu, spec):
    assert list(verify([spec], CPU, repeat=2)) == [(spec, [])]
    assert {plan.kernel for plan in gpu.plans} == {spec.name}
    assert not {"a", "b", "b_gate", "b_up"} & {*gpu.plans[0].copies}


@pytest.mark.parametrize("spec", MICROSCALED.values(), ids=named)
@pytest.mark.parametrize("name", ["scale_a", "scale_b"])
@pytest.mark.parametrize("distance", [1, 16], ids=["block", "row"])
def test_a_kernel_that_takes_a_neighbours_scale_fails(gpu, spec, name, distance):
    def run(plan, tensors, *others):
        moved = tensors[name].view(torch.uint8).roll(-distance).view(tensors[name].dtype)
        return run_plan(plan, tensors | {name: moved}, *others)

    gpu.run = run
    [(_, faults)] = verify([spec], CPU)
    assert len(faults) == len(list(cases_of(spec)))


@pytest.mark.parametrize("spec", MICROSCALED.values(), ids=named)
def test_tune_repeats_a_recorded_call_as_the_same_problem(gpu, spec):
    case = next(cases_of(spec))
    with options(family=spec.family), record_plans() as calls:
        case(case.operands(CPU))
        [workload] = from_calls(calls, CPU)
        assert workload(*workload.operands).isfinite().all()
    assert len(workload.operands) == len(case.tensors)
    assert len({tuning_key(call.problem, call.options) for call in calls}) == 1


@pytest.mark.parametrize("spec", SCALED, ids=named)
def test_the_expected_results_are_the_references(monkeypatch, spec):
    shrink_cases(monkeypatch)
    for case in cases_of(spec):
        [(ours,)], [reference] = case.expected(CPU), case(case.operands(CPU))
        assert ours.dtype == reference.dtype
        assert ours.float().equal(reference.float()), str(case)


@pytest.mark.parametrize(
    "spec", [x for x in SCALED if x.dtype_out in ("e4m3", "e5m2", "s8")], ids=named
)
def test_an_8_bit_result_saturates_at_both_ends_but_not_everywhere(spec):
    largest = LARGEST[torch_dtype(spec.dtype_out)]
    small = (x for x in cases_of(spec) if x.size == quantized.BLACKWELL.unaligned)
    results = [case.expected(CPU)[0][0].float() for case in small]
    assert any(x.min() <= -largest and x.abs().median() < x.max() == largest for x in results)


@pytest.mark.parametrize("spec", MICROSCALED.values(), ids=named)
def test_fp32_holds_every_partial_sum_of_the_longest_k(spec):
    case = replace(next(cases_of(spec)), size=quantized.BLACKWELL.long_k._replace(m=16, n=16))
    tensors = case.operands(CPU)
    a = microscaled(tensors["a"], tensors["scale_a"])
    b = microscaled(tensors["b"].T, tensors["scale_b"])
    sums = microscaled_cases.GLOBAL_SCALE * (a[:, None] * b).cumsum(2)
    assert not (sums * 2**7).frac().any()
    assert sums.abs().max() < 2**16


def test_each_k_ends_inside_a_block_of_scales_and_inside_an_atom():
    for recipe in FORMATS:
        for size in quantized.BLACKWELL:
            assert size.k % recipe.block
            assert -(-size.k // recipe.block) % ATOM_BLOCKS


def test_the_sizes_are_ragged_and_reuse_each_accumulator_for_every_shipped_tile():
    for spec in (spec for spec in SHIPPED if not spec.ragged):
        size, (tile_m, tile_n, _) = next(cases_of(spec)).size, spec.tile
        blocks = -(-size.m // tile_m) * -(-size.n // tile_n) * spec.mma_blocks
        assert blocks > 4 * GPUS["B200"].sms, spec.name
        assert size.m % tile_m, spec.name
        assert size.n % tile_n, spec.name
