"""Tests of the norm, norm_grad and heads entries, for a subclass to run on a device."""

import struct
from dataclasses import replace
from itertools import product

import pytest
import torch

from tests.support.row_kernels import layouts
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.runtime.calls import Operand
from torch_cutlass.runtime.operators import OPERATORS

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# With one SM, a few rows are enough for a team to take several.
SMALL_GPU = replace(GPUS["H100"], sms=1)
# Of x, the addend, the result and the weight.
MIXES = [(BF16,) * 4, (F16, F16, F16, F32), (F32, BF16, BF16, F32), (BF16, F16, F32, F16)]
# Teams of part of a warp, of a warp and of several, with whole and ragged strips.
NORM_SHAPES = [(3, 1), (2, 67, 64), (5, 203), (19, 768), (7, 2600), (2, 9001), (2, 16384), (0, 8)]
# The head_dim, the columns that turn, and the heads of q, k and v.
HEAD_FORMS = [
    (64, 64, (5, 2, 2)),
    (128, 0, (3, 1)),
    (80, 32, (2,)),
    (256, 20, (2, 1, 1)),
    (9, 6, (3, 3)),
]


def normal(*shape, dtype):
    return torch.randn(shape).to(dtype)


def widened(x):
    if isinstance(x, torch.Tensor):
        return x.double()
    return torch.float64 if isinstance(x, torch.dtype) else x


def assert_rounded_once(actual, exact):
    """But for FP32's own errors, which go by the largest value."""
    assert actual.shape == exact.shape
    if exact.numel():
        noise = 4e-6 * exact.abs().max().item() + 1e-6
        half_ulp = torch.finfo(actual.dtype).eps / 2
        torch.testing.assert_close(actual.double(), exact, rtol=half_ulp, atol=noise)


def norm_call(x, **given):
    absent = dict.fromkeys(("addend", "residual", "weight", "bias"))
    scalars = {"eps": 1e-3, "centers": False, "offset": 0.0, "addend_scale": 1.0}
    return {"x": x, **absent, **scalars, "out_dtype": x.dtype} | given


class NormKernels:
    """Goes with SupportKernels and NarrowKernels."""

    def run_rows(self, name, arguments, gpu=SMALL_GPU):
        tensors = {k: self.moved(x) for k, x in arguments.items() if isinstance(x, torch.Tensor)}
        operands = {key: Operand.of(x) for key, x in tensors.items()}
        plan = OPERATORS[name].pose(arguments | operands).plan(gpu)
        (step,) = plan.steps
        scalars = [each for each in step.relocations if type(arguments.get(each.source)) is float]
        for position, source in scalars:
            struct.pack_into("d", step.arguments, position, arguments[source])
        step = replace(step, relocations=tuple({*step.relocations} - {*scalars}))
        results = self.run_plan(replace(plan, steps=(step,)), tensors)
        for result, fake in zip(
            results, getattr(torch.ops.cutlass, name)(**arguments), strict=True
        ):
            assert (result.dtype, result.shape) == (fake.dtype, fake.shape)
            assert result.stride() == fake.stride() or not result.numel()
        return [x.cpu() for x in results]

    def check_rows(self, name, arguments, gpu=SMALL_GPU):
        results = self.run_rows(name, arguments, gpu)
        exact = getattr(torch.ops.cutlass, name)(**{k: widened(x) for k, x in arguments.items()})
        for pair in zip(results, exact, strict=True):
            assert_rounded_once(*pair)
        return results

    def check_norm(self, x, addend=None, **given):
        """The norm reads the stream as it was rounded."""
        y, stream = self.run_rows("_normalize", call := norm_call(x, addend=addend, **given))
        if addend is not None:
            assert_rounded_once(stream, x.double() + call["addend_scale"] * addend.double())
        call |= {"x": x if addend is None else stream, "addend": None}
        exact, _ = torch.ops.cutlass._normalize(**{k: widened(x) for k, x in call.items()})
        assert_rounded_once(y, exact)
        return y

    def check_norm_grad(self, grad, stream, gpu=SMALL_GPU, **given):
        absent = dict.fromkeys(
            ("grad_stream", "weight", "addend_dtype", "weight_dtype", "bias_dtype")
        )
        scalars = {"eps": 1e-3, "centers": False, "offset": 0.0, "addend_scale": 1.0}
        arguments = {"grad": grad, "stream": stream, "x_dtype": stream.dtype, **absent, **scalars}
        return self.check_rows("_normalize_grad", arguments | given, gpu)

    @pytest.mark.parametrize("shape", NORM_SHAPES, ids=str)
    @pytest.mark.parametrize("mix", MIXES, ids=str)
    def test_normalizes_and_differentiates(self, shape, mix):
        _, addend_dtype, out_dtype, weight_dtype = mix
        x, addend, residual = (normal(*shape, dtype=dtype) for dtype in mix[:3])
        weight, bias = normal(2, shape[-1], dtype=weight_dtype)
        # With one column, the gradient of an RMSNorm is all rounding unless eps is large.
        gemma = {"weight": weight, "offset": 1.0, "eps": 0.25}
        layer_norm = {"weight": weight, "centers": True, "addend_scale": 0.3}
        self.check_norm(x, residual=residual, out_dtype=out_dtype, **gemma)
        self.check_norm(
            x + 3, addend, bias=bias, residual=residual, out_dtype=out_dtype, **layer_norm
        )
        self.check_norm_grad(
            residual, x, grad_stream=x.flip(-1), weight_dtype=weight_dtype, **gemma
        )
        if shape[-1] > 1:
            dtypes = {"addend_dtype": addend_dtype, "weight_dtype": F32, "bias_dtype": weight_dtype}
            self.check_norm_grad(residual, x + 3, **dtypes, **layer_norm)

    def test_sums_the_partials_of_many_blocks(self):
        grad, x = normal(2, 4500, 16, dtype=BF16)
        dtypes = {"x_dtype": None, "weight_dtype": F32, "bias_dtype": F32}
        self.check_norm_grad(grad, x, GPUS["H100"], **dtypes)

    def test_a_norm_needs_no_weight_and_gives_only_what_is_asked(self):
        x, grad = normal(2, 9, 40, dtype=BF16)
        self.check_norm(x, grad)
        self.check_norm_grad(grad, x, centers=True)
        self.check_norm_grad(grad, x, x_dtype=None, bias_dtype=F32)
        self.check_norm_grad(grad[0], x[0], x_dtype=None, addend_dtype=F16, addend_scale=2.0)

    @pytest.mark.parametrize("centers", [False, True])
    def test_a_rows_norm_depends_on_neither_layout_nor_batch(self, centers):
        x, grad = normal(2, 6, 1096, dtype=BF16)
        given = {"weight": grad[0], "centers": centers}
        y, (dx, *_) = self.check_norm(x, grad, **given), self.check_norm_grad(grad, x, **given)
        for x_like, grad_like in zip(layouts(x), layouts(grad)[::-1], strict=True):
            given["weight"] = grad_like[0]
            assert torch.equal(self.check_norm(x_like[2:], grad_like[2:], **given), y[2:])
            assert torch.equal(self.check_norm_grad(grad_like[2:], x_like[2:], **given)[0], dx[2:])
        self.check_norm(x.view(2, 3, -1)[:, 1:], grad[0].expand(2, 2, -1))
        self.check_norm_grad(grad[0, 0].expand(3, 2, 1096), x.view(2, 3, -1).transpose(0, 1))

    @pytest.mark.parametrize("centers", [False, True])
    def test_a_norms_corners(self, centers):
        x = normal(4, 96, dtype=F16)
        x[0], x[1], x[2, 5] = 0, 3, 60_000
        y = self.check_norm(x, centers=centers, eps=1e-12)
        assert y[: 1 + centers].eq(0).all()
        self.check_norm_grad(normal(4, 96, dtype=F16), x, centers=centers, weight_dtype=F32)
        x[2, 5] = torch.nan
        spoiled, _ = self.run_rows("_normalize", norm_call(x, centers=centers, eps=1e-12))
        assert spoiled[2].isnan().all()
        assert torch.equal(spoiled[3], y[3])

    def check_heads(self, sources, grads, table, vectors, out_dtype, gpu=SMALL_GPU, **given):
        """`vectors` has the norms' weights and biases by name."""
        cos, sin = (None, None) if table is None else table
        shared = {"cos": cos, "sin": sin, "interleaved": False, "half_tables": False}
        for part, offset in (("q", 0.0), ("k", 1.0)):
            eps = 0.01 + offset if f"{part}_weight" in vectors else None
            shared |= {f"{part}_eps": eps, f"{part}_centers": f"{part}_bias" in vectors}
            shared |= {f"{part}_offset": offset, f"{part}_weight": vectors.get(f"{part}_weight")}
        q, k, v = (*sources, None, None)[:3]
        forward = {"v": v, "heads_first": given.pop("heads_first", False)}
        forward |= {name: vectors.get(name) for name in ("q_bias", "k_bias")}
        forward |= {f"{part}_dtype": out_dtype for part in "qkv"}
        shared |= {"q": q, "k": k} | given
        self.check_rows("_prepare_heads", forward | shared, gpu)
        backward = dict(zip(("grad_q", "grad_k", "grad_v"), (*grads, None, None), strict=False))
        for name in map("_".join, product("qk", ("weight", "bias"))):
            backward[f"{name}_dtype"] = vectors[name].dtype if name in vectors else None
        self.check_rows("_prepare_heads_grad", backward | shared | {"dtype": q.dtype}, gpu)

    @pytest.mark.parametrize(("width", "turned", "heads"), HEAD_FORMS, ids=str)
    @pytest.mark.parametrize("mix", MIXES[:3], ids=str)
    def test_prepares_heads_and_differentiates(self, width, turned, heads, mix):
        dtype, _, out_dtype, wide = mix
        sources = normal(2, 3, sum(heads), width, dtype=dtype).transpose(1, 2).split(heads, 1)
        grads = [normal(*x.shape, dtype=out_dtype) for x in sources]
        weights = [f"{part}_weight" for part in "qk"[: len(heads)]]
        names = [[], weights, ["q_weight", "q_bias"], weights[-1:]]
        for (is_half, interleaved), own in zip(
            product((False, True), repeat=2), names, strict=True
        ):
            leading = (3,) if interleaved else (2, 1, 3)
            table = normal(2, *leading, turned >> is_half, dtype=wide) if turned else None
            vectors = {name: normal(width, dtype=wide) for name in own}
            options = {"half_tables": is_half, "interleaved": interleaved, "heads_first": is_half}
            self.check_heads(sources, grads, table, vectors, out_dtype, **options)

    @pytest.mark.parametrize("tokens", [0, 1, 13, 45])
    def test_a_team_takes_several_heads(self, tokens):
        sources = normal(1, tokens, 17, 128, dtype=BF16).transpose(1, 2).split((11, 3, 3), 1)
        vectors = {name: normal(128, dtype=BF16) for name in ("q_weight", "k_weight")}
        grads = [normal(*x.shape, dtype=BF16) for x in sources]
        self.check_heads(sources, grads, normal(2, tokens, 128, dtype=BF16), vectors, BF16)

    def test_heads_of_any_strides(self):
        table, weight = normal(2, 1, 16, dtype=F32), normal(1, 32, dtype=BF16)
        for x, vector in zip(layouts(normal(12, 32, dtype=BF16)), layouts(weight), strict=True):
            q = x.unflatten(0, (2, 2, 3))
            grads = [q.flip(0), q[:1, :1].expand(2, 1, 3, 32)]
            self.check_heads([q, q[:, 1:]], grads, table, {"k_weight": vector[0]}, F32)
