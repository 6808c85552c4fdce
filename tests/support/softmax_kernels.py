"""Tests of the softmax and scale entries, for a subclass to run on a device."""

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
