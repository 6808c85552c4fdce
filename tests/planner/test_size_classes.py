"""Choosing for a size class loses little against choosing for the sizes themselves."""

import random
from itertools import islice
from statistics import fmean
from unittest.mock import patch

import pytest
import torch

from tests.support import token_cases
from tests.support.emulator.launcher import GPU, SPECS
from torch_cutlass.planner.gemm.candidates import Search
from torch_cutlass.planner.gemm.matmul import canonicalize
from torch_cutlass.planner.gemm.support import admit
from torch_cutlass.planner.planning import candidate_plans, make_plan
from torch_cutlass.planner.problem import Options
from torch_cutlass.runtime.explain import _bind
from torch_cutlass.runtime.operators import OPERATORS

KERNELS = list(SPECS.values())
PRODUCTS = ["linear, gelu", "weight gradient", "fp32", "gate", "fp8 blocks", "int4", "experts"]


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def problem_of(case, tokens, n, k):
    with patch.object(token_cases, "empty", meta):
        name, keywords, arguments = token_cases.token_cases(n, k)[case]
        return OPERATORS[name].pose(_bind(OPERATORS[name], arguments(tokens), keywords))


def drawn(case, count):
    rng = random.Random(case)
    for _ in range(count):
        n, k = (128 * round(128 ** rng.random()) for _ in "nk")
        yield problem_of(case, round(32768 ** rng.random()), n, k)


@pytest.mark.parametrize("case", PRODUCTS)
def test_the_choice_is_estimated_within_a_percent_of_the_best(case):
    ratios = []
    for problem in drawn(case, 12):
        plans = [plan for _, plan in islice(candidate_plans(problem, KERNELS, GPU, Options()), 2)]
        assert make_plan(problem, KERNELS, GPU, Options()).seconds == plans[0].seconds
        ratios.append(plans[0].seconds / min(plan.seconds for plan in plans))
    assert fmean(ratios) < 1.01


@pytest.mark.parametrize("case", PRODUCTS)
def test_no_candidate_is_under_its_kernels_floor(case):
    for problem in drawn(case, 6):
        matmul = canonicalize(problem, Options())
        search = Search(matmul, GPU, Options())
        for spec in admit(matmul, KERNELS, GPU, Options())[0]:
            assert all(
                search.floors([spec])[0] <= x.seconds * 1.000001 for x in search.candidates(spec)
            )


@pytest.mark.parametrize(
    "sizes", [("linear", 16384, 4096, 16), ("weight gradient", 23, 4096, 4096)], ids=str
)
def test_a_short_k_keeps_to_our_kernels(sizes):
    assert make_plan(problem_of(*sizes), KERNELS, GPU, Options()).family == "dsl"
