"""The products of a loss, which may stop at a limit that only the device knows.

A limit is one int32. It counts the rows of the result that are wanted, or the part of K that is not
zero. Other rows are unspecified, and with a limit of 0 nothing need be written. `out` may be wider
than the product, and its other columns are then unspecified too.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ...catalog.dtypes import DTYPES
from ...catalog.epilogues.definitions.softmax import OPERATIONS
from ...compat import OpOverload, name_of
from ...planner.problem import Problem
from ...planner.views import View
from ...runtime.dtypes import REAL_DTYPES
from ..dispatch.arithmetic import pre_activation, wide_dtype
from ..dispatch.checks import Checks, shape_of
from ..dispatch.library import Result, declare, implement
from ..fused.epilogue_call import call_of

_SOFTMAX = (
    "Tensor a, Tensor b, Tensor shift, Tensor scale, Tensor target, Tensor classes, Tensor? bias, "
    "Tensor? gain, Tensor? limit, Tensor(a!)? out"
)
# The epilogues of catalog/epilogues/definitions/softmax.py. `scale` and `gain` have one value.
SOFTMAX_TERMS = declare(f"_softmax_terms({_SOFTMAX}) -> (Tensor best, Tensor mass)")
SOFTMAX_MOMENTS = declare(
    f"_softmax_moments({_SOFTMAX}) -> (Tensor best, Tensor mass, Tensor moment, Tensor total)"
)
# As `gemm_`, with a bias. The limit cuts the `axis`: "m" or "k".
LIMITED_GEMM = declare(
    "_limited_gemm_(Tensor(a!) out, Tensor a, Tensor b, Tensor? bias, Tensor? limit, *, str axis, "
    "float alpha=1., float beta=0.) -> ()"
)


class LossChecks(Checks):
    def matrix(self, name: str, x: Tensor) -> None:
        if x.dim() != 2:
            self.fail(f"{name} has shape {shape_of(x)}, but must be a matrix")
        self.dtype(name, x.dtype, REAL_DTYPES)

    def vectors(self, size: int, dtype: torch.dtype, **vectors: Tensor | None) -> None:
        for name, x in vectors.items():
            if x is not None:
                self.exact_shape(name, x, (size,), "the shape")
                self.dtype(name, x.dtype, [dtype])

    def limited_product(
        self, a: Tensor, b: Tensor, bias: Tensor | None, limit: Tensor | None, out: Tensor | None
    ) -> tuple[int, ...]:
        self.matrix("a", a)
        self.matrix("b", b)
        self.operands(a=a, b=b)
        m, n = self.product(a, b)
        self.vectors(n, a.dtype, bias=bias)
        self.vectors(1, torch.int32, limit=limit)
        if out is not None and (out.dim() != 2 or out.shape[0] != m or out.shape[1] < n):
            self.fail(f"out has shape {shape_of(out)}, but the product has shape {(m, n)}")
        return m, n


def _limited(problem: Problem, limit: View | None, axis: str, out: View | None) -> Problem:
    problem = replace(problem, limit=limit, limited_axis=axis if limit else None)
    if out is None:
        return problem
    (m, width), n, step = out.shape, problem.b.shape[1], out.dtype.tma_alignment
    is_padded = bool(width >= n + -n % step)
    return replace(problem, out=replace(out, shape=(m, n)), is_out_padded=is_padded)


def wanted_rows(rows: int, limit: Tensor | None) -> int:
    """For a reference."""
    return rows if limit is None else min(rows, max(0, int(limit)))


def unspecified_below(x: Tensor, rows: int) -> Tensor:
    """A reference fills the rows that it leaves out with NaN, so that any use of them shows."""
    return torch.cat([x, x.new_full((rows - len(x), *x.shape[1:]), torch.nan)])


def _operation(bias: object, gain: object) -> str:
    if gain is not None:
        return "capped_softmax_gemm"
    return "softmax_gemm" if bias is None else "biased_softmax_gemm"


def _install_softmax(op: OpOverload, *optional: str) -> None:
    checks = LossChecks(name_of(op))

    def check(
        a: Tensor,
        b: Tensor,
        shift: Tensor,
        scale: Tensor,
        target: Tensor,
        classes: Tensor,
        bias: Tensor | None,
        gain: Tensor | None,
        limit: Tensor | None,
        out: Tensor | None,
    ) -> list[Result]:
        (m, n), wide = checks.limited_product(a, b, bias, limit, out), wide_dtype(a.dtype)
        checks.vectors(m, wide, shift=shift)
        checks.vectors(1, wide, scale=scale, gain=gain)
        checks.vectors(m, torch.int32, target=target)
        checks.vectors(n, torch.int32, classes=classes)
        if gain is not None and bias is None:
            checks.fail("gain is given, but goes only with a bias")
        if out is not None:
            checks.dtype("out", out.dtype, [a.dtype])
        if n == 0:
            checks.fail("b has no columns, but a softmax needs one")
        return [Result((m,), wide)] * (2 + len(optional))

    def reference(
        a: Tensor, b: Tensor, limit: Tensor | None, out: Tensor | None, **inputs: Tensor
    ) -> list[Tensor]:
        epilogue = OPERATIONS[_operation(inputs["bias"], inputs["gain"])].epilogue
        rows = wanted_rows(len(a), limit)
        inputs |= {name: inputs[name][:rows, None] for name in ("shift", "target")}
        call = call_of(epilogue.text, " ".join(("out", *optional)))
        terms, *sums = call.reference(a[:rows], b, *(inputs[x.name] for x in epilogue.inputs))
        if out is not None:
            out[:rows, : b.shape[1]] = terms
        return [unspecified_below(x, len(a)) for x in sums]

    def problem(a: View, b: View, limit: View | None, out: View | None, **inputs: View) -> Problem:
        for name in ("shift", "target"):
            x = inputs[name]
            inputs[name] = replace(x, shape=(*x.shape, 1), strides=(*x.strides, 0))
        operation = _operation(inputs["bias"], inputs["gain"])
        wanted, wide = ("out",) * bool(out) + optional, DTYPES[a.dtype.accumulator]
        return _limited(
            Problem(operation, a, b, wide, inputs=inputs, wanted=wanted), limit, "m", out
        )

    implement(op, check, reference, problem)


def _check_gemm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    limit: Tensor | None,
    axis: str,
    **_: float,
) -> list[Result]:
    checks = LossChecks("_limited_gemm_")
    checks.limited_product(a, b, bias, limit, out)
    checks.result_dtype("out", out.dtype, a)
    if axis not in ("m", "k"):
        checks.fail(f"axis is {axis!r}, but must be 'm' or 'k'")
    return []


def _gemm_reference(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    limit: Tensor | None,
    axis: str,
    **scalars: float,
) -> list[Tensor]:
    """As a kernel may, it multiplies all of K unless the limit is 0."""
    if rows := wanted_rows(len(a), limit if axis == "m" or limit == 0 else None):
        part = out[:rows, : b.shape[1]]
        part.copy_(pre_activation(a[:rows], b, bias, part, **scalars))
    return []


def _gemm_problem(
    out: View,
    a: View,
    b: View,
    bias: View | None,
    limit: View | None,
    axis: str,
    alpha: float,
    beta: float,
) -> Problem:
    operation = "limited_gemm" if limit else "gemm"
    problem = _limited(Problem(operation, a, b, out.dtype, has_scalars=True), limit, axis, out)
    return replace(problem, inputs={"bias": bias, "c": problem.out if beta != 0 else None})


_install_softmax(SOFTMAX_TERMS)
_install_softmax(SOFTMAX_MOMENTS, "moment", "total")
implement(LIMITED_GEMM, _check_gemm, _gemm_reference, _gemm_problem)
