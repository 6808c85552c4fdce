"""`sparse_gemm`."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ...catalog.dtypes import DType
from ...planner.standalone import Standalone
from ...planner.views import View
from ...runtime.dtypes import storage_type, torch_dtype
from ..dense.gemm import gemm
from ..dense.wide_gradients import as_operand, needs_range, wide_gemm
from ..dispatch.autograd import differentiate
from ..dispatch.checks import either
from ..dispatch.derivatives import Derivatives, record_by
from ..dispatch.library import Result, TensorOp, declare, implement
from ..dispatch.no_gradient import Constants
from .checks import SparseChecks, result_dtypes
from .compress import DECOMPRESS, expanded
from .describe import describe_sparse

SPARSE_GEMM: TensorOp = declare(
    "sparse_gemm(Tensor values, Tensor meta, Tensor b, Tensor? bias=None, *,"
    " ScalarType? out_dtype=None, bool fast_accum=False) -> Tensor",
    copies_other_layouts=True,
)


def sparse_gemm(
    values: Tensor,
    meta: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """Returns `a @ b + bias[:, None]` for a 2:4-sparse `a (M, K)`, contiguous.

    Only `bias`, and a `b` of 16 or 32 bits, have gradients.

    Args:
        values, meta: What `compress_2to4(a)` returned.
        b: `(K, N)` in any strides, in `a`'s dtype. The two FP8 types mix, as do int8 and uint8.
        bias: Of shape `(M,)`, in the result's dtype.
        out_dtype: By default that of `a`, but bf16 for FP8 and int32 for integers.
        fast_accum: Lets FP8 sums stay in the tensor cores, which keep about 14 of their bits.
    """
    return SPARSE_GEMM(values, meta, b, bias, out_dtype=out_dtype, fast_accum=fast_accum)


def _check(
    values: Tensor,
    meta: Tensor,
    b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    fast_accum: bool,
) -> list[Result]:
    checks = SparseChecks("sparse_gemm")
    checks.matrix("b", b, "(K, N)")
    checks.compressed(values, meta, b.shape[0], "the K of b")
    partners = result_dtypes()[values.dtype]
    if b.dtype not in partners:
        checks.fail(f"b is {b.dtype}, but with {values.dtype} values it must be {either(partners)}")
    dtype = out_dtype or partners[b.dtype][0]
    checks.dtype("out_dtype", dtype, partners[b.dtype])
    if bias is not None:
        checks.exact_shape("bias", bias, values.shape[:1], "one value for each row")
        checks.dtype("bias", bias.dtype, [dtype])
    return [Result((values.shape[0], b.shape[1]), dtype)]


def _reference(
    values: Tensor, meta: Tensor, b: Tensor, bias: Tensor | None, **_: Any
) -> list[Tensor]:
    # FP64 holds every sum of 8-bit integers, and int64 then wraps them to 32 bits.
    wide = torch.float32 if b.is_floating_point() else torch.float64
    a, rows = expanded(values, meta, b.shape[0]).to(wide), b.to(wide)
    is_finite = rows.isfinite().all(1)
    product = a[:, is_finite] @ rows[is_finite]
    if not is_finite.all():
        # The tensor cores never multiply by a zero that was dropped.
        is_kept = expanded(torch.ones_like(values), meta, b.shape[0]).to(wide) != 0
        for k in is_finite.logical_not().nonzero().flatten().tolist():
            product += torch.outer(a[:, k], rows[k]).where(is_kept[:, k, None], 0)
    product = product if bias is None else product + bias[:, None]
    return [product if b.is_floating_point() else product.long()]


def _problem(
    values: View, meta: View, b: View, bias: View | None, out_dtype: DType | None, fast_accum: bool
) -> Standalone:
    from ...planner.sparse.problem import SparseProduct

    a_dtype, b_dtype = (torch_dtype(x.dtype.name) for x in (values, b))
    default = storage_type(result_dtypes()[a_dtype][b_dtype][0])
    return SparseProduct(values, meta, b, bias, out_dtype or default, fast_accum)


_COMPRESSED = Constants(
    "sparse_gemm",
    ("values",),
    "only b and bias have one, so detach it, or train the dense matrix under a mask",
)
_FP8_OPERAND = Constants(
    "sparse_gemm",
    ("an FP8 b",),
    "FP8 could not hold it without a scale, so detach b, or train with 16-bit operands",
)


def _gradients(
    grad: Tensor, needs: Collection[str], values: Tensor, meta: Tensor, b: Tensor, **_: Any
) -> Derivatives:
    found = _COMPRESSED.gradients(grad, needs, values=values)
    if "b" in needs and values.dtype.itemsize == 1:
        found["b"] = _FP8_OPERAND.gradient(grad, "an FP8 b", b)
    elif "b" in needs:
        # The transpose is not 2:4, so this product is dense.
        factors = DECOMPRESS(values, meta, b.shape[0]).T, as_operand(grad, values.dtype)
        found["b"] = wide_gemm(*factors) if needs_range(*factors) else gemm(*factors)
    return found | {"bias": grad.sum(1)} if "bias" in needs else found


def _tangent(out: Tensor, tangents: Derivatives, **call: Any) -> Tensor:
    _COMPRESSED.refuse_tangents(out, tangents)
    if "b" not in tangents:
        return tangents["bias"][:, None].repeat(1, out.shape[1])
    return SPARSE_GEMM(**call | {"bias": None} | tangents)


implement(SPARSE_GEMM, _check, _reference, _problem)
differentiate(SPARSE_GEMM, record_by(SPARSE_GEMM, _gradients, _tangent, b=["values", "meta"]))
describe_sparse(SPARSE_GEMM)
