"""Our Blackwell kernel and its plans on Hopper, with stand-ins for the new instructions."""

from dataclasses import replace

import pytest
import torch

from tests.support.blackwell.hopper_pack import pack_path
from tests.support.blackwell.samples import SAMPLES
from tests.support.cases import assert_exact, integers, normal, wide
from torch_cutlass import gemm, gemm_, grouped_gemm, options
from torch_cutlass.cli.verify import verify
from torch_cutlass.runtime import devices, packs, verification
from torch_cutlass.runtime.settings import forget_plans
from torch_cutlass.testing.operands import tf32_allowed


@pytest.fixture(autouse=True)
def as_blackwell(monkeypatch):
    hopper = devices.describe(torch.cuda.current_device())
    if hopper.arch != 90:
        pytest.skip("the stand-ins are for Hopper")
    if not pack_path().exists():
        pytest.skip("`python -m tests.support.blackwell.hopper_pack` builds the stand-ins")
    monkeypatch.setattr(devices, "describe", lambda index: replace(hopper, arch=100))
    monkeypatch.setattr(verification, "warn_once", lambda *notice: None)
    monkeypatch.setattr(packs, "_added", {})
    assert packs.load_pack(pack_path()) == SAMPLES, "the stand-ins are from other sources"
    with options(family="dsl"):
        yield
    forget_plans()


@pytest.mark.parametrize("spec", SAMPLES, ids=lambda spec: spec.name)
def test_a_kernel_is_exact_under_both_schedules(spec):
    assert list(verify([spec], torch.device("cuda", torch.cuda.current_device()))) == [(spec, [])]


def test_tf32_is_rounded_as_it_loads():
    """Cutting the bits off would give 1."""
    a = torch.full((64, 64), 1 + 0.75 * 2**-10, device="cuda")
    with tf32_allowed(True):
        assert_exact(gemm(a, torch.eye(64, device="cuda").T), torch.full((64, 64), 1 + 2**-10))


def test_integer_scalars_keep_all_their_bits():
    a, b = (integers(*shape, dtype=torch.int8, device="cuda") for shape in ((40, 16), (16, 48)))
    c, alpha = integers(40, 48, dtype=torch.int32, device="cuda"), (1 << 24) + 1
    exact = alpha * (wide(a) @ wide(b)) - alpha * wide(c)
    assert torch.equal(gemm(a, b, c=c, alpha=alpha, beta=-alpha).cpu(), exact.cpu().long().int())


def test_gradients_add_up_in_place():
    a, b = integers(300, 264, device="cuda"), integers(300, 136, device="cuda")
    total = integers(264, 136, dtype=torch.float32, device="cuda")
    exact = wide(total) + wide(a).T @ wide(b)
    assert_exact(gemm_(total, a.T, b), exact)


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_an_activation_is_rounded_as_on_hopper(activation):
    a, b = integers(200, 136, device="cuda"), integers(136, 264, device="cuda")
    bias = normal(264, device="cuda")
    pre = (0.125 * wide(a) @ wide(b) + wide(bias)).bfloat16().double()
    exact = getattr(torch.nn.functional, activation)(pre)
    ours = gemm(a, b, bias, alpha=0.125, activation=activation)
    torch.testing.assert_close(wide(ours), exact, rtol=2**-8, atol=2e-5)


@pytest.mark.parametrize("ends", [[5], [0, 1, 7, 15], [3, 15, 16, 17, 40], [9, 9, 300]])
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
def test_groups_that_end_within_the_first_strip_are_stored_by_lanes(ends, out_dtype):
    a, b = integers(ends[-1], 72, device="cuda"), integers(len(ends), 136, 72, device="cuda").mT
    spans = enumerate(zip([0, *ends], ends, strict=False))
    exact = torch.cat([wide(a)[start:end] @ wide(b)[group] for group, (start, end) in spans])
    offs = torch.tensor(ends, dtype=torch.int32, device="cuda")
    assert_exact(grouped_gemm(a, b, offs, out_dtype=out_dtype), exact)
