"""The ops behind `norms.py`: a norm that quantizes its result, and that result's transposed form.

The first leaves `terms`, in FP32: the norm's scale for each column, its bias for each column, and
then each row's mean and factor. From those and the stream, the second makes the same values again.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor, float32

from ...planner.launcher.forms import STRAIGHT, TRANSPOSED
from ...planner.standalone import LauncherProblem
from ...runtime.dtypes import FLOAT_DTYPES, HALF_DTYPES
from ..dispatch.checks import Checks
from ..dispatch.library import Result, declare, implement
from ..rowwise.checks import ABSENT, rounded_if
from ..rowwise.formulas import Norm
from ..rowwise.norm import check_normalize, composed_norm
from .operand_ops import GROUPS, check_operands, check_recipe, form_results, quantized_forms

# The results of `_normalize`, of which the first is empty unless it `is_wide_too`.
NORMALIZE_QUANTIZED = declare(
    "_normalize_quantized(Tensor x, Tensor? addend, Tensor? weight, Tensor? bias, float eps, "
    "bool centers, float offset, float addend_scale, ScalarType out_dtype, str recipe, "
    "bool is_wide_too) -> (Tensor out, Tensor stream, Tensor values, Tensor scales, Tensor terms)"
)
QUANTIZE_NORMED = declare(
    "_quantize_normed(Tensor stream, Tensor terms, ScalarType dtype, str recipe)"
    " -> (Tensor values_t, Tensor scales_t)"
)


def _check_norm(x: Tensor, recipe: str, is_wide_too: bool, **others: Any) -> list[Result]:
    out, stream = check_normalize(x, residual=None, **others)
    checks, m, n = Checks("_normalize_quantized"), prod(x.shape[:-1]), x.shape[-1]
    checks.dtype("out_dtype", out.dtype, HALF_DTYPES)
    checks.dtype("x", x.dtype, FLOAT_DTYPES)
    check_recipe(checks, recipe)
    straight = form_results(m, n, recipe, STRAIGHT)[:2]
    return [out if is_wide_too else ABSENT, stream, *straight, Result((2 * (n + m),), float32)]


def _norm_reference(recipe: str, is_wide_too: bool, **given: Any) -> list[Tensor]:
    given = {name: x.detach() if isinstance(x, Tensor) else x for name, x in given.items()}
    out, stream = composed_norm(residual=None, **given)
    norm, n = Norm(*(given[name] for name in Norm._fields)), out.shape[-1]
    rows = (given["x"] if given["addend"] is None else stream).reshape(-1, n)
    scales = rows.new_ones(n) if norm.weight is None else norm.weight.float() + norm.offset
    bias = rows.new_zeros(n) if norm.bias is None else norm.bias
    terms = torch.cat([scales.float(), bias.float(), torch.cat(norm.statistics(rows), 1).flatten()])
    straight = quantized_forms(out.view(-1, n), GROUPS[recipe][0], STRAIGHT)[:2]
    return [out if is_wide_too else rounded_if(out, None), stream, *straight, terms]


def _check_normed(stream: Tensor, terms: Tensor, dtype: torch.dtype, recipe: str) -> list[Result]:
    checks = Checks("_quantize_normed")
    check_operands(checks, recipe, TRANSPOSED, stream=stream)
    checks.dtype("dtype", dtype, HALF_DTYPES)
    checks.dtype("stream", stream.dtype, (dtype, float32))
    checks.dtype("terms", terms.dtype, (float32,))
    m, n = stream.shape
    checks.exact_shape("terms", terms, (2 * (n + m),), "as _normalize_quantized made it")
    return form_results(m, n, recipe, TRANSPOSED)[2:]


def _normed_reference(
    stream: Tensor, terms: Tensor, dtype: torch.dtype, recipe: str
) -> list[Tensor]:
    m, n = stream.shape
    scales, bias, statistics = terms.split([n, n, 2 * m])
    mean, factor = statistics.reshape(m, 2).split(1, 1)
    out = (stream.detach().float() - mean) * factor * scales + bias
    return quantized_forms(out.to(dtype), GROUPS[recipe][0], TRANSPOSED)[2:4]


def _norm_problem(recipe: str, **arguments: Any) -> LauncherProblem:
    from ...planner.launcher.operands import QuantizingNorm

    return QuantizingNorm(residual=None, block=GROUPS[recipe][0], **arguments)


def _normed_problem(recipe: str, **arguments: Any) -> LauncherProblem:
    from ...planner.launcher.operands import NormQuantization

    return NormQuantization(block=GROUPS[recipe][0], **arguments)


implement(NORMALIZE_QUANTIZED, _check_norm, _norm_reference, _norm_problem)
implement(QUANTIZE_NORMED, _check_normed, _normed_reference, _normed_problem)
for _op in (NORMALIZE_QUANTIZED, QUANTIZE_NORMED):
    torch.library.impl(_op.name(), "Autograd", torch.library.fallthrough_kernel)
