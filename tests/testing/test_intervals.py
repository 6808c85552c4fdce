"""The bounds of an epilogue hold its results in FP32, and little else."""

import pytest
import torch

from tests.support.emulator.epilogue_op import EmulatedEpilogues
from tests.support.emulator.gpu import CPU
from tests.support.emulator.steps import run_plan
from tests.support.small_cases import shrink_cases
from torch_cutlass.catalog.epilogues.graph import (
    COLUMN,
    MATRIX,
    PAIRS,
    ROW,
    Epilogue,
    Input,
    Output,
)
from torch_cutlass.catalog.epilogues.nodes import (
    PRODUCT,
    apply,
    exp,
    narrow,
    partner,
    relu,
    sigmoid,
    where,
)
from torch_cutlass.catalog.shipped.custom import custom_kernels
from torch_cutlass.cli.verify import verify
from torch_cutlass.ops.dispatch.epilogues import run_epilogue
from torch_cutlass.testing.cases import Size
from torch_cutlass.testing.cases.case import Storage
from torch_cutlass.testing.cases.fused import case_of

SCALE, C = Input("scale", COLUMN, "f32"), Input("c", MATRIX)
TARGET, PLACE = Input("target", COLUMN, "s64"), Input("place", ROW, "s32")
PICKED = where(apply("eq", TARGET.node, PLACE.node), PRODUCT, 0)
EXACT = [
    Output("out", relu(narrow(PRODUCT)) ** 2 * SCALE.node, MATRIX, "f32"),
    Output("picked", PICKED, COLUMN, "f32", "sum"),
    Output("most", PRODUCT + C.node, ROW, "f32", "max"),
]
INEXACT = [
    Output("out", exp(PRODUCT) * 0.1 + C.node, MATRIX, "f32"),
    Output("gated", sigmoid(PRODUCT) * partner(PRODUCT), PAIRS, "f32"),
    Output("total", apply("abs", PRODUCT / 3), ROW, "f32", "sum"),
]


def bounds_and_result(output):
    epilogue = Epilogue((SCALE, C, TARGET, PLACE), (output,))
    case = case_of("", epilogue, Size(40, 23, 200, (2,)), Storage())
    values = case.values()
    inputs = {name: case.placed(name, x) for name, x in values.items()} | {"c": values["c"]}
    [result] = run_epilogue(epilogue, [values["a"] @ values["b"]], inputs)
    return *case.bounds(values), result


@pytest.mark.parametrize("output", EXACT, ids=lambda output: output.name)
def test_exact_arithmetic_allows_one_result(output):
    (only,), result = bounds_and_result(output)
    assert result.any()
    assert torch.equal(only, result)


@pytest.mark.parametrize("output", INEXACT, ids=lambda output: output.name)
def test_other_arithmetic_allows_far_less_than_a_rounding_to_16_bits(output):
    (low, high), result = bounds_and_result(output)
    assert ((low <= result) & (result <= high)).all()
    assert ((high - low) <= 2**-13 * (1 + result.abs())).all()
    assert ((result.half() < low) | (high < result.half())).float().mean() > 0.5


@pytest.mark.parametrize("error", [0, 2**-10])
def test_verify_takes_a_users_kernel_and_sees_a_small_error(monkeypatch, error):
    shrink_cases(monkeypatch)
    epilogue = Epilogue((SCALE, C, TARGET, PLACE), (INEXACT[0], *EXACT[1:]))
    specs = list(custom_kernels(epilogue, 90, "bf16", "rc"))
    with EmulatedEpilogues(monkeypatch, specs) as gpu:
        gpu.run = lambda *given: [(x := run_plan(*given))[0] * (1 + error), *x[1:]]
        faults = dict(verify(specs, CPU))
    assert {len(each) for each in faults.values()} == {4 if error else 0}
    assert {plan.spec for plan in gpu.plans} == set(specs)
