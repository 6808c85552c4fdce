"""Tests of the route, take, combine and gate entries, for a subclass to run on a device."""

from itertools import accumulate, pairwise, product

import pytest
import torch

from tests.support import reference
from tests.support.quantized_kernels import SOURCES, UNWRITTEN
from tests.support.support_kernels import REFUSED, matrix
from torch_cutlass.catalog import abi
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.runtime.calls import Operand
from torch_cutlass.runtime.operators import OPERATORS

INT32 = torch.iinfo(torch.int32)
ROUTINGS = {
    "uneven": ([24, 24, 25, 130, 235, 259], 259),
    "rows left over": ([8, 40], 64),
    "no rows": ([0, 0, 0], 9),
    "no groups": ([], 9),
    "no extent": ([3, 5], 0),
    "falling": ([30, 10, -4, 50, 49], 64),
    "too large": ([INT32.min, 7, INT32.max, 3, 70], 64),
    "two warps": ([i * i // 40 for i in range(33)], 40),
    "most groups": ([i * i // 700 - i % 5 for i in range(abi.MAX_GROUPS)], 1400),
}
# Rows of no, one and several trips of a warp, whole and ragged.
WIDTHS = [0, 1, 8, 37, 264, 1031, 2048]


def spans(offs, extent):
    return list(pairwise(accumulate([0, *(min(end, extent) for end in offs)], max)))


def expected_table(offs, extent, tile_rows):
    groups = [(group, *span) for group, span in enumerate(spans(offs, extent)) if span[0] < span[1]]
    if not tile_rows:
        groups.sort(key=lambda entry: entry[1] - entry[2])
    table = []
    for group, start, end in groups:
        table += [[group, start, end, len(table)]] * len(range(start, end, tile_rows or extent))
    return [[len(table), 0, 0, 0], *table]


def small_integers(*shape, dtype):
    """Their products and sums are exact in FP32."""
    return torch.randint(-8, 9, shape).to(dtype)


def indices(rows, *shape, dtype=torch.int64):
    """The first few name no row; in int64, not even the one whose low word would."""
    index = torch.randint(rows, shape, dtype=dtype)
    limits = torch.iinfo(dtype)
    bad = [-1, rows, limits.max, limits.min, min(2**32, limits.max)]
    index.view(-1)[:5] = torch.tensor(bad)[: index.numel()]
    return index


def layouts(x):
    """`x`, then the same values misaligned, column-major and spread out."""
    m, n = x.shape
    rooms = [
        x.new_zeros(m, n + 3)[:, 1 : n + 1],
        x.new_zeros(n, m).T,
        x.new_zeros(m, 2 * n)[:, ::2],
    ]
    return [x, *(room.copy_(x) for room in rooms)]


class RowKernels:
    """Goes with SupportKernels and NarrowKernels."""

    def route(self, offs, extent, tile_rows, outputs=(), parts=1):
        """Checks the table, which has no more room than the routing needs."""
        shares = range(1, parts + 1)
        cuts = [x + (y - x) * share // parts for x, y in spans(offs, extent) for share in shares]
        expected = expected_table(cuts, extent, tile_rows)
        table, is_intact = self.guarded(torch.int32, (len(expected), 4), (4, 1))
        ends = torch.tensor([[offs]], dtype=torch.int32, device=self.device).repeat_interleave(2, 2)
        sizes = (len(cuts), extent, tile_rows, table.data_ptr())
        arguments = abi.RouteArgs(abi.Header(), matrix(ends[..., ::2]), *sizes, parts=parts)
        for i, output in enumerate(outputs):
            _, arguments.m, arguments.n = output.shape
            arguments.zeroed[i] = matrix(output)
        assert self.status("route", arguments) == 0
        assert table.tolist() == expected
        assert is_intact()

    def run_op(self, name, **arguments):
        tensors = {key: self.moved(x) for key, x in arguments.items() if torch.is_tensor(x)}
        problem = OPERATORS[name].pose(arguments | {k: Operand.of(x) for k, x in tensors.items()})
        return [x.cpu() for x in self.run_plan(problem.plan(GPUS["H100"]), arguments | tensors)]

    def check_op(self, name, **arguments):
        expected = getattr(torch.ops.cutlass, name)(**arguments)
        expected = [expected] if isinstance(expected, torch.Tensor) else list(expected)
        torch.testing.assert_close(self.run_op(name, **arguments), expected, rtol=0, atol=0)

    def check_zeroing(self, offs, extent, tile_rows, m, n):
        """Outputs that are packed, padded and misaligned. All else in their memory must stay."""
        batch = 1 if tile_rows else len(offs)
        forms = [(torch.bfloat16, n, 0), (torch.float32, n + 4, 4), (torch.float16, n + 3, 1)]
        memories, outputs, wanted = [], [], []
        for dtype, pitch, offset in forms:
            window = ((batch, m, n), (m * pitch + 8, pitch, 1), 64 + offset)
            memory = torch.full((batch * (m * pitch + 8) + 128,), UNWRITTEN, dtype=dtype)
            memories.append(memory.to(self.device, copy=True))
            outputs.append(memories[-1].as_strided(*window))
            groups = spans(offs, extent)
            if tile_rows:
                memory.as_strided(*window)[:, groups[-1][1] if groups else 0 :] = 0
            else:
                memory.as_strided(*window)[[start == end for start, end in groups]] = 0
            wanted.append(memory)
        self.route(offs, extent, tile_rows, outputs)
        assert all(torch.equal(x.cpu(), y) for x, y in zip(memories, wanted, strict=True))

    @pytest.mark.parametrize("routing", ROUTINGS)
    def test_routes_a_ragged_m(self, routing):
        offs, extent = ROUTINGS[routing]
        for tile_rows in (1, 16):
            self.check_zeroing(offs, extent, tile_rows, extent, 21)

    @pytest.mark.parametrize("routing", ROUTINGS)
    def test_routes_a_ragged_k(self, routing):
        self.check_zeroing(*ROUTINGS[routing], 0, 3, 5)

    @pytest.mark.parametrize("routing", ["uneven", "falling", "too large"])
    def test_cuts_the_groups_of_a_ragged_k(self, routing):
        for parts in (2, 31):
            self.route(*ROUTINGS[routing], 0, parts=parts)
        self.route([5, INT32.max], INT32.max, 0, parts=3)

    def test_zeroes_rows_of_several_pieces(self):
        self.check_zeroing([1, 2], 9, 8, 9, 4100)
        self.check_zeroing([0, 5, 5, 6, 6], 6, 0, 3, 4100)

    def test_routes_the_longest_extent(self):
        for tile_rows in (0, 2**30):
            self.route([2**30 + 1, INT32.max - 1, INT32.max], INT32.max, tile_rows)

    def test_refuses_too_many_groups(self):
        offs = matrix(torch.zeros(1, 1, abi.MAX_GROUPS + 1, dtype=torch.int32, device=self.device))
        arguments = abi.RouteArgs(abi.Header(), offs, abi.MAX_GROUPS + 1, 8)
        assert self.status("route", arguments) == REFUSED

    @pytest.mark.parametrize(
        "dtype", [torch.int8, torch.bfloat16, torch.int32, torch.int64], ids=str
    )
    def test_takes_rows(self, dtype):
        for n, index_dtype in product([*WIDTHS, 2, 4, 12], (torch.int32, torch.int64)):
            index = indices(6, 22, dtype=index_dtype)[::2]
            for x in layouts(small_integers(6, n, dtype=dtype)):
                self.check_op("_take_rows", x=x, index=index, weights=None)

    def test_takes_rows_into_a_column_major_result(self):
        x, index = small_integers(7, 9, dtype=torch.float32).T, indices(9, 40)
        out, is_intact = self.guarded(x.dtype, (1, 40, 7), (0, 1, 44))
        inputs = [self.moved(x[None]), self.moved(index[None, None])]
        arguments = abi.TakeArgs(abi.Header(), 40, 7, 9, *map(matrix, inputs))
        arguments.out = matrix(out)
        assert self.status("take", arguments) == 0
        assert torch.equal(out[0].cpu(), torch.ops.cutlass._take_rows(x, index))
        assert is_intact()

    @pytest.mark.parametrize("dtype", SOURCES, ids=str)
    @pytest.mark.parametrize("n", WIDTHS)
    def test_weighs_combines_and_differentiates(self, dtype, n):
        positions = indices(11, 4, 3, dtype=torch.int32 if n % 2 else torch.int64)
        index = indices(4, 11, dtype=positions.dtype)
        pairs = (layouts(small_integers(rows, n, dtype=dtype)) for rows in (11, 4))
        for x, grad, kind in zip(*pairs, (torch.float32, dtype) * 2, strict=True):
            # Beside a bad index, not even a NaN counts.
            weights = small_integers(3, 4, dtype=kind).T / 4
            weights[0, 0] = torch.nan
            for given in (weights, None):
                self.check_op("_combine_rows", x=x, positions=positions, weights=given)
            flat = weights.flatten()[:11]
            self.check_op("_take_rows", x=grad, index=index, weights=flat)
            self.check_op("_combine_rows_grad", grad=grad, x=x, index=index, weights=flat)

    @pytest.mark.parametrize("bounds", [[0, 0, 1, 9, 30], [6, 20], [-5, 7, 99, 99], [3]], ids=str)
    def test_sums_segments(self, bounds):
        x, positions = small_integers(9, 75, dtype=torch.bfloat16), indices(9, 30)
        self.check_op("_sum_segments", x=x, positions=positions, bounds=torch.tensor(bounds))

    def test_no_source_rows_or_terms_give_zeros(self):
        x, index = torch.ones(0, 24), torch.zeros(3, dtype=torch.int64)
        self.check_op("_take_rows", x=x, index=index, weights=None)
        self.check_op("_combine_rows", x=x, positions=index[:, None], weights=None)
        self.check_op("_combine_rows", x=x, positions=index[:, None][:, :0], weights=None)

    def test_terms_are_summed_in_order_and_in_fp32(self):
        x = torch.tensor([[2.0**24], [1], [-(2.0**24)], [256]], dtype=torch.bfloat16).expand(4, 8)
        positions = torch.tensor([[0, 1, 2], [0, 2, 1], [3, 1, 1]])
        (out,) = self.run_op("_combine_rows", x=x, positions=positions, weights=None)
        assert out[:, 0].tolist() == [0, 1, 258]

    @pytest.mark.parametrize("dtype", SOURCES, ids=str)
    @pytest.mark.parametrize("is_interleaved", [False, True])
    @pytest.mark.parametrize("n", [0, 1, 5, 12, 1031, 2880])
    def test_the_clamped_gate_and_its_gradient(self, dtype, is_interleaved, n):
        """Many values are at the limit itself, where a gradient passes."""
        form = {"alpha": 1.7, "limit": 1.5, "offset": 1.0, "is_interleaved": is_interleaved}
        pre, grad = small_integers(3, 2 * n, dtype=dtype) / 4, small_integers(3, n, dtype=dtype)
        pre[2, :1], weights = -200, torch.tensor([0.5, 0, 0, 0, -2, 0])[::2]
        exact = [reference.clamped_gate(pre.double(), **form)]
        exact += reference.clamped_gate_grad(*(x.double() for x in (grad, pre, weights)), **form)
        for each, flow in zip(layouts(pre), layouts(grad), strict=True):
            results = self.run_op("_clamped_gate", pre=each, **form)
            tensors = {"grad": flow, "pre": each, "weights": weights}
            results += self.run_op("_clamped_gate_grad", **tensors, **form)
            for result, value in zip(results, exact, strict=True):
                margin = 1e-6 * (n if result.dim() == 1 else 10)
                unit = torch.finfo(result.dtype).eps
                torch.testing.assert_close(
                    result.double(), value, rtol=max(unit, 1e-6), atol=margin
                )

    def test_a_dot_product_does_not_depend_on_layout(self):
        grad, x = torch.randn(2, 3, 1500).half()
        rest = {"x": x, "index": torch.arange(3), "weights": torch.ones(3)}
        dots = [self.run_op("_combine_rows_grad", grad=each, **rest)[1] for each in layouts(grad)]
        assert all(torch.equal(each, dots[0]) for each in dots)
        exact = (grad.double() * x).sum(1)
        torch.testing.assert_close(dots[0].double(), exact, rtol=1e-5, atol=1e-4)
