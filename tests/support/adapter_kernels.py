"""Tests of the adapters entry, for a subclass to run on a device."""

import pytest
import torch

from tests.support.row_kernels import layouts
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.problem import Options
from torch_cutlass.runtime.calls import Operand
from torch_cutlass.runtime.operators import OPERATORS

FEATURES = 45
# The first row, the rows and the rank of each.
PLACES = {
    "alone": [(0, FEATURES, 8)],
    "with gaps": [(3, 7, 16), (30, 11, 8)],
    "three": [(0, 20, 8), (20, 1, 24), (21, 24, 16)],
}
every_place = pytest.mark.parametrize("places", PLACES.values(), ids=PLACES)


class AdapterKernels:
    """Goes with SupportKernels and NarrowKernels."""

    def check_adapters(self, name, *arguments):
        operator = OPERATORS[name]
        named = {x.name: x.default_value for x in operator.schema.arguments}
        named |= dict(zip(named, arguments, strict=False))
        tensors = {key: self.moved(x) for key, x in named.items() if torch.is_tensor(x)}
        problem = operator.pose(named | {key: Operand.of(x) for key, x in tensors.items()})
        results = self.run_plan(problem.plan((), GPUS["H100"], Options()), tensors)
        expected = getattr(torch.ops.cutlass, name)(*arguments)
        torch.testing.assert_close([x.cpu() for x in results], [*expected], rtol=0, atol=0)
        return expected

    @every_place
    @pytest.mark.parametrize("k", [5, 264])
    @pytest.mark.parametrize(
        ("source", "dtype", "splits"),
        [
            (torch.float32, torch.bfloat16, True),
            (torch.float32, torch.float16, False),
            (torch.bfloat16, torch.bfloat16, False),
            (torch.float64, torch.float64, False),
        ],
        ids=str,
    )
    def test_stacks_adapters(self, places, k, source, dtype, splits):
        for layout in range(4):
            adapters, exact = [], torch.zeros(FEATURES, k, dtype=torch.float64)
            for start, rows, rank in places:
                a, b = torch.randn(rank, k, dtype=source), torch.randn(rows, rank, dtype=source)
                adapters += layouts(a)[layout], layouts(b)[layout], start
                exact[start : start + rows] = b.double() @ a.double()
            column, diagonal = self.check_adapters(
                "_stack_adapters", dtype, splits, FEATURES, *adapters
            )
            unit = 2.0**-15 if splits else 4 * torch.finfo(dtype).eps
            assert (diagonal.double() @ column.double() - exact).norm() <= unit * exact.norm()

    @every_place
    @pytest.mark.parametrize("k", [5, 264])
    @pytest.mark.parametrize("splits", [False, True])
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
    def test_unstacks_their_gradients(self, places, k, splits, dtype):
        ranks = sum(rank for _, _, rank in places) * (3 if splits else 1)
        column, diagonal = torch.randn(ranks, k).to(dtype), torch.randn(FEATURES, ranks).to(dtype)
        pairs = zip(layouts(column), layouts(diagonal), strict=True)
        for pair in (*pairs, (column, None), (None, diagonal)):
            self.check_adapters("_unstack_gradients", *pair, splits, *sum(places, ()))
