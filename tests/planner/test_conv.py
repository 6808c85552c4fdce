"""Convolutions' plans, run from their launch arguments, and the planner's choices."""

from dataclasses import replace

import pytest
import torch

from tests.support.conv_cases import (
    CASES,
    FAR,
    LAYOUTS,
    Case,
    channels_last,
    check_quantized,
    window,
)
from tests.support.emulator import conv as emulated_conv  # noqa: F401
from tests.support.emulator.gpu import EmulatedGpu
from torch_cutlass import explain, options
from torch_cutlass.catalog.conv import kernels as conv
from torch_cutlass.catalog.levels import Level
from torch_cutlass.catalog.rules import why_illegal
from torch_cutlass.ops.conv import conv2d
from torch_cutlass.planner.conv import steps
from torch_cutlass.planner.conv.form import Form, written
from torch_cutlass.planner.plan import PlanError
from torch_cutlass.testing.cases import cases_of

BF16 = torch.bfloat16
SHIPPED = list(conv.shipped(90))
SCHEDULES = {
    "tma": ("pingpong", "cooperative"),
    "sm80": ("tensorop", "simt"),
    "direct": ("direct",),
}


def of_style(style):
    return [spec for spec in SHIPPED if spec.schedule in SCHEDULES[style]]


def meta(*shape, dtype=BF16):
    return channels_last(torch.empty(shape, dtype=dtype, device="meta"))


@pytest.mark.parametrize("style", SCHEDULES)
@pytest.mark.parametrize("case", CASES + FAR, ids=str)
def test_plans_are_exact(monkeypatch, case, style):
    is_refused = style == "tma" and (case in FAR or "groups" in case.keywords)
    # Each case meets three of the four layouts, one with each style.
    layout = LAYOUTS[((CASES + FAR).index(case) + list(SCHEDULES).index(style)) % len(LAYOUTS)]
    with EmulatedGpu(monkeypatch, SHIPPED if is_refused else of_style(style)) as gpu:
        case.check("cpu", BF16, layout)
    assert len(gpu.plans) == 3
    assert not (is_refused and gpu.plans[0].spec.uses_tma)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fp32_needs_no_padding(monkeypatch, layout):
    with EmulatedGpu(monkeypatch, of_style("sm80")) as gpu:
        CASES[5].check("cpu", torch.float32, layout)
    assert {step.entry for plan in gpu.plans for step in plan.steps}.isdisjoint({"clear"})


@pytest.mark.parametrize("style", SCHEDULES)
def test_batches_are_split_where_pixels_would_overflow(monkeypatch, style):
    monkeypatch.setattr(steps, "MAX_EXTENT", 40)
    with EmulatedGpu(monkeypatch, of_style(style)) as gpu:
        Case("conv2d", (5, 8, 4, 4), (8, 8, 3, 3), {"padding": 1}).check("cpu", BF16, channels_last)
    for plan in gpu.plans:
        assert [s.arguments.batch for s in plan.steps if s.entry == plan.kernel] == [2, 2, 1]


def test_a_huge_batch_takes_several_launches():
    plan = explain("conv2d", meta(5, 8, 1 << 15, 1 << 14), meta(8, 8, 1, 1), gpu="H100")
    assert [step.arguments.batch for step in plan.steps] == [2, 2, 1]
    assert plan.steps[2].arguments.x.data == 4 * 8 * 2 << 29


@pytest.mark.parametrize("style", SCHEDULES)
def test_no_channels_leave_the_bias(monkeypatch, style):
    x, weight, bias = (torch.ones(shape, dtype=BF16) for shape in ((2, 0, 3, 3), (8, 0, 2, 2), 8))
    with EmulatedGpu(monkeypatch, of_style(style)):
        assert torch.equal(conv2d(x, weight, bias), torch.ones(2, 8, 2, 2, dtype=BF16))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("bits", "trait"), [(8, "nc32hw32"), (4, "nc64hw64")])
def test_quantized_plans_are_exact(monkeypatch, bits, trait, interleaved):
    specs = [spec for spec in SHIPPED if spec.dtype_a == f"s{bits}"]
    specs = [replace(s, traits=("fprop", trait)) for s in specs] if interleaved else specs
    assert set(specs) <= set(conv.space(90, Level.parse("11")))
    with EmulatedGpu(monkeypatch, specs):
        check_quantized("cpu", bits, False, torch.int8, 4, channels_last, channels=128)
        check_quantized("cpu", bits, False, torch.int8, 8, window, channels=64)
        check_quantized("cpu", bits, True, torch.float32, 8, torch.Tensor.contiguous, channels=70)


def test_cases_reach_every_kernel():
    for spec in SHIPPED:
        for case in cases_of(spec):
            dtypes = [getattr(torch, spec.operand.torch_name)] * 2
            dtypes += [torch.float32 if spec.operand.is_integer else dtypes[0]] * 2
            tensors = [meta(*s, dtype=d) for s, d in zip(case.shapes, dtypes, strict=False)]
            with options(kernel=spec.name):
                plan = explain(case.op, *tensors, gpu="H100", **dict(case.scalars))
            assert plan.spec == spec


def test_channels_last_is_read_in_place_by_every_pass():
    x, weight = meta(32, 128, 28, 28), meta(128, 128, 3, 3)
    forward = explain("conv2d", x, weight, padding="same", gpu="H200")
    backward = explain("conv_transpose2d", x, weight, stride=2, gpu="H200")
    assert (forward.copies, len(forward.steps), forward.spec.traits) == ((), 1, ("fprop",))
    assert (backward.copies, len(backward.steps), backward.spec.traits) == ((), 4, ("dgrad",))
    assert forward.spec.uses_tma
    assert explain("conv2d", x.contiguous(), weight, gpu="H200").copies == ("input",)
    assert explain("conv2d", x, weight, gpu="A100").spec.schedule == "tensorop"
    depthwise = explain("conv2d", x, meta(128, 1, 3, 3), groups=128, gpu="H200")
    assert (depthwise.copies, depthwise.spec.schedule) == ((), "direct")


def test_batch_invariance_keeps_one_kernel():
    with options(batch_invariant=True):
        plans = [
            explain("conv2d", meta(batch, 64, 14, 14), meta(256, 64, 3, 3), gpu="H100")
            for batch in (1, 7, 512)
        ]
    assert len({plan.kernel for plan in plans}) == 1


def test_refusals_say_what_would_work(monkeypatch):
    x, weight = torch.ones(1, 8, 4, 4), torch.ones(8, 4, 1, 1)
    with EmulatedGpu(monkeypatch, []), pytest.raises(PlanError, match="--arch 90 --op conv2d"):
        conv2d(x, weight, groups=2)
    with options(family="dsl"), pytest.raises(PlanError, match="leave the family option unset"):
        explain("conv2d", x, weight, groups=2, gpu="H100")
    with options(kernel=SHIPPED[0].name), pytest.raises(PlanError, match="takes no groups"):
        explain("conv2d", x.to(BF16), weight.to(BF16), groups=2, gpu="H100")


@pytest.mark.parametrize("arch", [80, 86, 89, 90, 100, 120])
def test_every_architecture_ships_every_type_and_pass(arch):
    specs = list(conv.shipped(arch))
    assert not any(map(why_illegal, specs))
    tiled = {(s.op, s.dtype_a, s.traits) for s in specs if s.warp_tile}
    assert len(tiled) == 2 * 4 * 3 + 2


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"traits": ()}, "the first trait"),
        ({"traits": ("fprop", "nc32hw32")}, "further traits"),
        ({"layout": "cr"}, "the layout of fprop"),
        ({"arch": 80}, "WGMMA needs sm_90"),
        ({"tile": (256, 256, 64)}, "registers"),
        ({"stages": 9}, "shared memory"),
    ],
)
def test_an_illegal_spec_gets_its_rule(change, reason):
    assert reason in why_illegal(replace(SHIPPED[0], **change))


def test_a_printed_plan_shows_each_samples_gemm():
    plan = explain("conv2d", meta(2, 32, 9, 9), meta(64, 16, 3, 2), groups=2, gpu="H100")
    assert str(plan.steps[-1]).startswith(f"gemm 2x{7 * 8}x64x{16 * 3 * 2} ")


def test_a_long_weight_gradient_is_split_further_than_fills_the_gpu():
    def splits(dtype):
        x, ones = meta(512, 384, 56, 56, dtype=dtype), (1, 1)
        form = Form("conv2d", ones, ones, ones, ones, 1, False, True, filter_size=(3, 3))
        return (
            explain("_conv_weight_grad", x, x, written(form), gpu="H200").steps[-1].arguments.splits
        )

    assert splits(BF16) < 8 < splits(torch.float32)
