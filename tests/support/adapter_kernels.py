"""Tests of the entries for adapters, for a subclass to run on a device."""

import pytest
import torch

from tests.support.reference import as_tuple
from tests.support.row_kernels import layouts
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.problem import Options
from torch_cutlass.planner.standalone import Standalone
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
        given = ((), GPUS["H100"], Options()) if isinstance(problem, Standalone) else [GPUS["H100"]]
        results = self.run_plan(problem.plan(*given), tensors)
        expected = as_tuple(getattr(torch.ops.cutlass, name)(*arguments))
        torch.testing.assert_close([x.cpu() for x in results], [*expected], rtol=0, atol=0)
        return expected

    @every_place
    @pytest.mark.parametrize("k", [5, 264])
    @pytest.mark.parametrize(
        ("source", "dtype", "terms"),
        [
            (torch.float32, torch.bfloat16, 3),
            (torch.float32, torch.bfloat16, 4),
            (torch.float32, torch.float16, 1),
            (torch.bfloat16, torch.bfloat16, 1),
            (torch.float64, torch.float64, 1),
        ],
        ids=str,
    )
    def test_stacks_adapters(self, places, k, source, dtype, terms):
        for layout in range(4):
            adapters, exact = [], torch.zeros(FEATURES, k, dtype=torch.float64)
            for start, rows, rank in places:
                a, b = torch.randn(rank, k, dtype=source), torch.randn(rows, rank, dtype=source)
                adapters += layouts(a)[layout], layouts(b)[layout], start
                exact[start : start + rows] = b.double() @ a.double()
            column, diagonal = self.check_adapters(
                "_stack_adapters", dtype, terms, FEATURES, *adapters
            )
            unit = 2.0**-15 if terms > 1 else 4 * torch.finfo(dtype).eps
            assert (diagonal.double() @ column.double() - exact).norm() <= unit * exact.norm()

    @every_place
    @pytest.mark.parametrize("k", [5, 264])
    @pytest.mark.parametrize("terms", [1, 3, 4])
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
    def test_unstacks_their_gradients(self, places, k, terms, dtype):
        ranks = sum(rank for _, _, rank in places) * terms
        column, diagonal = torch.randn(ranks, k).to(dtype), torch.randn(FEATURES, ranks).to(dtype)
        pairs = zip(layouts(column), layouts(diagonal), strict=True)
        for pair in (*pairs, (column, None), (None, diagonal)):
            self.check_adapters("_unstack_gradients", *pair, terms, *sum(places, ()))

    @every_place
    @pytest.mark.parametrize("is_back", [False, True])
    def test_splits_thin_products_and_loses_no_bit(self, places, is_back):
        ranks = [rank for _, _, rank in places]
        sums = torch.randn(37, 4 * sum(ranks))
        for view in layouts(sums):
            (out,) = self.check_adapters("_split_thin", view, is_back, *ranks)
        low, again = (1, 2) if is_back else (2, 1)
        for x, y in zip(*(z.split([4 * n for n in ranks], 1) for z in (sums, out)), strict=True):
            x, y = x.chunk(4, 1), y.double().chunk(4, 1)
            assert torch.equal(y[0] + y[low] + y[3], (x[0] + x[low] + x[3]).double())
            assert torch.equal(y[0], y[again])
