"""The plans for random epilogues, run by the emulator, and with their finishes' real C++."""

from ctypes import byref
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from tests.support.emulator import steps
from tests.support.epilogues.graphs import FEW_SEEDS, SEEDS, has_backward, random_epilogue
from tests.support.epilogues.samples import backward_sample, dtype_for, kernel, random_sample
from tests.support.host_library import compiled_for_the_host
from tests.support.plan_cases import H100, SHIPPED
from torch_cutlass.catalog.epilogues.backward import backward
from torch_cutlass.catalog.epilogues.definitions.linear import LINEAR
from torch_cutlass.catalog.epilogues.graph import MATRIX
from torch_cutlass.catalog.shipped.custom import custom_kernels
from torch_cutlass.codegen.emit_epilogue import finish_source
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.plan import FINISH
from torch_cutlass.planner.planning import candidate_plans, make_plan
from torch_cutlass.planner.problem import Options

RAGGED, ALIGNED, BATCHED = (37, 43), (48, 64), (2, 3, 5, 24)
FP32 = [
    x for x in SHIPPED if (x.op, x.dtype_a, x.layout) == ("gemm", "f32", "rc") and x.alignment == 1
]


def fused(seed, arch=90):
    return list(custom_kernels(random_epilogue(seed), arch, dtype_for(seed), "rc"))


def plain(seed):
    return [kernel("gemm", "cooperative", "64x64", dtype_for(seed))]


def check(sample, specs, gpu=H100, **options):
    plan = make_plan(sample.problem, specs, gpu, Options(**options))
    sample.check_plan(plan)
    return plan


def own_finishes(plan, sample):
    finishes = (step.arguments for step in plan.steps if step.entry == FINISH)
    return [each for each in finishes if each.epilogue.id == sample.epilogue.id]


def with_odd_strides(sample):
    """Inputs start off any alignment, and matrices are column-major."""
    for name, x in sample.inputs.items():
        turned = x.mT if sample.epilogue.ports[name].kind == MATRIX else x
        spread = x.new_zeros(*turned.shape[:-1], 2 * turned.shape[-1] + 1)[..., 1::2].copy_(turned)
        sample.tensors[name] = spread if turned is x else spread.mT
    return sample


@pytest.mark.parametrize("seed", SEEDS)
def test_each_fused_kernel(seed):
    shapes = (RAGGED, ALIGNED, BATCHED)
    schedules = set()
    for index, spec in enumerate([*fused(seed), *fused(seed, 100)], seed):
        sample = random_sample(seed, shapes[index % 3])
        sample = with_odd_strides(sample) if index % 2 else sample
        plan = check(sample, [spec], GPUS["B200"] if spec.is_blackwell else H100)
        assert not own_finishes(plan, sample)
        schedules.add(spec.schedule)
    assert schedules == {"pingpong", "cooperative", "decode", "1sm", "2sm"}


@pytest.mark.parametrize("seed", FEW_SEEDS)
class TestPlans:
    def test_cutlass_and_a_finish(self, seed):
        sample = random_sample(seed, RAGGED)
        assert own_finishes(check(sample, SHIPPED, family="cutlass"), sample)

    @pytest.mark.parametrize("shape", [(0, 24), (0, 5, 24), (5, 0), (1, 24), (5, 2), (5, 1)])
    def test_sizes_of_zero_and_one(self, seed, shape):
        # The ops refuse a maximum of nothing.
        sample, epilogue = random_sample(seed, shape), random_epilogue(seed)
        if 0 in sample.shape:
            outputs = (x._replace(reduction=x.reduction and "sum") for x in epilogue.outputs)
            sample = replace(sample, epilogue=replace(epilogue, outputs=tuple(outputs)))
        check(sample, [*fused(seed), *plain(seed)])

    def test_weights_that_a_batch_shares(self, seed):
        sample = random_sample(seed, BATCHED)
        sample.tensors.update({x: t[0, 0] for x, t in sample.tensors.items() if x in ("b", "b_up")})
        assert check(sample, fused(seed)).steps[0].arguments.batch == 1

    @pytest.mark.parametrize("shape", [(3, 64), (150, 64)])
    def test_batch_invariant(self, seed, shape):
        check(random_sample(seed, shape, 2048), [*fused(seed), *plain(seed)], batch_invariant=True)


@pytest.fixture(scope="module")
def host_library(tmp_path_factory):
    graphs = list(map(random_epilogue, FEW_SEEDS))
    graphs += [backward(each) for each in graphs if has_backward(each)]
    source = finish_source([LINEAR, *graphs], "float")
    return compiled_for_the_host(source, tmp_path_factory.mktemp("finishes"))


@pytest.fixture(params=["emulated", "compiled"])
def _finish(request):
    if request.param == "emulated":
        yield
        return
    entry, statuses = request.getfixturevalue("host_library").tc_finish, set()
    with patch.object(steps, "run_finish", lambda _, args: statuses.add(entry(byref(args)))):
        yield
    assert statuses == {0}


@pytest.mark.usefixtures("_finish")
@pytest.mark.parametrize("seed", FEW_SEEDS)
class TestFinishes:
    def test_after_a_plain_kernel(self, seed):
        samples = [random_sample(seed, shape) for shape in (RAGGED, ALIGNED, BATCHED, (150, 88))]
        for sample in (*samples, with_odd_strides(random_sample(seed, BATCHED))):
            assert own_finishes(check(sample, plain(seed)), sample)

    def test_fp32_operands(self, seed):
        sample = random_sample(seed, RAGGED, dtype=torch.float32)
        assert own_finishes(check(sample, [*fused(seed), *FP32]), sample)

    def test_no_terms(self, seed):
        assert check(random_sample(seed, RAGGED, 0), fused(seed)).spec is None

    def test_a_long_k_in_chunks(self, seed):
        """With few terms a thread adds them all, and with many a block shares them."""
        sample, plans = random_sample(seed, (18, 20), 4096, dtype=torch.float32), {}
        for _, plan in candidate_plans(sample.problem, FP32, H100, Options()):
            if (terms := own_finishes(plan, sample)[0].terms) > 1:
                plans.setdefault(terms > 8, plan)
        assert True in plans
        for plan in plans.values():
            sample.check_plan(plan)


@pytest.mark.usefixtures("_finish")
@pytest.mark.parametrize("seed", [x for x in FEW_SEEDS if has_backward(random_epilogue(x))])
def test_the_backward_finish(seed):
    for sample in (backward_sample(seed, RAGGED), with_odd_strides(backward_sample(seed, BATCHED))):
        assert own_finishes(check(sample, plain(seed)), sample)
