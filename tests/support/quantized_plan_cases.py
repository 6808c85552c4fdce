"""Calls of the quantized ops on real CPU tensors, with their FP64 references, for the planner."""

from dataclasses import dataclass, field

import torch

from tests.support.emulator.steps import run_plan
from tests.support.plan_cases import ACTIVATIONS, H100, SHIPPED
from torch_cutlass import pack_weight
from torch_cutlass.planner.planning import make_plan
from torch_cutlass.planner.problem import Options
from torch_cutlass.runtime.calls import Operand
from torch_cutlass.runtime.operators import OPERATORS

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# How much of M and K, and of K and N, one scale covers. None is all.
BLOCKS_OF_A = {"tensor": (None, None), "row": (1, None), "block": (1, 128)}
BLOCKS_OF_B = {"tensor": (None, None), "row": (None, 1), "block": (128, 128), "group": (128, 1)}


@dataclass
class Call:
    op: str
    arguments: dict
    # In FP64. Calls on meta tensors have none.
    exact: torch.Tensor | None = field(default=None, repr=False)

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
        [result] = run_plan(plan, self.tensors)
        assert result.is_contiguous()
        assert result.dtype == self.arguments.get("out_dtype", result.dtype)
        torch.testing.assert_close(result, self.exact.to(result.dtype), rtol=0, atol=0)


def scales_for(shape, block, device):
    """Scales of 1 or 2 with either sign, and the one of each element."""
    steps = [step or max(size, 1) for step, size in zip(block, shape, strict=True)]
    counts = [-(-size // step) if step else 1 for step, size in zip(block, shape, strict=True)]
    scales = torch.tensor([1.0, 2, -1, -2], device=device)[torch.randint(4, counts, device=device)]
    rows, columns = (torch.arange(x, device=device) // y for x, y in zip(shape, steps, strict=True))
    return scales, scales[rows][:, columns].double()


def scaled(m, n, k, recipe=("row", "row"), dtypes=(E4M3, E4M3), bias=None, device="cpu", **others):
    """`b` is a weight's transpose, and `bias` a dtype."""
    a, b = (
        torch.randint(-1, 2, (m, k), device=device),
        torch.randint(-1, 2, (n, k), device=device).T,
    )
    scale_a, each_a = scales_for((m, k), BLOCKS_OF_A[recipe[0]], device)
    scale_b, each_b = scales_for((k, n), BLOCKS_OF_B[recipe[1]], device)
    arguments = {"a": a.to(dtypes[0]), "b": b.to(dtypes[1]), "scale_a": scale_a, "scale_b": scale_b}
    exact = (a * each_a) @ (b * each_b)
    if bias:
        arguments["bias"] = torch.randint(-3, 4, (n,), device=device).to(bias)
        exact = exact + arguments["bias"]
    return Call("scaled_gemm", arguments | others, ACTIVATIONS[others.get("activation")](exact))


def mixed(rows, n, k, group=None, dtypes=(BF16, torch.uint8, BF16), *, device="cpu", **has):
    """`dtypes` are those of `a`, the weight and its scales. It `has` zeros, a bias, or backward."""
    half, narrow, scale_dtype = dtypes
    is_nibble = narrow == torch.uint8
    q = torch.randint(*((0, 16) if is_nibble else (-4, 5)), (k, n), device=device)
    scales, each = scales_for((k, n), (group, 1), device)
    zeros = torch.randint_like(scales, 8) if has.get("zeros") else None
    if zeros is None:
        weight = (q - 8 * is_nibble) * each
    else:
        weight = (q - zeros.repeat_interleave(group or k, 0)) * each
    packed = pack_weight(q.to(narrow), scales.to(scale_dtype), zeros)
    arguments = dict(zip(("weight", "scales", "zeros"), packed, strict=True))
    if has.get("backward"):
        grad = torch.randint(-1, 2, (*rows, n), device=device).double()
        return Call("_mixed_grad", {"grad": grad.to(half), **arguments, "k": k}, grad @ weight.T)
    a = torch.randint(-1, 2, (*rows, k), device=device).double()
    exact = a @ weight
    if has.get("bias"):
        arguments["bias"] = torch.randint(-3, 4, (n,), device=device).to(half)
        exact = exact + arguments["bias"]
    return Call("mixed_gemm", {"a": a.to(half), **arguments}, exact)
