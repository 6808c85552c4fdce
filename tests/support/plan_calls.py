"""Calls of the quantized and grouped ops on CPU or meta tensors, for the planner's tests."""

from dataclasses import dataclass, field

import torch

from tests.support import reference
from tests.support.cases import uniform
from tests.support.emulator.steps import run_plan
from tests.support.plan_cases import H100, SHIPPED
from tests.support.quantized_cases import BF16, E4M3, factors_of
from torch_cutlass import pack_weight
from torch_cutlass.planner.planning import candidate_plans, make_plan
from torch_cutlass.planner.problem import Options
from torch_cutlass.runtime.calls import Operand
from torch_cutlass.runtime.operators import OPERATORS
from torch_cutlass.testing.cases.case import Case, Factor, Size, Storage
from torch_cutlass.testing.cases.grouped import GroupedCase
from torch_cutlass.testing.cases.quantized import UNBIASED, MixedCase

SIGNED = (1, 2, -1, -2)


@dataclass
class Call:
    op: str
    arguments: dict
    # Each result in FP64. Calls on meta tensors have none.
    exact: list | None = field(default=None, repr=False)

    @property
    def tensors(self):
        return {name: x for name, x in self.arguments.items() if isinstance(x, torch.Tensor)}

    @property
    def problem(self):
        operator = OPERATORS[self.op]
        defaults = {each.name: each.default_value for each in operator.schema.arguments}
        operands = {name: Operand.of(tensor) for name, tensor in self.tensors.items()}
        return operator.pose(defaults | self.arguments | operands)

    def plan(self, specs=SHIPPED, gpu=H100, **options):
        return make_plan(self.problem, specs, gpu, Options(**options))

    def check(self, plan):
        results = run_plan(plan, self.tensors)
        assert all(result.is_contiguous() for result in results)
        dtype = self.arguments.get("out_dtype") or results[0].dtype
        # Beside a matrix, a vector holds sums in FP32.
        exact = [x.to(torch.float32 if x.dim() < results[0].dim() else dtype) for x in self.exact]
        torch.testing.assert_close(results, exact, rtol=0, atol=0)

    def check_each_kind(self, specs, gpu):
        """The planner's pick, and one plan for each kind of kernel and of schedule."""
        self.check(self.plan(specs, gpu))
        kinds = {}
        for choice, plan in candidate_plans(self.problem, specs, gpu, Options()):
            spec, schedule = plan.spec, choice.schedule
            kind = (spec.family, spec.op, spec.schedule, spec.gathers, spec.scale_block)
            kind += (spec.fast_accum, spec.dtype_out, schedule.cluster_split > 1)
            kinds.setdefault((*kind, schedule.stream_k_workers > 0), plan)
        for plan in kinds.values():
            self.check(plan)
        return list(kinds.values())


def _call(op, tensors, keywords):
    exact = (
        None if next(iter(tensors.values())).is_meta else reference.exact(op, tensors | keywords)
    )
    return Call(op, tensors | keywords, exact)


def scaled(m, n, k, recipe=("row", "row"), dtypes=(E4M3, E4M3), bias=None, device="cpu", **others):
    """`b` is a weight's transpose, and `bias` a dtype."""
    names, factors = (*UNBIASED, *["bias"] * bool(bias)), factors_of(recipe, scales=SIGNED)
    case = Case("scaled_gemm", Size(m, n, k), names, (), None, Storage(*dtypes, bias), factors)
    return _call(case.op, case.stored(case.values(uniform(device))), others)


def mixed(rows, n, k, group=None, dtypes=(BF16, torch.uint8, BF16), *, device="cpu", **has):
    """`dtypes` are those of `a`, the weight and its scales. It `has` zeros, a bias, or backward."""
    (half, narrow, scale_dtype), draw = dtypes, uniform(device)
    b = Factor(*((0, 15) if narrow == torch.uint8 else (-4, 4)), (group, 1), SIGNED)
    names = ("weight", "scales", *(name for name in ("zeros", "bias") if has.get(name)))
    values = MixedCase("mixed_gemm", Size(1, n, k), names, factors=(Factor(), b)).values(draw)
    parts = values["weight"].to(narrow), values["scales"].to(scale_dtype), values.get("zeros")
    tensors = dict(zip(("weight", "scales", "zeros"), pack_weight(*parts), strict=True))
    if has.get("backward"):
        return _call(
            "_mixed_grad", {"grad": draw("", (*rows, n), -1, 1).to(half)} | tensors, {"k": k}
        )
    tensors |= {"bias": values["bias"].to(half)} if has.get("bias") else {}
    return _call("mixed_gemm", {"a": draw("", (*rows, k), -1, 1).to(half)} | tensors, {})


def _grouped(op, ends, sizes, names, storage, keywords, **fields):
    """What the op must not read is NaN."""
    case = GroupedCase(op, Size(*sizes), names, (), None, storage, ends=tuple(ends), **fields)
    values = case.values(uniform())
    exact = reference.exact(op, values | keywords)
    return Call(op, case.stored(case.spoiled(values)) | keywords, exact)


def ragged_m(ends, m, n, k, dtype=BF16, *, index=None, recipe=None, saves=False, **others):
    """`index` is its dtype and the rows of `a`. Beside the op's keywords, `bias` or `gate`."""
    has = {"bias": others.pop("bias", False), "b_up": others.pop("gate", False), "index": index}
    names = ("a", "b", "offs", *filter(has.get, has), *UNBIASED[2:] * bool(recipe))
    fields = {"index_dtype": index[0], "rows": index[1]} if index else {}
    fields |= {"factors": factors_of(recipe, scales=SIGNED)} if recipe else {}
    op = f"_grouped{'_gated' * has['b_up']}_gemm_saving" if saves else "grouped_gemm"
    storage = Storage(*2 * [E4M3 if recipe else dtype], dtype)
    return _grouped(op, ends, (m, n, k), names, storage, others, **fields)


def ragged_n(ends, *sizes, **others):
    return _grouped("grouped_gemm", ends, sizes, ("a", "b", "offs"), Storage(), others, ragged="n")


def ragged_k(ends, *sizes, bias=False, **others):
    names = ("a", "b", "offs", *["bias"] * bias)
    return _grouped("grouped_gemm", ends, sizes, names, Storage(layout="cr"), others, ragged="k")


def gate_grad(ends, *sizes):
    names, relu = ("grad", "b", "offs", "gate", "up", "weights"), {"activation": "relu"}
    return _grouped("_grouped_gate_grad", ends, sizes, names, Storage(layout="rr"), relu)
