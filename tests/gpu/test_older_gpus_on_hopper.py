"""The kernels and plans of older GPUs on Hopper, which the planner takes for each of them."""

from dataclasses import replace

import pytest
import torch

from tests.support.cases import normal, wide
from tests.support.complex_cases import (
    COMPLEX_DTYPES,
    CONJUGATIONS,
    assert_exact,
    gaussian_integers,
    viewed,
)
from tests.support.older_gpus import products
from tests.support.older_gpus.hopper_pack import EVERY_GPU, OLDER_GPUS, kernels_of, pack_path
from torch_cutlass import gemm
from torch_cutlass.cli.verify import verify
from torch_cutlass.runtime import devices, packs, verification
from torch_cutlass.runtime.dispatch import record_plans
from torch_cutlass.runtime.settings import forget_plans
from torch_cutlass.testing.operands import tf32_allowed


@pytest.fixture
def gpu(request, monkeypatch):
    name = request.param
    hopper = devices.describe(torch.cuda.current_device())
    if hopper.arch != 90:
        pytest.skip("these packs are assembled for Hopper")
    if not pack_path(name).exists():
        pytest.skip("`python -m tests.support.older_gpus.hopper_pack` builds the packs")
    older = replace(EVERY_GPU[name], name=f"{name} on {hopper.name}")
    monkeypatch.setattr(devices, "describe", lambda index: older)
    monkeypatch.setattr(verification, "warn_once", lambda *notice: None)
    monkeypatch.setattr(packs, "_added", {})
    assert packs.load_pack(pack_path(name)) == kernels_of(name), "the pack is from other sources"
    with record_plans() as calls:
        yield name
    assert {call.plan.spec.arch for call in calls if call.plan.spec} == {older.arch}
    forget_plans()


on_each = pytest.mark.parametrize("gpu", OLDER_GPUS, indirect=True)


@pytest.mark.parametrize("gpu", EVERY_GPU, indirect=True)
def test_every_kernel_is_exact_under_every_split(gpu):
    specs = kernels_of(gpu)
    found = verify(specs, torch.device("cuda", torch.cuda.current_device()))
    faults = {spec.name: wrong for spec, wrong in found}
    assert len(faults) == len(specs)
    assert {name: wrong for name, wrong in faults.items() if wrong} == {}


@on_each
def test_every_dtype_is_exact_at_any_size_and_alignment(gpu):
    products.check_every_dtype("cuda")


@on_each
def test_a_training_step_is_exact(gpu):
    products.check_training_step("cuda")


@on_each
def test_a_row_has_the_same_bits_in_any_batch(gpu):
    products.check_batch_invariance("cuda")


@on_each
def test_complex_products_are_exact(gpu):
    for dtype in COMPLEX_DTYPES:
        shapes = ((70, 45), (45, 131))
        operands = [gaussian_integers(*shape, dtype=dtype, device="cuda") for shape in shapes]
        for bits in CONJUGATIONS:
            a, b = map(viewed, operands, bits)
            assert_exact(gemm(a, b), a.cpu() @ b.cpu())


@on_each
def test_the_error_is_at_most_twice_pytorchs(gpu):
    """Small integers would not show a product that is rounded before it is added."""
    shapes = ((1024, 192), (192, 1536))
    floats = (torch.bfloat16, torch.float16, torch.float32)
    for dtype, is_tf32 in (*((dtype, False) for dtype in floats), (torch.float32, True)):
        a, b = (normal(*shape, dtype=dtype, device="cuda") for shape in shapes)
        with tf32_allowed(is_tf32):
            ours, theirs = ((wide(x) - wide(a) @ wide(b)).norm() for x in (gemm(a, b), a @ b))
        assert ours <= 2 * theirs, dtype
    a, b = (normal(*shape, device="cuda") for shape in shapes)
    exact = wide(a) @ wide(b)
    assert (wide(gemm(a, b, out_dtype=torch.float32)) - exact).norm() <= 2**-18 * exact.norm()
