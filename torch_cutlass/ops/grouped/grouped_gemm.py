"""`grouped_gemm`, and two ops that also return what its backward pass needs."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compat import DispatchKeySet, OpOverload
from ...planner.problem import Problem
from ..dispatch.autograd import differentiate, recorder
from ..dispatch.library import Result, TensorOp, declare, implement
from ..dispatch.no_gradient import refusal
from .checks import GroupedChecks, check_grouped_gemm
from .derivatives import Call, GroupedGemm
from .describe import describe_grouped
from .problem import problem
from .reference import reference

_ARGUMENTS = (
    "Tensor a, Tensor b, Tensor? offs, Tensor? bias=None, Tensor? index=None, "
    "Tensor? scale_a=None, Tensor? scale_b=None, Tensor? b_up=None, *, "
    "str? activation=None, ScalarType? out_dtype=None"
)
GROUPED_GEMM: TensorOp = declare(f"grouped_gemm({_ARGUMENTS}) -> Tensor", copies_other_layouts=True)
# The first is for calls without `b_up`, and the second for those with it.
GROUPED_GEMM_SAVING = declare(
    f"_grouped_gemm_saving({_ARGUMENTS}) -> (Tensor out, Tensor pre)", copies_other_layouts=True
)
GROUPED_GATED_GEMM_SAVING = declare(
    f"_grouped_gated_gemm_saving({_ARGUMENTS}) -> (Tensor out, Tensor gate, Tensor up)",
    copies_other_layouts=True,
)


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    bias: Tensor | None = None,
    index: Tensor | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    b_up: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns `activation(a @ b + bias)` for each of G groups, contiguous.

    The operands' ranks say which axis the groups share out, as for `torch._grouped_mm`:

        ragged M   (M, K) x (G, K, N) -> (M, N)
        ragged N   (G, M, K) x (K, N) -> (M, N)
        ragged K   (M, K) x (K, N) -> (G, M, N)
        batches    (G, M, K) x (G, K, N) -> (G, M, N)

    Args:
        a, b: bf16 or fp16, or with a ragged M both FP8. Any strides.
        offs: int32 `(G,)`, where each group ends; None for batches. The host never reads it. Each
            end is held between the one before it and the axis's size. Rows or columns past the
            last group are zero in the result.
        bias: `(G, N)`. Not with a ragged N.
        index: int32 or int64 `(M,)`: multiplies `a[index]`, with a row of zeros for an index that
            is out of range. Ragged M only.
        scale_a: For FP8, as for `scaled_gemm`, or one value for each row of `a`.
        scale_b: For FP8, as for `scaled_gemm` with a leading G, or `(G, N)`.
        b_up: Makes `b` the gate: `activation(a @ b) * (a @ b_up)`, with "silu" by default.
        activation: "relu", "relu2", "gelu", "gelu_tanh", "quick_gelu" or "silu".
        out_dtype: `torch.float32` widens the result. FP8 gives bf16 by default, or fp16.
    """
    tensors = a, b, offs, bias, index, scale_a, scale_b, b_up
    if activation is None and out_dtype is None:
        return GROUPED_GEMM(*tensors)  # Parsing keywords is a good part of a call's host time.
    return GROUPED_GEMM(*tensors, activation=activation, out_dtype=out_dtype)


def _check_saving(**arguments: Any) -> list[Result]:
    if any(arguments[name] is not None for name in ("b_up", "scale_a", "scale_b")):
        GroupedChecks("_grouped_gemm_saving").fail(
            "b_up and scales must be None; _grouped_gated_gemm_saving takes b_up"
        )
    return 2 * check_grouped_gemm(**arguments)


def _check_gated_saving(**arguments: Any) -> list[Result]:
    if arguments["b_up"] is None:
        GroupedChecks("_grouped_gated_gemm_saving").fail("b_up is None, but must be a tensor")
    return 3 * check_grouped_gemm(**arguments)


def _saving_problem(**arguments: Any) -> Problem:
    return replace(problem(**arguments), wanted=("pre", "pre_up"))


_record_node = recorder(GroupedGemm)
_record_scaled = refusal(GROUPED_GEMM, "detach it, or train with 16-bit operands")


def _record(op: OpOverload, keyset: DispatchKeySet, *given: Tensor | None, **keywords: Any) -> Any:
    # The dispatcher leaves out the last arguments if they are None.
    a, b, offs, bias, index, scale_a, scale_b, b_up, *_ = *given, None, None, None, None, None
    activation, out_dtype = keywords.get("activation"), keywords.get("out_dtype")
    if scale_a is not None or scale_b is not None:
        if op is not GROUPED_GEMM:  # Its check raises.
            return op.redispatch(keyset, *given)
        return _record_scaled(keyset, *given, **keywords)
    saving = op
    if b_up is not None:
        activation = activation or "silu"
    if op is GROUPED_GEMM and activation is not None:
        saving = GROUPED_GEMM_SAVING if b_up is None else GROUPED_GATED_GEMM_SAVING
    results = _record_node(
        Call(saving, keyset, activation, out_dtype), offs, index, bias, a, b, b_up
    )
    return results if saving is op else results[0]


implement(GROUPED_GEMM, check_grouped_gemm, reference, problem)
implement(GROUPED_GEMM_SAVING, _check_saving, reference, _saving_problem)
implement(GROUPED_GATED_GEMM_SAVING, _check_gated_saving, reference, _saving_problem)
for _op in (GROUPED_GEMM, GROUPED_GEMM_SAVING, GROUPED_GATED_GEMM_SAVING):
    differentiate(_op, partial(_record, _op))
    describe_grouped(_op)
