"""The Blackwell kernel's barriers, schedules and coverage, from its own source and real plans."""

from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import torch

from tests.support.blackwell.samples import SAMPLES
from tests.support.blackwell.warp_model import Gpu
from tests.support.emulator import steps as emulator
from tests.support.emulator.steps import view_of
from torch_cutlass.catalog.dtypes import DTYPES
from torch_cutlass.catalog.geometry import geometry
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.planning import candidate_plans
from torch_cutlass.planner.problem import Groups, Options, Problem, Scales

# Two of them have no rows, and one ends where a tile does.
ENDS = (0, 300, 301, 301, 557, 620)


def _structure(spec):
    """All that the protocol depends on."""
    blocking = (spec.block_rows, spec.tile[1] > 128, spec.cluster)
    return spec.schedule, *blocking, spec.ragged, spec.gathers, spec.scale_block


KERNELS = {spec.name: spec for spec in {_structure(s): s for s in reversed(SAMPLES)}.values()}


def zeros(dtype, *shape):
    storage = DTYPES[dtype].storage
    raw = torch.zeros(*shape[:-1], shape[-1] * storage.bytes, dtype=torch.uint8)
    return raw.view(getattr(torch, storage.torch_name))


def launches(spec, steps):
    """Each schedule's plan and tensors, for six tiles or so on a GPU that holds one cluster."""
    m, n = 3 * spec.block_rows * spec.cluster[0] - 80, spec.block_columns * spec.cluster[1] + 16
    k, batch, ends = steps * spec.stored_k - 16, (), torch.tensor(ENDS, dtype=torch.int32)
    if spec.ragged == "m":
        m, n, batch = 640, n - 16, (len(ENDS),)
    elif spec.ragged == "k":
        m, k = 48, 640
    a = zeros(spec.dtype_a, m, k) if spec.layout[0] == "r" else zeros(spec.dtype_a, k, m).T
    is_row_major = spec.layout[1] == "r"
    b = zeros(spec.dtype_b, *batch, k, n) if is_row_major else zeros(spec.dtype_b, *batch, n, k).mT
    tensors, others = {"a": a, "b": b, "offs": ends}, {}
    if spec.dense_op == "gated_gemm":
        others["b_up"] = view_of("b", b)
    if spec.ragged:
        others["groups"] = Groups(spec.ragged, view_of("offs", ends))
    if spec.dense_op == "scaled_gemm":
        shape = (1 << 18,) if spec.scale_type else (1, 1)
        tensors["scales"] = zeros(spec.scale_type or "f32", *shape)
        view = view_of("scales", tensors["scales"])
        others["scales"] = Scales(view, view, block_k=spec.scale_block and spec.scale_block[2])
    operation = "gemm" if spec.dense_op.endswith("_grad") else spec.dense_op
    spec = replace(spec, op=spec.op.replace(spec.dense_op, operation))
    problem = Problem(operation, view_of("a", a), view_of("b", b), DTYPES[spec.dtype_out], **others)
    gpu = replace(GPUS["B200"], sms=spec.cluster_size)
    return [(plan, tensors) for _, plan in candidate_plans(problem, [spec], gpu, Options())]


def check_strips(spec, args, strips):
    """Every strip of the result is finished once, from its own rows and columns and all of K."""
    shape, depth = geometry(spec), spec.stored_k
    groups = [(group, a, b) for group, (a, b) in enumerate(zip((0, *ENDS), ENDS, strict=False))]
    spans = [span for span in groups if span[1] < span[2]] if spec.ragged else [(0, 0, args.m)]
    wanted = Counter(
        (group, *place)
        for group, start, end in spans
        for place in product(
            range(*((0, args.m) if spec.ragged == "k" else (start, end)), 16),
            range(0, args.n, shape.out_columns),
        )
    )
    found = Counter()
    for (row, column, batch, start, end), terms in strips:
        if row < (end if spec.ragged == "m" else args.m) and column < args.n:
            found[batch, row, column] += 1
        ks = range(start, end, depth) if spec.ragged == "k" else range(0, args.k, depth)
        assert len(set(terms)) == len(terms) == len(ks) * depth * spec.operand.storage.bytes // 32
        for index, (a, of_b, _) in enumerate(terms):
            k = ks[index * len(ks) // len(terms)]
            # A ragged K slides a window, which ends where the group does.
            at = (min(0, end - k - depth), k) if spec.ragged == "k" else (k, batch)
            assert {tile[1:] for tile in of_b} == {at}
            assert a[1:] == ((k, -1) if spec.gathers else at)
            assert spec.gathers or a.index <= row < a.index + spec.block_rows
            first, part = column - column % spec.block_columns, spec.block_columns // len(of_b)
            assert [tile.index for tile in of_b] == list(
                range(first, first + spec.block_columns, part)
            )
    assert found == wanted


def run(spec, monkeypatch, steps, seeds, edits=()):
    """Returns whether each schedule was dynamic."""
    kinds = []

    def run_gemm(memory, spec, args):
        gpu = Gpu(spec, edits)
        for seed in seeds:
            check_strips(spec, args, gpu.run(args, seed))
        kinds.append(bool(args.schedule.is_dynamic))

    monkeypatch.setattr(emulator, "run_gemm", run_gemm)
    for plan, tensors in launches(spec, steps):
        emulator.run_plan(plan, tensors)
    return sorted(kinds)


@pytest.mark.parametrize("name", KERNELS)
def test_every_tile_is_computed_once_whatever_lags(name, monkeypatch):
    assert run(KERNELS[name], monkeypatch, steps=3, seeds=[0]) == [False, True]


PAIR = KERNELS["dsl_sm100_gemm_bf16_rc_256x256x64_2x1x1_2sm"]


@pytest.mark.parametrize("steps", [1, 7])
def test_a_tile_may_be_shorter_or_longer_than_the_pipeline(steps, monkeypatch):
    assert run(PAIR, monkeypatch, steps, seeds=range(3)) == [False, True]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("relays=Int32(has_relay)", "relays=0"),
        ("math_warps * self.spec.mma_blocks", "math_warps"),
        ("other_bytes + sum(", "other_bytes + 16 + sum("),
        ("readers=shape.math_warps + 2", "readers=shape.math_warps + 1"),
        ("0b11 << buffers.leader", "0b01 << buffers.leader"),
        (".buffers, parity=1)", ".buffers, parity=0)"),
        ("index > 0 or step > 0", "index > 0"),
        ("half * (b.extent // b.sources)", "0"),
        (
            "            cute.arch.cluster_arrive()\n            cute.arch.cluster_wait()",
            "            pass",
        ),
    ],
)
def test_the_model_finds_a_planted_fault(old, new, monkeypatch):
    with pytest.raises(AssertionError):
        run(PAIR, monkeypatch, steps=3, seeds=range(8), edits={old: new})
