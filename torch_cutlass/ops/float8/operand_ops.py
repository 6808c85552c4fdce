"""The ops behind `operands.py`, which has their meaning.

Each gives the values and scales of the straight form, then those of the transposed one. What is
computed comes wide after that, and a gradient ends with the hidden values and their scales. A form
that is not wanted is an empty tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...catalog.weight_formats import FP8_FORMATS, Group
from ...planner.launcher.forms import STRAIGHT, TRANSPOSED, WIDE, form_layouts, wide_layout
from ...planner.standalone import LauncherProblem
from ...planner.views import View
from ...runtime.dtypes import FLOAT_DTYPES
from ..dispatch.activations import ACTIVATIONS
from ..dispatch.checks import Checks, either, shape_of
from ..dispatch.halves import HALF_STEPS, gradient_of_pre, hidden_of
from ..dispatch.library import Result, declare, implement
from ..quantized.rounding import scaled_pair

# For each recipe, the values that share a scale: in activations and gradients, and in the weight.
GROUPS = {k: (x.activations.group, x.group) for k, x in FP8_FORMATS.items() if x.activations}
FP8 = torch.float8_e4m3fn


def _declare(name: str, arguments: str, results: int) -> Any:
    return declare(f"{name}({arguments}) -> ({', '.join(['Tensor'] * results)})")


_FORMS = "str recipe, int wanted"
_GATE = f"Tensor pre, str activation, str? halves, {_FORMS}"
QUANTIZE_TOKENS = _declare("_quantize_tokens", f"Tensor x, {_FORMS}", 4)
QUANTIZE_WEIGHTS = _declare(
    "_quantize_weights", f"{_FORMS}, Tensor first, Tensor? second=None, Tensor? third=None", 4
)
QUANTIZE_HIDDEN = _declare("_quantize_hidden", _GATE, 5)
QUANTIZE_PRE_GRADIENT = _declare(
    "_quantize_pre_gradient", f"Tensor grad, {_GATE}, bool wants_hidden", 7
)


def check_recipe(checks: Checks, recipe: str) -> None:
    if recipe not in GROUPS:
        checks.fail(f"recipe is {recipe!r}, but must be {either(GROUPS)}")


def check_operands(checks: Checks, recipe: str, wanted: int, **matrices: Tensor | None) -> None:
    check_recipe(checks, recipe)
    if not 0 <= wanted <= STRAIGHT + TRANSPOSED + WIDE:
        checks.fail(f"wanted is {wanted}, but must be a sum of STRAIGHT, TRANSPOSED and WIDE")
    given = {name: x for name, x in matrices.items() if x is not None}
    checks.operands(FLOAT_DTYPES, **given)
    for name, x in given.items():
        if x.dim() != 2:
            checks.fail(f"{name} has shape {shape_of(x)}, but must be a matrix")


def form_results(m: int, n: int, recipe: str, wanted: int, is_weight: bool = False) -> list[Result]:
    layouts = form_layouts(m, n, GROUPS[recipe][is_weight], wanted, is_weight)
    parts = zip(layouts, (FP8, torch.float32) * 2, strict=True)
    return [Result(shape, dtype, strides) for (shape, strides), dtype in parts]


def _computed_results(pre: Tensor, n: int, recipe: str, wanted: int) -> list[Result]:
    shape, strides = wide_layout(pre.shape[0], n, wanted)
    return [
        *form_results(pre.shape[0], n, recipe, wanted),
        Result(shape, pre.dtype, strides),
    ]


def quantized_forms(x: Tensor, group: Group, wanted: int) -> list[Tensor]:
    """With `x` itself as the wide form."""
    x, nothing = x.detach(), x.new_empty(0)
    straight = scaled_pair(x.float(), FP8, group) if wanted & STRAIGHT else (nothing, nothing)
    transposed = scaled_pair(x.float().T, FP8, group) if wanted & TRANSPOSED else (nothing, nothing)
    return [*straight, *transposed, x if wanted & WIDE else nothing]


def _stack_problem(
    matrices: Sequence[View | None], recipe: str, wanted: int, is_weight: bool
) -> LauncherProblem:
    from ...planner.launcher.operands import StackQuantization

    given = tuple(filter(None, matrices))
    return StackQuantization(given, GROUPS[recipe][is_weight], wanted, is_weight)


def _check_tokens(x: Tensor, recipe: str, wanted: int) -> list[Result]:
    check_operands(Checks("_quantize_tokens"), recipe, wanted, x=x)
    return form_results(x.shape[0], x.shape[1], recipe, wanted)


def _tokens_reference(x: Tensor, recipe: str, wanted: int) -> list[Tensor]:
    return quantized_forms(x, GROUPS[recipe][0], wanted)


def _tokens_problem(x: View, recipe: str, wanted: int) -> LauncherProblem:
    return _stack_problem([x], recipe, wanted, is_weight=False)


def _check_weights(recipe: str, wanted: int, **weights: Any) -> list[Result]:
    checks = Checks("_quantize_weights")
    check_operands(checks, recipe, wanted, **weights)
    given, k = {name: x for name, x in weights.items() if x is not None}, weights["first"].shape[1]
    for name, x in given.items():
        checks.exact_shape(name, x, (x.shape[0], k), "the columns of the first")
    return form_results(sum(x.shape[0] for x in given.values()), k, recipe, wanted, is_weight=True)


def _weights_reference(
    recipe: str, wanted: int, first: Tensor, second: Tensor | None, third: Tensor | None
) -> list[Tensor]:
    whole = torch.cat([x for x in (first, second, third) if x is not None])
    return quantized_forms(whole, GROUPS[recipe][1], wanted)


def _weights_problem(
    recipe: str, wanted: int, first: View, second: View | None, third: View | None
) -> LauncherProblem:
    return _stack_problem([first, second, third], recipe, wanted, is_weight=True)


def _hidden_columns(checks: Checks, pre: Tensor, activation: str, halves: str | None) -> int:
    checks.activation(activation, pre)
    if halves is not None and halves not in HALF_STEPS:
        checks.fail(f"halves is {halves!r}, but must be {either(HALF_STEPS)}")
    if halves and pre.shape[1] % 2 != 0:
        checks.fail(f"pre has {pre.shape[1]} columns, but halves needs an even number")
    return pre.shape[1] // 2 if halves else pre.shape[1]


def _check_hidden(
    pre: Tensor, activation: str, halves: str | None, recipe: str, wanted: int
) -> list[Result]:
    checks = Checks("_quantize_hidden")
    check_operands(checks, recipe, wanted, pre=pre)
    return _computed_results(pre, _hidden_columns(checks, pre, activation, halves), recipe, wanted)


def _hidden_reference(
    pre: Tensor, activation: str, halves: str | None, recipe: str, wanted: int
) -> list[Tensor]:
    hidden = hidden_of(pre.detach().float(), ACTIVATIONS[activation].forward, halves)
    return quantized_forms(hidden.to(pre.dtype), GROUPS[recipe][0], wanted)


def _check_gradient(
    grad: Tensor,
    pre: Tensor,
    activation: str,
    halves: str | None,
    recipe: str,
    wanted: int,
    wants_hidden: bool,
) -> list[Result]:
    checks = Checks("_quantize_pre_gradient")
    check_operands(checks, recipe, wanted, pre=pre, grad=grad)
    m, n = pre.shape[0], _hidden_columns(checks, pre, activation, halves)
    checks.exact_shape("grad", grad, (m, n), "that of the hidden values")
    hidden = form_results(m, n, recipe, TRANSPOSED * wants_hidden)
    return [*_computed_results(pre, pre.shape[1], recipe, wanted), *hidden[2:]]


def _gradient_reference(
    grad: Tensor,
    pre: Tensor,
    activation: str,
    halves: str | None,
    recipe: str,
    wanted: int,
    wants_hidden: bool,
) -> list[Tensor]:
    whole = gradient_of_pre(grad.detach().float(), pre.detach().float(), activation, halves)
    hidden = _hidden_reference(pre, activation, halves, recipe, TRANSPOSED * wants_hidden)
    return [*quantized_forms(whole.to(pre.dtype), GROUPS[recipe][0], wanted), *hidden[2:4]]


def _gate_problem(recipe: str, **arguments: Any) -> LauncherProblem:
    from ...planner.launcher.operands import GateQuantization

    return GateQuantization(block=GROUPS[recipe][0], **arguments)


implement(QUANTIZE_TOKENS, _check_tokens, _tokens_reference, _tokens_problem)
implement(QUANTIZE_WEIGHTS, _check_weights, _weights_reference, _weights_problem)
implement(QUANTIZE_HIDDEN, _check_hidden, _hidden_reference, _gate_problem)
implement(QUANTIZE_PRE_GRADIENT, _check_gradient, _gradient_reference, _gate_problem)
for _op in (QUANTIZE_TOKENS, QUANTIZE_WEIGHTS, QUANTIZE_HIDDEN, QUANTIZE_PRE_GRADIENT):
    torch.library.impl(_op.name(), "Autograd", torch.library.fallthrough_kernel)
