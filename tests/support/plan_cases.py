"""Problems over real CPU tensors, with their FP64 references, for the planner's tests."""

from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F

from tests.support.emulator.steps import dtype_of, run_plan, view_of
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.catalog.shipped import Row, expand
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.planning import make_plan
from torch_cutlass.planner.problem import Options, Problem

H100, A100 = GPUS["H100"], GPUS["A100"]
SHIPPED = list(Manifest(archs=(80, 90)))
ACTIVATIONS = {
    None: torch.clone,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def kernel(family="dsl", op="gemm", layout="rc", schedule="cooperative"):
    """One bf16 Hopper kernel, whether or not it ships."""
    tile = "16x64" if schedule == "decode" else "128x128"
    return next(expand(Row(family, op, layout, schedule, tile, ("bf16",))))


def integers(*shape, dtype=torch.bfloat16):
    return torch.randint(0 if dtype == torch.uint8 else -1, 2, shape).to(dtype)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@dataclass
class Case:
    # By their names in Problem. With an `out`, `c` is that tensor unless beta is 0.
    tensors: dict
    operation: str = "gemm"
    out_dtype: torch.dtype | None = None
    scalars: dict = field(default_factory=dict)
    activation: str | None = None
    saves_pre: bool = False
    sums_rows: bool = False

    @property
    def result_dtype(self):
        return self.out_dtype or self.tensors.get("out", self.tensors["a"]).dtype

    @property
    def problem(self):
        views = {name: view_of(name, tensor) for name, tensor in self.tensors.items()}
        if "out" in views and self.scalars.get("beta", 1):
            views["c"] = views["out"]
        operands = {name: views.pop(name) for name in ("a", "b", "b_up", "out") if name in views}
        return Problem(
            self.operation,
            out_dtype=dtype_of(self.result_dtype),
            has_scalars=bool(self.scalars),
            activation=self.activation,
            inputs=views,
            wanted=("pre", "pre_up") * self.saves_pre + ("sums_rows",) * self.sums_rows,
            **operands,
        )

    def plan(self, specs=SHIPPED, gpu=H100, **options):
        return make_plan(self.problem, specs, gpu, Options(**options))

    def reference(self):
        exact = {name: tensor.double().clone() for name, tensor in self.tensors.items()}
        activation = ACTIVATIONS[self.activation]
        product = exact["a"] @ exact["b"]
        if self.operation == "gemm":
            pre = self.scalars.get("alpha", 1) * product
            pre = pre + self.scalars.get("beta", 1) * exact.get("c", exact.get("out", 0))
            pre = pre + (exact["bias"].squeeze() if "bias" in exact else 0)
            return [activation(pre), pre][: 1 + self.saves_pre]
        if self.operation == "gated_gemm":
            up = exact["a"] @ exact["b_up"]
            return [activation(product) * up, product, up][: 1 + 2 * self.saves_pre]
        saved = [exact[name].requires_grad_() for name in ("pre", "pre_up") if name in exact]
        hidden = activation(exact["pre"]) * exact.get("pre_up", 1)
        gradients = list(torch.autograd.grad(hidden, saved, product))
        if self.sums_rows:
            gradients.append(gradients[0][None].flatten(0, -2).sum(0))
        return gradients

    def check(self, plan):
        """Runs the plan. Its results are exact, and no other element of an argument changes."""
        expected = [values.to(self.result_dtype) for values in self.reference()]
        before = {name: whole_storage(tensor).clone() for name, tensor in self.tensors.items()}
        results = run_plan(plan, self.tensors, self.scalars)
        assert all(result.is_contiguous() for result in results)
        if (out := self.tensors.get("out")) is not None:
            results.insert(0, out.clone())
            out.copy_(before["out"].as_strided(out.shape, out.stride(), out.storage_offset()))
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
        after = {name: whole_storage(tensor) for name, tensor in self.tensors.items()}
        torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)


def whole_storage(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
