"""`scaled_gemm`: FP8, int8 or FP4 operands times their scales."""

from dataclasses import replace

import torch
from torch import Tensor

from ...catalog.dtypes import DTYPES, DType
from ...catalog.microscaling import format_of
from ...catalog.quantized import SCALE_BLOCK
from ...planner.problem import Problem, Scales
from ...planner.views import View
from ...runtime.dtypes import FLOAT_DTYPES, FP8_DTYPES
from ..dispatch.arithmetic import linear_epilogue
from ..dispatch.autograd import differentiate
from ..dispatch.checks import either
from ..dispatch.describe import describe
from ..dispatch.library import Result, TensorOp, declare, implement
from ..dispatch.microscaling import MICROSCALE_DTYPES, microscaled
from ..dispatch.no_gradient import refusal
from ..dispatch.row_by_row import matmul
from .checks import QuantizedChecks, blocks_in
from .rounding import saturated

SCALED_GEMM: TensorOp = declare(
    "scaled_gemm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias=None, "
    "Tensor? global_scale=None, Tensor? c=None, *, str? activation=None, "
    "ScalarType? out_dtype=None, bool fast_accum=False) -> Tensor",
    copies_other_layouts=True,
)


def scaled_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    global_scale: Tensor | None = None,
    c: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """Returns `activation((a * scale_a) @ (b * scale_b) + bias + c)`, with no gradient.

    The shapes of FP32 scales name their recipe. Below, KB and NB are K / 128 and N / 128, rounded
    up. MX scales are e8m0fnu and NVFP4 scales e4m3fn, in the swizzled order that `quantize` makes
    and `torch._scaled_mm` takes; their padding is ignored. Every tensor may have any strides.

    Args:
        a, b: `(M, K)` and `(K, N)`; both FP8, in any pairing of e4m3fn and e5m2, or both int8.
            Or both float4_e2m1fn_x2, `(M, K / 2)` and `(K / 2, N)`.
        scale_a: One value, `(M, 1)` or `(M, KB)`; or the MX or NVFP4 scales of `a`.
        scale_b: One value, `(1, N)`, `(KB, NB)` or `(KB, N)`; or those of `b.T`.
        bias: Of shape `(N,)`, in bf16, fp16 or FP32.
        global_scale: One FP32 value that multiplies an NVFP4 product, before the bias.
        c: Of shape `(M, N)`, in the result's dtype, which must then have 16 or 32 bits.
        activation: "relu", "relu2", "gelu", "gelu_tanh", "quick_gelu" or "silu".
        out_dtype: bf16, which is the default, fp16 or FP32. Also int8 for int8 operands and FP8
            for the others, which saturate.
        fast_accum: Lets FP8 sums stay in the tensor cores, whose accumulators keep fewer bits.
            Block scales, MX, NVFP4 and int8 ignore it.
    """
    tensors = a, b, scale_a, scale_b, bias, global_scale, c
    if activation is None and out_dtype is None and not fast_accum:
        return SCALED_GEMM(*tensors)  # Keywords cost host time.
    return SCALED_GEMM(*tensors, activation=activation, out_dtype=out_dtype, fast_accum=fast_accum)


def check_scaled_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    global_scale: Tensor | None = None,
    c: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> list[Result]:
    checks = QuantizedChecks("scaled_gemm")
    checks.scaled_operands(a, b)
    m, n = checks.product(a, b)
    if recipe := checks.scale_format(a, scale_a, scale_b):
        checks.microscales("scale_a", scale_a, a, 1, recipe)
        checks.microscales("scale_b", scale_b, b, 0, recipe)
    else:
        _check_fp32_scales(checks, a, b, scale_a, scale_b)
    checks.global_scale(global_scale, recipe)
    if bias is not None:
        checks.exact_shape("bias", bias, (n,), "one value for each column")
        checks.dtype("bias", bias.dtype, FLOAT_DTYPES)
    checks.activation(activation, scale_a)
    dtype = out_dtype or torch.bfloat16
    allowed = (*FLOAT_DTYPES, *(FP8_DTYPES if a.dtype.is_floating_point else [torch.int8]))
    if dtype not in allowed:
        checks.fail(f"out_dtype is {dtype}, but {a.dtype} operands give {either(allowed)}")
    if c is not None:
        checks.exact_shape("c", c, (m, n), "that of the result")
        checks.dtype("c", c.dtype, FLOAT_DTYPES)
        if c.dtype != dtype:
            checks.fail(f"c is {c.dtype}, but must have the result's dtype, {dtype}")
    return [Result((m, n), dtype)]


def _check_fp32_scales(
    checks: QuantizedChecks, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor
) -> None:
    (m, k), n = a.shape, b.shape[1]
    k_blocks, n_blocks = blocks_in(k, SCALE_BLOCK), blocks_in(n, SCALE_BLOCK)
    checks.scale("scale_a", scale_a, a, {"row": (m, 1), "1x128 block": (m, k_blocks)})
    recipes = {
        "column": (1, n),
        "128x128 block": (k_blocks, n_blocks),
        "128x1 block": (k_blocks, n),
    }
    checks.scale("scale_b", scale_b, b, recipes)


def dequantized(q: Tensor, scale: Tensor) -> Tensor:
    if scale.numel() == 1:
        return q.double() * scale.reshape(())
    for axis, size in enumerate(q.shape):
        if scale.shape[axis] not in (1, size):
            scale = scale.repeat_interleave(SCALE_BLOCK, axis).narrow(axis, 0, size)
    return q.double() * scale


def _reference(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    global_scale: Tensor | None,
    c: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
    **_unused: object,
) -> list[Tensor]:
    """In FP64, which holds each product of a value and its scale exactly."""
    if scale_a.dtype in MICROSCALE_DTYPES:
        pre = matmul(microscaled(a, scale_a), microscaled(b.T, scale_b).T)
    else:
        pre = matmul(dequantized(a, scale_a), dequantized(b, scale_b))
    if global_scale is not None:
        pre = pre * global_scale.reshape(())
    out = linear_epilogue(pre if c is None else pre + c, bias, activation)[0]
    return [saturated(out, out_dtype) if out_dtype and out_dtype.itemsize == 1 else out]


def with_rank(view: View, rank: int) -> View:
    """Puts the axes that it lacks after its first."""
    if all(size == 1 for size in view.shape):
        return replace(view, shape=rank * (1,), strides=rank * (0,))
    missing = rank - len(view.shape)
    return replace(
        view,
        shape=(view.shape[0], *missing * (1,), *view.shape[1:]),
        strides=(view.strides[0], *missing * (0,), *view.strides[1:]),
    )


def scales_of(scale_a: View, scale_b: View, n: int) -> Scales:
    """Takes scales with both axes, of which `scale_b` may have one for the groups in front."""
    changes_along_k = scale_a.shape[1] > 1 or scale_b.shape[-2] > 1
    return Scales(
        scale_a,
        scale_b,
        block_k=SCALE_BLOCK if changes_along_k else None,
        block_n=SCALE_BLOCK if 1 < scale_b.shape[-1] < n else 1,
    )


def _problem(
    a: View,
    b: View,
    scale_a: View,
    scale_b: View,
    bias: View | None,
    global_scale: View | None,
    c: View | None,
    activation: str | None,
    out_dtype: DType | None,
    fast_accum: bool,
) -> Problem:
    if recipe := format_of(a.dtype.name, scale_a.dtype.name):
        factor = global_scale and with_rank(global_scale, 2)
        scales = Scales(scale_a, scale_b, block_k=recipe.block, global_scale=factor)
    else:
        scales = scales_of(with_rank(scale_a, 2), with_rank(scale_b, 2), b.shape[1])
    return Problem(
        "scaled_gemm",
        a,
        b,
        out_dtype or DTYPES["bf16"],
        inputs={"bias": bias, "c": c},
        activation=activation,
        scales=scales,
        fast_accum=fast_accum and scales.block_k is None and not a.dtype.is_integer,
    )


implement(SCALED_GEMM, check_scaled_gemm, _reference, _problem)
_ADVICE = "detach it, or train with torch_cutlass.nn.Float8Linear"
differentiate(SCALED_GEMM, refusal(SCALED_GEMM, _ADVICE))
describe(SCALED_GEMM, "mk, kn, *MK, *KN, +n, *, +mn -> mn", activated=True, autocast=False)
