"""Random epilogues in built kernels and finishes, against the float64 reference."""

from unittest.mock import patch

import pytest
import torch

import torch_cutlass
from tests.support.capabilities import this_gpu
from tests.support.epilogues.graphs import SEEDS, has_backward, random_epilogue
from tests.support.epilogues.pack import COMMAND, kernel_for, pack_path, sample_for, splits_k
from tests.support.epilogues.samples import backward_sample, random_sample
from torch_cutlass.ops.fused.epilogue_call import call_of
from torch_cutlass.ops.fused.epilogue_launches import launched
from torch_cutlass.planner.plan import FINISH
from torch_cutlass.runtime import packs
from torch_cutlass.runtime.dispatch import record_plans
from torch_cutlass.runtime.settings import forget_plans

SHAPES = ((333, 203), (2, 512, 1024))


@pytest.fixture(scope="module", autouse=True)
def _loaded():
    if this_gpu().arch != 90:
        pytest.skip("the pack is for Hopper")
    if not pack_path().exists():
        pytest.skip(f"build {pack_path()} with `{COMMAND}`")
    with patch.dict(packs._added), patch.dict(packs._finishes):
        built = set(packs.load_pack(pack_path()))
        assert built == set(map(kernel_for, SEEDS)), f"the pack is stale: run `{COMMAND}`"
        yield
    forget_plans()


def checked(sample, **options):
    """Runs it twice, for the same bits. Returns the plan."""
    wanted = " ".join(x.name for x in sample.outputs if x.is_optional)
    call = call_of(sample.epilogue.text, wanted, sample.activation)
    tensors = [sample.tensors[name] for name in call.names]
    with torch_cutlass.options(**options), record_plans() as calls:
        first, second = launched(call, *tensors), launched(call, *tensors)
    sample.check(first)
    for x, y in zip(first, second, strict=True):
        assert x.view(torch.uint8).equal(y.view(torch.uint8))
    return calls[0].plan


def finishes(plan, sample):
    steps = (step for step in plan.steps if step.entry == FINISH)
    return any(step.arguments.epilogue.id == sample.epilogue.id for step in steps)


@pytest.mark.parametrize("case", ["ragged", "aligned", "waves", "split"])
@pytest.mark.parametrize("seed", SEEDS)
def test_the_kernel(seed, case):
    spec, sample = kernel_for(seed), sample_for(seed, case, device="cuda")
    plan = checked(sample, kernel=spec.name)
    assert not finishes(plan, sample)
    assert case != "split" or spec.schedule == "pingpong" or splits_k(plan)


@pytest.mark.parametrize("seed", [x for x in SEEDS if kernel_for(x).schedule != "decode"])
def test_whole_tiles_one_after_another(seed):
    sample = sample_for(seed, "aligned", device="cuda")
    checked(sample, kernel=kernel_for(seed).name, sm_margin=this_gpu().sms - 4)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_finish(seed):
    samples = [random_sample(seed, shape, device="cuda") for shape in SHAPES]
    samples.append(random_sample(seed, (18, 20), 4096, dtype=torch.float32, device="cuda"))
    for sample in samples:
        assert finishes(checked(sample, family="cutlass"), sample)


@pytest.mark.parametrize("seed", [x for x in SEEDS if has_backward(random_epilogue(x))])
def test_the_backward_finish(seed):
    for shape in SHAPES:
        sample = backward_sample(seed, shape, device="cuda")
        assert finishes(checked(sample), sample)
