"""Calls of the grouped ops on real CPU tensors, with a loop over the groups in FP64."""

import torch

from tests.support.emulator.steps import run_plan
from tests.support.plan_cases import ACTIVATIONS, integers
from tests.support.quantized_plan_cases import (
    BF16,
    BLOCKS_OF_A,
    BLOCKS_OF_B,
    E4M3,
    Call,
    scales_for,
)
from torch_cutlass.planner.planning import candidate_plans
from torch_cutlass.planner.problem import Options


class GroupedCall(Call):
    """`exact` is a list, with every result."""

    def check(self, plan):
        results = run_plan(plan, self.tensors)
        assert all(result.is_contiguous() for result in results)
        dtype = self.arguments.get("out_dtype") or results[0].dtype
        torch.testing.assert_close(results, [x.to(dtype) for x in self.exact], rtol=0, atol=0)

    def check_each_kind(self, specs, gpu):
        """The planner's pick, and one plan for each kind of kernel. Returns those."""
        self.check(self.plan(specs, gpu))
        kinds = {}
        for _, plan in candidate_plans(self.problem, specs, gpu, Options()):
            spec = plan.spec
            kind = (spec.family, spec.op, spec.schedule, spec.gathers, spec.scale_block)
            kinds.setdefault((*kind, spec.dtype_out), plan)
        for plan in kinds.values():
            self.check(plan)
        return list(kinds.values())


def spans(ends, extent):
    start = 0
    for end in ends:
        end = min(max(start, end), extent)
        yield slice(start, end)
        start = end


def offs_of(ends):
    return torch.tensor(ends, dtype=torch.int32)


def row_products(a, b, ends, bias=None):
    total = torch.zeros(len(a), b.shape[2], dtype=torch.float64)
    for group, rows in enumerate(spans(ends, len(a))):
        total[rows] = a[rows].double() @ b[group].double() + (0 if bias is None else bias[group])
    return total


def taken(a, index):
    rows = torch.zeros(len(index), a.shape[1], dtype=torch.float64)
    for place, row in enumerate(index.tolist()):
        if 0 <= row < len(a):
            rows[place] = a[row]
    return rows


def ragged_m(ends, m, n, k, dtype=BF16, *, index=None, recipe=None, saves=False, **others):
    """`index` is its dtype and the rows of `a`. Beside the op's keywords, `bias` or `gate`."""
    groups, rows = len(ends), index[1] if index else m
    has_bias, has_gate = others.pop("bias", False), others.pop("gate", False)
    a, b = integers(rows, k, dtype=dtype), integers(groups, n, k, dtype=dtype).mT
    arguments = {"a": a, "b": b, "offs": offs_of(ends), **others}
    if recipe:
        arguments |= {"a": a.to(E4M3), "b": b.to(E4M3)}
        arguments["scale_a"], each_a = scales_for((rows, k), BLOCKS_OF_A[recipe[0]], "cpu")
        drawn = [scales_for((k, n), BLOCKS_OF_B[recipe[1]], "cpu") for _ in range(groups + 1)]
        arguments["scale_b"], each_b = (torch.stack(x)[1:] for x in zip(*drawn, strict=True))
        a, b = a * each_a, b * each_b
    if index:
        arguments["index"] = torch.randint(-1, rows + 1, (m,), dtype=index[0])
        a = taken(a, arguments["index"])
    if has_bias:
        arguments["bias"] = 3 * integers(groups, n, dtype=dtype)
    pre = row_products(a, b, ends, arguments.get("bias"))
    exact = [ACTIVATIONS[others.get("activation")](pre), pre]
    if has_gate:
        arguments["b_up"] = integers(groups, n, k, dtype=dtype).mT
        up = row_products(a, arguments["b_up"], ends)
        exact = [exact[0] * up, pre, up]
    if saves:
        return GroupedCall(f"_grouped{'_gated' * has_gate}_gemm_saving", arguments, exact)
    return GroupedCall("grouped_gemm", arguments, exact[:1])


def ragged_n(ends, m, n, k, dtype=BF16, **others):
    a, b = integers(len(ends), m, k, dtype=dtype), integers(n, k, dtype=dtype).T
    exact = ACTIVATIONS[others.get("activation")](row_products(b.T, a.mT, ends).T)
    return GroupedCall("grouped_gemm", {"a": a, "b": b, "offs": offs_of(ends), **others}, [exact])


def ragged_k(ends, m, n, k, dtype=BF16, *, bias=False, **others):
    a, b = integers(k, m, dtype=dtype).T, integers(k, n, dtype=dtype)
    arguments = {"a": a, "b": b, "offs": offs_of(ends), **others}
    pre = torch.zeros(len(ends), m, n, dtype=torch.float64)
    for group, part in enumerate(spans(ends, k)):
        pre[group] = a[:, part].double() @ b[part].double()
    if bias:
        arguments["bias"] = 3 * integers(len(ends), n, dtype=dtype)
        pre += arguments["bias"][:, None]
    return GroupedCall("grouped_gemm", arguments, [ACTIVATIONS[others.get("activation")](pre)])


def gate_grad(ends, m, n, k, dtype=BF16):
    """What was saved is NaN past the last group."""
    grad, b = integers(m, k, dtype=dtype), integers(len(ends), k, n, dtype=dtype)
    gate, up = integers(2, m, n, dtype=dtype)
    product = row_products(grad, b, ends)
    exact = torch.cat([product * up * (gate > 0), product * gate.relu()], 1)
    end = max((rows.stop for rows in spans(ends, m)), default=0)
    gate[end:] = up[end:] = torch.nan
    arguments = {"grad": grad, "b": b, "offs": offs_of(ends), "gate": gate, "up": up}
    return GroupedCall("_grouped_gate_grad", arguments | {"activation": "relu"}, [exact])
