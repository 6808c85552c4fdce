"""A call of every op, beside the same function in PyTorch's own ops."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.nn.functional as F

from tests.support.cases import integers, normal, wide
from tests.support.grouped_op_cases import Grouped, looped, of_floats
from tests.support.quantized_cases import Scaled, Weight, times_scale
from torch_cutlass import unpack_weight

ops = torch.ops.cutlass


@dataclass(frozen=True)
class Sample:
    op: str
    shapes: list
    in_pytorch: Callable
    keywords: dict = field(default_factory=dict)

    def __str__(self):
        shapes = ("x".join(map(str, shape)) for shape in self.shapes)
        return "-".join([self.op, *shapes, *self.keywords])

    def ours(self, *tensors):
        return _as_tuple(getattr(ops, self.op)(*tensors, **self.keywords))

    def theirs(self, *tensors):
        return _as_tuple(self.in_pytorch(*tensors))

    def inputs(self, device="cpu", dtype=torch.float64):
        return [normal(*shape, dtype=dtype, device=device) for shape in self.shapes]


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def _saving(a, b, bias):
    pre = a @ b + bias
    return F.gelu(pre), pre


def _gated_saving(a, b_gate, b_up):
    gate, up = a @ b_gate, a @ b_up
    return F.silu(gate) * up, gate, up


def _silu_slope(x):
    return x.sigmoid() + F.silu(x) * (-x).sigmoid()


def _activation_bias_grad(a, b, pre):
    grad = a @ b * _silu_slope(pre)
    return grad, grad.sum((0, 1))


def _gate_grad(a, b, gate, up):
    grad = a @ b
    return grad * up * _silu_slope(gate), grad * F.silu(gate)


def _mlp(x, up_weight, up_bias, down_weight, down_bias):
    return F.linear(F.silu(F.linear(x, up_weight, up_bias)), down_weight, down_bias)


def _gated_mlp(x, gate_weight, up_weight, down_weight):
    return F.linear(F.silu(F.linear(x, gate_weight)) * F.linear(x, up_weight), down_weight)


A, B, WEIGHT, BIAS, PRODUCT = (2, 3, 4), (4, 5), (5, 4), (5,), (2, 3, 5)
_WithSilu = partial(Sample, keywords={"activation": "silu"})

# One for each differentiable op.
SAMPLES = [
    Sample(
        "gemm",
        [A, B, BIAS, (3, 1)],
        lambda a, b, bias, c: 2 * (a @ b) - 3 * c + bias,
        {"alpha": 2, "beta": -3},
    ),
    Sample("_gemm_saving", [A, B, BIAS], _saving, {"activation": "gelu"}),
    Sample("linear", [A, WEIGHT, BIAS], F.linear),
    Sample("gated_gemm", [A, B, B], lambda *tensors: _gated_saving(*tensors)[0]),
    Sample("_gated_gemm_saving", [A, B, B], _gated_saving),
    _WithSilu("_activation_grad", [A, B, PRODUCT], lambda *xs: _activation_bias_grad(*xs)[0]),
    _WithSilu("_activation_bias_grad", [A, B, PRODUCT], _activation_bias_grad),
    _WithSilu("_gate_grad", [A, B, PRODUCT, PRODUCT], _gate_grad),
    _WithSilu("_mlp", [A, WEIGHT, BIAS, (6, 5), (6,)], _mlp),
    _WithSilu("_gated_mlp", [A, WEIGHT, WEIGHT, (6, 5)], _gated_mlp),
    Sample("_summed_gemm", [A, (2, *B)], lambda a, b: (a @ b).sum(0)),
    Sample("_realign", [PRODUCT], torch.clone),
]

# The same ops on operands of other ranks, and with an activation where that is optional.
VARIANTS = [
    _WithSilu("linear", [A, WEIGHT, BIAS], lambda *tensors: F.silu(F.linear(*tensors))),
    Sample("gemm", [(2, 1, 3, 4), (2, *B)], torch.matmul),
    Sample("gemm", [(3, 4), (2, *B)], torch.matmul),
]
VECTORS = [
    Sample("gemm", [(4,), (4,)], torch.matmul),
    Sample("gemm", [(4,), (2, *B), BIAS, (2, 1)], lambda a, b, bias, c: a @ b + bias + c),
    Sample("gemm", [A, (4,)], torch.matmul),
    Sample("linear", [(4,), WEIGHT, ()], lambda x, weight, bias: weight @ x + bias),
    Sample("linear", [A, (4,), (3,)], lambda x, weight, bias: x @ weight + bias),
    Sample("gated_gemm", [(4,), B, B], lambda *tensors: _gated_saving(*tensors)[0]),
]


@dataclass(frozen=True)
class QuantizedSample(Sample):
    """Its inputs have dtypes of their own, and `theirs` is exact, in FP64."""

    make: Callable = None

    def inputs(self, device="cpu"):
        return self.make(device)


def _scaled(case):
    return QuantizedSample(
        "scaled_gemm",
        [(case.m, case.n, case.k), case.recipes],
        lambda *tensors: case.product(*tensors[:4]) + wide(tensors[4]),
        {"out_dtype": torch.float32},
        lambda device: [*case.tensors(device), integers(case.n, device=device)],
    )


def _mixed(weight):
    def dense(packed, scales, zeros):
        q, block = wide(unpack_weight(packed, weight.k)), (weight.group, 1)
        centered = q - times_scale(torch.ones_like(q), wide(zeros), block)
        return times_scale(centered, wide(scales), block)

    def inputs(width, device):
        return [integers(2, 3, width, device=device), *weight.make(device)[0]]

    yield QuantizedSample(
        "mixed_gemm",
        [(weight.k, weight.n)],
        lambda a, *others: wide(a) @ dense(*others[:3]) + wide(others[3]),
        make=lambda device: [*inputs(weight.k, device), integers(weight.n, device=device)],
    )
    yield QuantizedSample(
        "_mixed_grad",
        [(weight.k, weight.n)],
        lambda grad, *packed: wide(grad) @ dense(*packed).T,
        {"k": weight.k},
        partial(inputs, weight.n),
    )


# Of each op, one whose blocks two ranks can share evenly, and one whose blocks they cannot.
QUANTIZED = [
    _scaled(Scaled(6, 256, 256, ("block", "block"), (torch.int8, torch.int8))),
    _scaled(Scaled(5, 200, 200, ("tensor", "block"), (torch.int8, torch.int8))),
    *_mixed(Weight(256, 6, 64, zeros="whole")),
    *_mixed(Weight(96, 5, None, zeros="whole")),
]


@dataclass(frozen=True)
class GroupedSample:
    """In FP64, which only the CPU multiplies in groups. Functions take tensors by name."""

    op: str
    case: Grouped
    in_pytorch: Callable = None
    # Turns the case's tensors into the op's.
    adapt: Callable = dict

    def __str__(self):
        return "-".join([self.op, self.case.form, *self.case.extras.split()])

    def tensors(self, dtype=torch.float64):
        return self.adapt(replace(self.case, dtype=dtype).tensors("cpu", normal))

    def ours(self, **tensors):
        return _as_tuple(getattr(ops, self.op)(**tensors, activation=self.case.activation))

    def theirs(self, **tensors):
        return _as_tuple((self.in_pytorch or self.case.theirs)(**tensors))

    def of_floats(self, dtype=torch.float64):
        """Both functions, of the floating-point tensors by position, and those tensors."""
        tensors = self.tensors(dtype)
        return of_floats(self.ours, tensors)[0], *of_floats(self.theirs, tensors)


def _grouped_saving(**tensors):
    pre = looped(**tensors)
    return F.gelu(pre), pre


def _grouped_gated_saving(a, b, offs, b_up):
    gate, up = looped(a, b, offs), looped(a, b_up, offs)
    return F.silu(gate) * up, gate, up


def _grouped_gate_grad(grad, b, offs, gate, up):
    product = looped(grad, b, offs)
    return torch.cat([product * up * _silu_slope(gate), product * F.silu(gate)], 1)


def _with_gate_and_up(tensors):
    a, b, offs = tensors.values()
    gate, up = (normal(len(a), b.shape[2], dtype=a.dtype) for _ in range(2))
    return {"grad": a, "b": b, "offs": offs, "gate": gate, "up": up}


_small = partial(Grouped, sizes=(2, 0, 3), spare=1, m=2, n=3, k=4)
GROUPED = [
    GroupedSample("grouped_gemm", _small("m", extras="bias index")),
    GroupedSample("grouped_gemm", _small("m", extras="gate index", activation="gelu_tanh")),
    GroupedSample("grouped_gemm", _small("n", activation="silu")),
    GroupedSample("grouped_gemm", _small("k", extras="bias", layouts=("columns", "rows"))),
    GroupedSample("grouped_gemm", _small("g", extras="bias")),
    GroupedSample(
        "_grouped_gemm_saving", _small(extras="bias", activation="gelu"), _grouped_saving
    ),
    GroupedSample(
        "_grouped_gated_gemm_saving",
        _small(extras="gate", activation="silu"),
        _grouped_gated_saving,
    ),
    GroupedSample(
        "_grouped_gate_grad", _small(activation="silu"), _grouped_gate_grad, _with_gate_and_up
    ),
]
# The others have tests of their own.
WITHOUT_SAMPLES = {
    "gemm_",
    "_conjugate_gemm",
    "_conjugate_gemm_",
    *("conv2d", "conv2d.padding", "conv3d", "conv3d.padding", "conv_transpose2d", "_conv"),
    *("_conv_weight_grad", "quantized_conv2d", "quantized_conv2d.padding", "_quantized_conv"),
    *("symm", "syr2k", "syrk", "trmm"),
    *("compress_2to4", "decompress_2to4", "sparse_gemm"),
    "pack_weight",
    "quantize",
    "_quantize",
    "_quantize_both",
    "_no_gradient",
    "_take_rows",
    "_sum_rows",
    "_sum_segments",
    "_combine_rows",
    "_combine_rows_grad",
    "_sort_by_expert",
    "_experts",
}


def loss_of(function):
    """A scalar that every result changes, and whose second derivative is not zero."""
    return lambda *tensors: sum(result.sin().sum() for result in function(*tensors))


def results_and_loss_gradients(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = function(*leaves)
    return [*results, *torch.autograd.grad(loss_of(lambda: results)(), leaves)]
