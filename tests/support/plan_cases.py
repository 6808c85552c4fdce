"""Problems over real CPU tensors, with their FP64 references, for the planner's tests."""

from dataclasses import dataclass, field

import torch

from tests.support import reference
from tests.support.emulator.steps import dtype_of, run_plan, view_of
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.catalog.shipped.rows import Row, expand
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.planning import make_plan
from torch_cutlass.planner.problem import Options, Problem

H100, A100 = GPUS["H100"], GPUS["A100"]
SHIPPED = list(Manifest(archs=(80, 90)))


def kernel(family="dsl", op="gemm", layout="rc", schedule="cooperative"):
    """One bf16 Hopper kernel, whether or not it ships."""
    tile = "16x64" if schedule == "decode" else "128x128"
    return next(expand(Row(family, op, layout, schedule, tile, ("bf16",))))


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
        t, keywords = reference.widened(self.tensors), {"activation": self.activation}
        if self.operation == "gemm":
            addends = t["bias"].squeeze() if "bias" in t else None, t.get("c", t.get("out"))
            results = reference.gemm_saving(t["a"], t["b"], *addends, **self.scalars, **keywords)
            return results[: 1 + self.saves_pre]
        op = self.operation + "_saving" * self.saves_pre
        tensors = (t[name] for name in ("a", "b", "b_up", "pre", "pre_up") if name in t)
        return reference.of("activation_bias_grad" if self.sums_rows else op)(*tensors, **keywords)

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
