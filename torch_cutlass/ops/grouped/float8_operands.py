"""The ops that quantize the operands of FP8 experts. None has a gradient.

Each form is values and their scales, with K last. One that is not wanted is two empty tensors. A
transposed form of the choices' rows is an operand of `_grouped_scaled_sums`: each group is padded
to whole blocks, and no scale spans two groups. `ends` is that op's `offs`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...catalog.quantized import SCALE_BLOCK
from ...planner.launcher import group_forms
from ...planner.launcher.group_forms import ABSENT, Layout, blocks_in, most_blocks
from ...planner.launcher.scale_blocks import ROW_BLOCK, WHOLE
from ...planner.standalone import LauncherProblem
from ...planner.views import TMA_ALIGNMENT_BYTES, View
from ...runtime.dtypes import FLOAT_DTYPES, INDEX_DTYPES, torch_dtype
from ..dispatch.activations import ACTIVATIONS, gate_backward
from ..dispatch.checks import shape_of
from ..dispatch.library import Result, declare, implement
from ..quantized.rounding import scaled_pair
from .checks import GroupedChecks
from .reference import group_slices
from .rows import plain_take

_FORMS = "Tensor values, Tensor scales, Tensor values_t, Tensor scales_t"
# Of each (N, K) matrix of a stack.
QUANTIZE_EXPERTS = declare(
    "_quantize_experts(Tensor weights, *, bool has_blocks, bool straight, bool transposed)"
    f" -> ({_FORMS})"
)
# Of x[index]. Rows past the last group count as zeros.
QUANTIZE_CHOICES = declare(
    "_quantize_choices(Tensor x, Tensor index, Tensor offs, *, bool has_blocks, bool straight)"
    f" -> (Tensor ends, {_FORMS})"
)
# Of act(gate) * up, from the two halves of `pre`.
QUANTIZE_GATE = declare(
    "_quantize_gate(Tensor pre, *, str activation, bool has_blocks)"
    " -> (Tensor values, Tensor scales)",
    copies_other_layouts=True,
)
# Takes `grad` back through act(gate) * up * weights[index]. The forms are of the gradient of `pre`,
# and `hidden` is that product again, transposed. A row of `dots` sums to its weight's gradient.
QUANTIZE_GATE_GRAD = declare(
    "_quantize_gate_grad(Tensor grad, Tensor pre, Tensor weights, "
    "Tensor index, Tensor offs, *, str activation, bool has_blocks, bool straight, "
    f"bool transposed, bool hidden) -> (Tensor ends, {_FORMS}, Tensor hidden_t, "
    "Tensor hidden_scales_t, Tensor dots)",
    copies_other_layouts=True,
)
_FP8 = torch.float8_e4m3fn


class _Checks(GroupedChecks):
    def operand(self, name: str, x: Tensor, rank: int, dtypes: Sequence[torch.dtype]) -> None:
        self.dtype(name, x.dtype, dtypes)
        if x.dim() != rank:
            self.fail(f"{name} has shape {shape_of(x)}, but must be {rank}-D")

    def features(self, name: str, x: Tensor, size: int, step: int = TMA_ALIGNMENT_BYTES) -> None:
        if size == 0 or size % step:
            self.fail(
                f"{name} has shape {shape_of(x)}, but must have a positive multiple of {step} "
                f"features, not {size}"
            )

    def groups_of(self, offs: Tensor) -> int:
        if (groups := self.ends(offs)) == 0:
            self.fail("offs is empty, but must have the end of at least one group")
        return groups


def _results(*layouts: Layout) -> list[Result]:
    return [Result(x.shape, torch_dtype(x.dtype), x.strides) for x in layouts]


def _straight(rows: int, n: int, has_blocks: bool, is_wanted: bool = True) -> list[Layout]:
    most = torch.sym_max if isinstance(rows, torch.SymInt) else max
    return group_forms.straight(rows, n, has_blocks, most) if is_wanted else ABSENT


def _check_experts(
    weights: Tensor, has_blocks: bool, straight: bool, transposed: bool
) -> list[Result]:
    checks = _Checks("_quantize_experts")
    checks.operand("weights", weights, 3, FLOAT_DTYPES)
    groups, n, k = weights.shape
    for size in (n, k):
        checks.features("weights", weights, size)
    return _results(
        *(group_forms.of_weights(groups, n, k, has_blocks) if straight else ABSENT),
        *(group_forms.of_weights(groups, k, n, has_blocks) if transposed else ABSENT),
    )


def _check_choices(
    x: Tensor, index: Tensor, offs: Tensor, has_blocks: bool, straight: bool
) -> list[Result]:
    checks = _Checks("_quantize_choices")
    checks.operand("x", x, 2, FLOAT_DTYPES)
    checks.operand("index", index, 1, (torch.int32,))
    groups, rows, n = checks.groups_of(offs), index.shape[0], x.shape[1]
    checks.features("x", x, n)
    return _results(
        Layout((groups,), "s32"),
        *_straight(rows, n, has_blocks, straight),
        *group_forms.transposed(rows, n, groups, has_blocks),
    )


def _check_gate(pre: Tensor, activation: str, has_blocks: bool) -> list[Result]:
    checks = _Checks("_quantize_gate")
    checks.operand("pre", pre, 2, (torch.bfloat16,))
    checks.features("pre", pre, pre.shape[1], 2 * TMA_ALIGNMENT_BYTES)
    checks.activation(activation, pre)
    rows, n = pre.shape[0], pre.shape[1] // 2
    return _results(*_straight(rows, n, has_blocks))


def _check_gate_grad(
    grad: Tensor,
    pre: Tensor,
    weights: Tensor,
    index: Tensor,
    offs: Tensor,
    activation: str,
    has_blocks: bool,
    straight: bool,
    transposed: bool,
    hidden: bool,
) -> list[Result]:
    checks = _Checks("_quantize_gate_grad")
    checks.operand("grad", grad, 2, (torch.bfloat16,))
    groups, (rows, n) = checks.groups_of(offs), grad.shape
    # No block of a row may have parts of both halves.
    checks.features("grad", grad, n, SCALE_BLOCK if has_blocks else TMA_ALIGNMENT_BYTES)
    checks.dtype("pre", pre.dtype, (torch.bfloat16,))
    checks.exact_shape("pre", pre, (rows, 2 * n), "gate and up for each hidden value")
    checks.operand("weights", weights, 1, FLOAT_DTYPES)
    checks.dtype("index", index.dtype, INDEX_DTYPES)
    checks.exact_shape("index", index, (rows,), "one for each row")
    checks.activation(activation, grad)
    return _results(
        Layout((groups,), "s32"),
        *_straight(rows, 2 * n, has_blocks, straight),
        *(group_forms.transposed(rows, 2 * n, groups, has_blocks) if transposed else ABSENT),
        *(group_forms.transposed(rows, n, groups, has_blocks) if hidden else ABSENT),
        Layout((rows, blocks_in(n)), "f32"),
    )


# From here on, the references.
def _rounded(x: Tensor, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The values come widened, since the CPU's autocast cannot concatenate FP8."""
    values, scales = scaled_pair(x.float(), _FP8, block)
    return values.float(), scales


def _by_rows(x: Tensor, has_blocks: bool) -> tuple[Tensor, Tensor]:
    return _rounded(x, ROW_BLOCK if has_blocks else (1, WHOLE))


def _by_groups(x: Tensor, parts: list[slice], has_blocks: bool) -> tuple[Tensor, Tensor]:
    """The transposed form."""
    padded = [F.pad(x[part].T, (0, (part.start - part.stop) % SCALE_BLOCK)) for part in parts]
    spare = most_blocks(len(x), len(parts)) * SCALE_BLOCK - sum(each.shape[1] for each in padded)
    padded.append(x.new_zeros(x.shape[1], spare))
    values, scales = zip(*(_by_rows(each, has_blocks) for each in padded), strict=True)
    return torch.cat(values, 1), torch.cat(scales, 1) if has_blocks else torch.stack(scales[:-1])


def _absent() -> tuple[Tensor, Tensor]:
    return torch.empty(0, device="cpu"), torch.empty(0, device="cpu")


def _in_groups(x: Tensor, parts: list[slice]) -> Tensor:
    """With zeros past the last."""
    return F.pad(x[: parts[-1].stop], (0, 0, 0, len(x) - parts[-1].stop))


def _ends(parts: list[slice]) -> Tensor:
    return torch.tensor([blocks_in(x.stop - x.start) for x in parts], device="cpu").cumsum(0)


def _experts(weights: Tensor, has_blocks: bool, straight: bool, transposed: bool) -> list[Tensor]:
    block = (SCALE_BLOCK, SCALE_BLOCK) if has_blocks else (1, WHOLE)
    results: list[Tensor] = []
    for stack, is_wanted in ((weights, straight), (weights.mT, transposed)):
        pairs = [_rounded(x, block) for x in stack] if is_wanted else []
        results += map(torch.stack, zip(*pairs, strict=True)) if pairs else _absent()
    return results


def _choices(
    x: Tensor, index: Tensor, offs: Tensor, has_blocks: bool, straight: bool
) -> list[Tensor]:
    parts = group_slices(offs, len(index))
    rows = _in_groups(plain_take(x, index), parts)
    first = _by_rows(rows, has_blocks) if straight else _absent()
    return [_ends(parts), *first, *_by_groups(rows, parts, has_blocks)]


def _gate(pre: Tensor, activation: str, has_blocks: bool) -> list[Tensor]:
    gate, up = pre.float().chunk(2, 1)
    hidden = (ACTIVATIONS[activation].forward(gate) * up).to(pre.dtype)
    return [*_by_rows(hidden, has_blocks)]


def _gate_grad(
    grad: Tensor,
    pre: Tensor,
    weights: Tensor,
    index: Tensor,
    offs: Tensor,
    activation: str,
    has_blocks: bool,
    straight: bool,
    transposed: bool,
    hidden: bool,
) -> list[Tensor]:
    (rows, n), parts = grad.shape, group_slices(offs, len(grad))
    gate, up = _in_groups(pre.float(), parts).chunk(2, 1)
    flow, factors = (
        _in_groups(x.float(), parts) for x in (grad, plain_take(weights[:, None], index))
    )
    product = ACTIVATIONS[activation].forward(gate) * up
    grad_pre = torch.cat(gate_backward(flow * factors, gate, up, activation), 1).to(grad.dtype)
    terms = F.pad(flow * product, (0, -n % SCALE_BLOCK)).view(rows, blocks_in(n), SCALE_BLOCK)
    return [
        _ends(parts),
        *(_by_rows(grad_pre, has_blocks) if straight else _absent()),
        *(_by_groups(grad_pre, parts, has_blocks) if transposed else _absent()),
        *(
            _by_groups((product * factors).to(grad.dtype), parts, has_blocks)
            if hidden
            else _absent()
        ),
        terms.sum(2),
    ]


def _planner() -> Any:
    from ...planner.launcher import group_quantizing

    return group_quantizing


def _gate_grad_problem(
    grad: View, pre: View, weights: View, activation: str, hidden: bool, **x: Any
) -> LauncherProblem:
    from ...planner.launcher.group_quantizing import ChoiceQuantization, GateGradient

    gate = GateGradient(pre, weights, activation, hidden)
    return ChoiceQuantization(grad, gate=gate, **x)


implement(
    QUANTIZE_EXPERTS, _check_experts, _experts, lambda **x: _planner().ExpertQuantization(**x)
)
implement(
    QUANTIZE_CHOICES,
    _check_choices,
    _choices,
    lambda x, **others: _planner().ChoiceQuantization(x, **others),
)
implement(QUANTIZE_GATE, _check_gate, _gate, lambda **x: _planner().GateQuantization(**x))
implement(QUANTIZE_GATE_GRAD, _check_gate_grad, _gate_grad, _gate_grad_problem)
for _op in (QUANTIZE_EXPERTS, QUANTIZE_CHOICES, QUANTIZE_GATE, QUANTIZE_GATE_GRAD):
    torch.library.impl(_op.name(), "Autograd", torch.library.fallthrough_kernel)
