"""Tests of the entries that quantize FP8 experts' operands, for a subclass to run on a device."""

from itertools import product

import pytest
import torch

from tests.support.quantized_kernels import SOURCES
from tests.support.row_kernels import indices, layouts
from torch_cutlass.catalog.epilogues.activations import FORMULAS
from torch_cutlass.planner.launcher import group_quantizing

# The ends of the groups, and the number of rows.
ROUTINGS = {
    "uneven": ([0, 1, 129, 129, 257, 390], 390),
    "rows left over": ([8, 40], 300),
    "no rows": ([0, 0], 0),
    "bad ends": ([30, -4, 10, 2**31 - 1], 64),
}
RECIPES = pytest.mark.parametrize("has_blocks", [False, True], ids=["row", "block"])


def varied(*shape, dtype):
    """Each row and each column has a size of its own, so that a wrong scale shows."""
    rows, columns = torch.randn(*shape[:-1], 1).exp(), torch.randn(shape[-1]).exp()
    return (torch.randn(shape) * rows * columns).to(dtype)


def as_numbers(tensors):
    return [x.float() if x.itemsize == 1 else x for x in tensors]


class ExpertsKernels:
    """Goes with RowKernels."""

    def check_forms(self, name, is_exact=True, **arguments):
        """An inexact activation moves a few values, or a maximum, by one step of their type."""
        expected = as_numbers(getattr(torch.ops.cutlass, name)(**arguments))
        results = as_numbers(self.run_op(name, **arguments))
        if is_exact:
            torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)
        for result, value in () if is_exact else zip(results, expected, strict=True):
            assert result.shape == value.shape
            assert (result - value).double().norm() <= 0.01 * value.double().norm()
        return results

    @pytest.mark.parametrize(("has_blocks", "cached"), [(True, 0), (False, 0), (False, 1 << 20)])
    @pytest.mark.parametrize("dtype", SOURCES, ids=str)
    def test_quantizes_each_experts_weight(self, dtype, has_blocks, cached, monkeypatch):
        monkeypatch.setattr(group_quantizing, "CACHED_BYTES", cached)
        weights = varied(3, 144, 272, dtype=dtype)
        weights[1, 5], weights[2, 130, 3], weights[2, 7, 200] = 0, torch.inf, torch.nan
        both = {"has_blocks": has_blocks, "straight": True, "transposed": True}
        self.check_forms("_quantize_experts", weights=weights, **both)
        self.check_forms("_quantize_experts", weights=weights[:1, :32, 1:17], **both)
        for form in ("straight", "transposed"):
            part = weights[:2, :16].mT
            self.check_forms("_quantize_experts", weights=part, **both | {form: False})

    @pytest.mark.parametrize("shape", [(2064, 48), (16, 4112), (48, 1024)], ids=str)
    def test_quantizes_lines_that_are_longer_than_the_registers(self, shape):
        forms = {"has_blocks": False, "straight": True, "transposed": True}
        weights = varied(2, *shape, dtype=torch.bfloat16)
        self.check_forms("_quantize_experts", weights=weights, **forms)

    def test_quantizes_groups_that_are_longer_than_the_registers(self):
        offs = torch.tensor([1024, 1030, 3100], dtype=torch.int32)
        given = {"index": indices(900, 4500, dtype=torch.int32), "offs": offs, "straight": False}
        x = varied(900, 48, dtype=torch.bfloat16)
        self.check_forms("_quantize_choices", x=x, has_blocks=False, **given)

    @RECIPES
    @pytest.mark.parametrize("routing", ROUTINGS)
    def test_quantizes_gathered_rows_group_by_group(self, routing, has_blocks, monkeypatch):
        """Its three tiles of columns go in bands of two."""
        monkeypatch.setattr(group_quantizing, "CACHED_BYTES", 2 * 50 * 128 * 2)
        ends, rows = ROUTINGS[routing]
        x = varied(50, 272, dtype=torch.bfloat16)
        x[3], x[4, 130] = 0, -torch.inf
        given = {"index": indices(50, rows, dtype=torch.int32), "has_blocks": has_blocks}
        given["offs"] = torch.tensor(ends, dtype=torch.int32)
        for straight in (True, False):
            self.check_forms("_quantize_choices", x=x, straight=straight, **given)

    @pytest.mark.parametrize("dtype", SOURCES, ids=str)
    def test_quantizes_gathered_rows_in_any_layout(self, dtype):
        x, offs = varied(9, 16, dtype=dtype), torch.tensor([5, 0, 20], dtype=torch.int32)[::2]
        given = {"index": indices(9, 40, dtype=torch.int32)[::2], "offs": offs, "has_blocks": False}
        for each, straight in product((*layouts(x), x[:1, :1].expand(9, 16)), (False, True)):
            self.check_forms("_quantize_choices", x=each, straight=straight, **given)

    def test_lists_the_blocks_of_the_most_groups(self):
        offs = torch.arange(1024, dtype=torch.int32) * 2 // 3
        given = {"index": indices(9, 700, dtype=torch.int32), "offs": offs, "straight": False}
        x = varied(9, 16, dtype=torch.bfloat16)
        for has_blocks in (True, False) if self.device == "cuda" else (True,):  # The host is slow.
            self.check_forms("_quantize_choices", x=x, has_blocks=has_blocks, **given)

    def check_gate(self, routing, n, activation, has_blocks, spoil=False, **wanted):
        (ends, rows), is_exact = ROUTINGS[routing], activation == "relu"
        form = {"activation": activation, "has_blocks": has_blocks}
        pre, weights = varied(rows, 2 * n, dtype=torch.bfloat16), torch.randn(rows + 1)
        if spoil:
            pre[1], pre[2, 3], pre[3, -1], weights[-1] = 0, torch.nan, torch.inf, torch.nan
        self.check_forms("_quantize_gate", is_exact, pre=pre, **form)
        given = {"grad": varied(rows, n, dtype=torch.bfloat16), "weights": weights.half()}
        given |= {"pre": pre}
        given |= {"index": indices(rows + 1, rows), "offs": torch.tensor(ends, dtype=torch.int32)}
        given |= form | {"straight": True, "transposed": True, "hidden": True} | wanted
        *expected, dots = as_numbers(torch.ops.cutlass._quantize_gate_grad(**given))
        *results, found = as_numbers(self.run_op("_quantize_gate_grad", **given))
        largest = dots.nan_to_num(0, 0, 0).abs().max().item() if rows else 0
        torch.testing.assert_close(found, dots, rtol=1e-3, atol=1e-4 * largest, equal_nan=True)
        if is_exact:
            torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)
        else:
            self.check_forms("_quantize_gate_grad", False, **given)

    @RECIPES
    @pytest.mark.parametrize("routing", ROUTINGS)
    def test_quantizes_a_gate_and_its_gradient(self, routing, has_blocks):
        self.check_gate(routing, 256 if has_blocks else 272, "relu", has_blocks)

    @pytest.mark.parametrize("activation", FORMULAS)
    def test_quantizes_a_gate_with_each_activation(self, activation):
        self.check_gate("bad ends", 128, activation, has_blocks=activation == "gelu")

    @RECIPES
    def test_a_gate_keeps_what_is_not_finite(self, has_blocks):
        self.check_gate("rows left over", 256, "relu", has_blocks, spoil=True)

    @pytest.mark.parametrize("wanted", ["straight", "transposed", "hidden", None])
    def test_a_gates_gradient_makes_only_the_wanted_forms(self, wanted):
        forms = {x: x == wanted for x in ("straight", "transposed", "hidden")}
        self.check_gate("bad ends", 16, "relu", False, **forms)
