"""Tests of the entries of a loss, for a subclass to run on a device."""

from functools import partial

import pytest
import torch

from tests.support.support_kernels import FLOATS
from torch_cutlass.ops.dispatch.arithmetic import wide_dtype
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.runtime.calls import Operand
from torch_cutlass.runtime.operators import OPERATORS

ROWS, LIMIT = 5, 4


def in_fp64(arguments):
    return {
        name: x.double().clone() if x is not None and x.is_floating_point() else x
        for name, x in arguments.items()
    }


class SoftmaxKernels:
    def after_op(self, name, written, **arguments):
        """The whole memory of the tensor that it writes, as a matrix of that tensor's pitch."""
        tensors = {key: self.moved(x) for key, x in arguments.items() if x is not None}
        problem = OPERATORS[name].pose(arguments | {k: Operand.of(x) for k, x in tensors.items()})
        self.run_plan(problem.plan(GPUS["H100"]), tensors)
        x = tensors[written]
        return x.as_strided((len(x), x.stride(0)), x.stride()).cpu()

    @pytest.mark.parametrize(("n", "pitch"), [(1, 8), (37, 39), (4101, 4104)])
    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    def test_a_softmax_and_its_gradient(self, dtype, n, pitch):
        wide = wide_dtype(dtype)
        tolerance = {"rtol": 64 * torch.finfo(wide).eps, "atol": 2000 * torch.finfo(wide).eps}
        for is_plain in (True, False):
            memory = (torch.randn(ROWS, pitch) * 3).to(dtype)
            memory[1, n // 2], memory[2, n // 3 : n - 1] = 500, -torch.inf
            arguments = {
                "logits": memory[:, :n],
                "target": torch.tensor([n - 1, 0, n - 1, -1, 0], dtype=torch.int32),
                "scale": torch.tensor([1.5], dtype=wide),
                "gain": None if is_plain else torch.tensor([0.25], dtype=wide),
                "class_weight": None if is_plain else torch.rand(n, dtype=wide),
                "limit": torch.tensor([LIMIT], dtype=torch.int32),
            }
            found = self.run_op("_softmax_statistics", **arguments)
            exact = torch.ops.cutlass._softmax_statistics(**in_fp64(arguments))
            for x, y in zip(found, exact, strict=True):
                torch.testing.assert_close(x[:LIMIT].double(), y[:LIMIT], **tolerance)

            pulls = dict(
                zip(("of_term", "of_target"), torch.randn(2, ROWS, dtype=wide), strict=True)
            )
            for name in ("of_exponent", "of_class"):
                pulls[name] = None if is_plain else torch.randn(ROWS, dtype=wide)
            arguments |= {"best": found[0], **pulls}
            exact, wanted = in_fp64(arguments), memory.clone()
            torch.ops.cutlass._softmax_gradient_(**exact)
            wanted[:, :n] = exact["logits"]
            found = self.after_op("_softmax_gradient_", "logits", **arguments)
            torch.testing.assert_close(found, wanted)

    @pytest.mark.parametrize(("n", "pitch"), [(37, 39), (1031, 1032)])
    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    def test_scales_rows(self, dtype, n, pitch):
        memory, factor = torch.randn(3, pitch).to(dtype), torch.tensor([0, 1, -0.3])
        memory[0, 5], factor = torch.nan, factor.to(wide_dtype(dtype))
        wanted = memory.clone()
        wanted[0, :n], wanted[2, :n] = 0, memory[2, :n].to(factor.dtype) * factor[2]
        assert self.after_op("_scale_rows_", "x", x=memory[:, :n], factor=factor).equal(wanted)

    @pytest.mark.parametrize(("m", "ignored"), [(1, None), (2100, -100), (1024, 7)])
    def test_orders_rows(self, m, ignored):
        target = torch.randint(20, (2 * m,))[::2]
        target[torch.rand(m) < 0.3] = ignored or 0
        share = {"ignore_index": ignored, "classes": 20, "first_class": 5, "own_classes": 9}
        self.check_op("_order_rows", target=target, is_wanted=None, **share)
        target[m // 2], is_wanted = 2**32, torch.randint(2, (m,), dtype=torch.uint8)
        self.check_op("_order_rows", target=target, is_wanted=is_wanted, **share)

    @pytest.mark.parametrize("high", [3, 1400, 1600])
    def test_raises_only_the_shifts_that_overflow(self, high):
        best, shift = torch.randn(2, 2100)
        best[high], limit = 100, torch.tensor([1500], dtype=torch.int32)
        self.check_op("_raise_shifts", best=best, shift=shift, scale=torch.ones(1) * 2, limit=limit)

    def beside_reference(self, name, arguments):
        """The kernel's results and its copies of the tensors, and then the reference's results."""
        tensors = {key: self.moved(x.clone()) for key, x in arguments.items() if torch.is_tensor(x)}
        problem = OPERATORS[name].pose(arguments | {k: Operand.of(x) for k, x in tensors.items()})
        found = [x.cpu() for x in self.run_plan(problem.plan(GPUS["H100"]), tensors)]
        after = {key: x.cpu() for key, x in tensors.items()}
        return found, after, getattr(torch.ops.cutlass, name)(**arguments)

    @pytest.mark.parametrize(("k", "is_plain"), [(520, True), (35, False)])
    def test_starts_a_chunk(self, k, is_plain):
        arguments = {
            "x": torch.randn(9, k).bfloat16() if is_plain else torch.randn(k, 9).bfloat16().T,
            "weight": torch.randn(7, k).bfloat16(),
            "bias": None if is_plain else torch.randn(7).bfloat16(),
            "order": torch.tensor([0, 3, 4, 8, 9, 9]),
            "target": torch.tensor([6, -1, 0, 2, -1, -1], dtype=torch.int32),
            "scale": torch.tensor([1.5]),
            "gain": None if is_plain else torch.tensor([0.1]),
            "terms": torch.full((6, 267), torch.nan).bfloat16() if is_plain else None,
        }
        found, after, expected = self.beside_reference("_start_terms", arguments)
        assert found[0].equal(expected[0])
        torch.testing.assert_close(found[1:], expected[1:], rtol=1e-5, atol=1e-4)
        torch.testing.assert_close(after.get("terms"), arguments["terms"], equal_nan=True)

    @pytest.mark.parametrize("is_plain", [True, False])
    def test_the_rows_losses_and_factors(self, is_plain):
        m, counted, tokens = 50, 45, 60
        order = torch.randperm(tokens)[:m].where(torch.arange(m) < counted, tokens)
        given = {"order": order, "target": torch.randint(-1, 7, (m,), dtype=torch.int32)}
        names = "own offset mass raised_mass moment raised_moment"
        given |= {name: torch.rand(m) for name in names.split()}
        given |= {name: torch.rand(tokens) for name in ("weight", "of_loss")}
        given |= {name: torch.zeros(tokens + 1) for name in ("loss", "entropy", "factor")}
        given |= {"terms": torch.randn(m, 8).bfloat16(), "rows": torch.ones(m, 267).bfloat16()}
        given["offset"][::2], given["offset"][1], given["weight"][order[3]] = 0, 1000, 0
        given["mass"][:10], given["mass"][10] = torch.logspace(-40, 20, 10), torch.nan
        given["of_loss"][order[11]] = 0
        if is_plain:
            given |= dict.fromkeys(("moment", "raised_moment", "entropy", "weight"))
        given |= {"scale": 3.0, "z_loss": 0.0 if is_plain else 0.01, "is_capped": not is_plain}
        found = self.beside_reference("_row_losses_", given)[1]
        close = partial(torch.testing.assert_close, equal_nan=True)
        close(found["loss"], given["loss"], rtol=1e-5, atol=0)
        close(found.get("entropy"), given["entropy"], rtol=1e-5, atol=1e-3)
        # An entry may round the other way, which its factor then makes up for.
        close(found["terms"][:, :7], given["terms"][:, :7], rtol=2**-7, atol=0)
        for name in ("factor", "rows"):
            close(found[name], given[name], rtol=2**-6, atol=1e-37)
        rows = (given["target"][:counted] >= 0).nonzero()[:, 0]
        entries = rows, given["target"][rows]
        gradients = (x["terms"][entries] * x["factor"][order[rows]] for x in (found, given))
        close(*gradients, rtol=1e-4, atol=1e-7)
