"""Which kernel a few tokens get, for the weights of common models."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from tests.support import plan_calls
from tests.support.plan_calls import Call
from torch_cutlass.catalog.geometry import tile_tokens
from torch_cutlass.planner import schedules
from torch_cutlass.planner.cost import coefficients
from torch_cutlass.planner.gemm import support
from torch_cutlass.planner.gpus import GPUS

TOKENS = (1, 8, 9, 16, 17, 32)
# N and K.
WEIGHTS = ((1024, 4096), (4096, 4096), (6144, 4096), (4096, 14336), (14336, 4096), (128256, 4096))


def dense(op, weights, m, n, k):
    a, b = (torch.empty(rows, k, dtype=torch.bfloat16, device="meta") for rows in (m, n))
    return Call(op, {"a": a, **dict.fromkeys(weights, b.T)})


CALLS = {
    "gemm": lambda *sizes: dense("gemm", ["b"], *sizes),
    "gated_gemm": lambda *sizes: dense("gated_gemm", ["b_gate", "b_up"], *sizes),
    "scaled_gemm": lambda *sizes: plan_calls.scaled(*sizes, device="meta"),
    "mixed_gemm": lambda m, n, k: plan_calls.mixed((m,), n, k, 128, device="meta"),
}


def complaints(op, gpu):
    for m, (n, k) in product(TOKENS, WEIGHTS):
        plan = CALLS[op](m, n, k).plan(gpu=GPUS[gpu])
        spec, schedule = plan.spec, plan.steps[-1].arguments.schedule
        # From here on, the persistent kernels' narrow tiles read the weights as fast.
        is_close = m > 16 and (spec.tile[0] == 64 or spec.schedule == "swapped")
        is_close &= op != "scaled_gemm"
        width = tile_tokens(spec, m, schedule.group) if spec.schedule == "swapped" else spec.tile[0]
        blocks = schedule.workers * schedule.cluster_split * spec.cluster_size
        rules = {
            "not one launch": (len(plan.steps), plan.copies, spec.op) == (1, (), op) or is_close,
            "no decode kernel": spec.schedule == "decode" or is_close,
            "a token tile that does not fit": m <= width * spec.cluster[0] < 4 * max(m, 8),
            "too few blocks to fill the memory bus": blocks >= 48,
        }
        yield from (f"{fault}: {m}x{n}x{k}, {spec.name}" for fault, x in rules.items() if not x)


@pytest.mark.parametrize("gpu", ["H100", "H200"])
@pytest.mark.parametrize("op", CALLS)
def test_few_tokens_get_a_decode_kernel_that_fits(op, gpu):
    assert list(complaints(op, gpu)) == []


def is_seen(fault, op):
    return any(each.startswith(fault) for each in complaints(op, "H100"))


def test_a_wrong_cost_is_seen(monkeypatch):
    monkeypatch.setattr(coefficients, "DECODE", replace(coefficients.DECODE, start=25000))
    assert is_seen("no decode kernel", "gemm")
    slow = replace(coefficients.PACKED_DECODE, element=90)
    monkeypatch.setattr(coefficients, "PACKED_DECODE", slow)
    assert is_seen("a token tile", "mixed_gemm")


def test_a_wrong_rule_is_seen(monkeypatch):
    monkeypatch.setattr(support, "FEW_ROWS", 8)
    monkeypatch.setattr(support, "MOST_PACKED_ROWS", 8)
    assert is_seen("not one launch", "mixed_gemm")
    monkeypatch.setattr(schedules, "_fitting_splits", lambda spec: ())
    assert is_seen("too few blocks", "gemm")
