"""A call of every op, beside the same function in PyTorch's own ops."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from tests.support import reference
from tests.support.cases import integers, normal
from tests.support.grouped_op_cases import Grouped, of_floats
from tests.support.quantized_cases import Scaled, Weight
from tests.support.reference import as_tuple
from torch_cutlass.catalog.epilogues.graph import ACCUMULATOR, OPERAND, RESULT
from torch_cutlass.catalog.operations import OPERATIONS
from torch_cutlass.ops.dispatch.epilogues import run_epilogue
from torch_cutlass.ops.fused.derived import DERIVED
from torch_cutlass.testing.cases.case import Size, Storage
from torch_cutlass.testing.cases.fused import FusedCase, case_of

ops = torch.ops.cutlass


@dataclass(frozen=True)
class Sample:
    op: str
    shapes: list
    keywords: dict = field(default_factory=dict)

    def __str__(self):
        shapes = ("x".join(map(str, shape)) for shape in self.shapes)
        return "-".join([self.op, *shapes, *self.keywords])

    def ours(self, *tensors):
        return as_tuple(getattr(ops, self.op)(*tensors, **self.keywords))

    def theirs(self, *tensors):
        return reference.of(self.op)(*tensors, **self.keywords)

    def inputs(self, device="cpu", dtype=torch.float64):
        return [normal(*shape, dtype=dtype, device=device) for shape in self.shapes]

    def cast(self, inputs, dtype):
        """As autocast does."""
        return [x.to(dtype) for x in inputs]


@dataclass(frozen=True)
class DerivedSample(Sample):
    """Of an op that has no definition but its epilogue."""

    case: FusedCase = None

    def theirs(self, a, *others):
        epilogue = self.case.epilogue
        inputs = dict(zip(self.case.tensors[1:], others, strict=True))
        products = [a @ b for b in others[: epilogue.products]]
        return tuple(run_epilogue(epilogue, products, inputs, **self.keywords))

    def cast(self, inputs, dtype):
        ports = map(self.case.epilogue.ports.get, self.case.tensors)
        pairs = zip(inputs, ports, strict=True)
        return [x if port and port.dtype != OPERAND else x.to(dtype) for x, port in pairs]


def _derived():
    """Those whose ports can all be in FP64."""
    for op in DERIVED:
        epilogue = OPERATIONS[op].epilogue
        if all(port.dtype in (OPERAND, ACCUMULATOR, RESULT) for port in epilogue.ports.values()):
            case = case_of(op, epilogue, Size(3, 6, 4, (2,)), Storage())
            keywords = {"activation": "silu"} if epilogue.takes_activation else {}
            yield DerivedSample(op, [*map(case.shape, case.tensors)], keywords, case)


A, B, WEIGHT, BIAS, PRODUCT = (2, 3, 4), (4, 5), (5, 4), (5,), (2, 3, 5)
_WithSilu = partial(Sample, keywords={"activation": "silu"})

# One for each differentiable op.
SAMPLES = [
    Sample("gemm", [A, B, BIAS, (3, 1)], {"alpha": 2, "beta": -3}),
    Sample("_gemm_saving", [A, B, BIAS], {"activation": "gelu"}),
    Sample("linear", [A, WEIGHT, BIAS]),
    Sample("gated_gemm", [A, B, B]),
    Sample("_gated_gemm_saving", [A, B, B, BIAS, BIAS]),
    _WithSilu("_activation_grad", [A, B, PRODUCT]),
    _WithSilu("_activation_bias_grad", [A, B, PRODUCT]),
    _WithSilu("_gate_grad", [A, B, PRODUCT, PRODUCT]),
    _WithSilu("_mlp", [A, WEIGHT, BIAS, (6, 5), (6,)]),
    _WithSilu("_gated_mlp", [A, WEIGHT, WEIGHT, (6, 5)]),
    Sample("_summed_gemm", [A, (2, *B)]),
    Sample("_realign", [PRODUCT]),
    *_derived(),
]
# Derived ops take no DTensors.
SHARDED = [sample for sample in SAMPLES if sample.op not in DERIVED]

# The same ops on operands of other ranks, and with an activation where that is optional.
VARIANTS = [
    _WithSilu("linear", [A, WEIGHT, BIAS]),
    Sample("gemm", [(2, 1, 3, 4), (2, *B)]),
    Sample("gemm", [(3, 4), (2, *B)]),
]
VECTORS = [
    Sample("gemm", [(4,), (4,)]),
    Sample("gemm", [(4,), (2, *B), BIAS, (2, 1)]),
    Sample("gemm", [A, (4,)]),
    Sample("linear", [(4,), WEIGHT, ()]),
    Sample("linear", [A, (4,), (3,)]),
    Sample("gated_gemm", [(4,), B, B]),
]


@dataclass(frozen=True)
class QuantizedSample(Sample):
    """Its inputs have dtypes of their own, and `theirs` is exact, in FP64."""

    make: Callable = None

    def inputs(self, device="cpu"):
        return self.make(device)

    def theirs(self, *tensors):
        names = (argument.name for argument in getattr(ops, self.op).default._schema.arguments)
        return reference.exact(self.op, dict(zip(names, tensors, strict=False)) | self.keywords)


def _scaled(case):
    def make(device):
        return [*case.tensors(device), integers(case.n, device=device)]

    shapes = [(case.m, case.n, case.k), case.recipes]
    return QuantizedSample("scaled_gemm", shapes, {"out_dtype": torch.float32}, make)


def _mixed(weight):
    def inputs(width, device):
        return [integers(2, 3, width, device=device), *weight.make(device)[0]]

    def biased(device):
        return [*inputs(weight.k, device), integers(weight.n, device=device)]

    shapes = [(weight.k, weight.n)]
    yield QuantizedSample("mixed_gemm", shapes, {}, biased)
    yield QuantizedSample("_mixed_grad", shapes, {"k": weight.k}, partial(inputs, weight.n))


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
    # Turns the case's tensors into the op's.
    adapt: Callable = dict

    def __str__(self):
        return "-".join([self.op, self.case.form, *self.case.extras.split()])

    def tensors(self, dtype=torch.float64):
        return self.adapt(replace(self.case, dtype=dtype).tensors("cpu", normal))

    def ours(self, **tensors):
        return as_tuple(getattr(ops, self.op)(**tensors, activation=self.case.activation))

    def theirs(self, **tensors):
        return reference.of(self.op)(**tensors, activation=self.case.activation)

    def of_floats(self, dtype=torch.float64):
        """Both functions, of the floating-point tensors by position, and those tensors."""
        tensors = self.tensors(dtype)
        return of_floats(self.ours, tensors)[0], *of_floats(self.theirs, tensors)


def _with_gate_and_up(tensors):
    a, b, offs = tensors.values()
    gate, up = (normal(len(a), b.shape[2], dtype=a.dtype) for _ in range(2))
    weights = normal(len(a), dtype=torch.promote_types(a.dtype, torch.float32))
    return {"grad": a, "b": b, "offs": offs, "gate": gate, "up": up, "weights": weights}


_small = partial(Grouped, sizes=(2, 0, 3), spare=1, m=2, n=3, k=4)
GROUPED = [
    GroupedSample("grouped_gemm", _small("m", extras="bias index")),
    GroupedSample("grouped_gemm", _small("m", extras="gate index", activation="gelu_tanh")),
    GroupedSample("grouped_gemm", _small("n", activation="silu")),
    GroupedSample("grouped_gemm", _small("k", extras="bias", layouts=("columns", "rows"))),
    GroupedSample("grouped_gemm", _small("g", extras="bias")),
    GroupedSample("_grouped_gemm_saving", _small(extras="bias", activation="gelu")),
    GroupedSample("_grouped_gated_gemm_saving", _small(extras="gate", activation="silu")),
    GroupedSample("_grouped_gate_grad", _small(activation="silu"), _with_gate_and_up),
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
    *("_quantize_tokens", "_quantize_weights", "_quantize_hidden", "_quantize_pre_gradient"),
    *("_normalize_quantized", "_quantize_normed"),
    "_no_gradient",
    *("_normalize", "_normalize_grad", "_prepare_heads", "_prepare_heads_grad"),
    "_take_rows",
    "_sum_rows",
    "_sum_segments",
    "_combine_rows",
    "_combine_rows_grad",
    "_sort_by_expert",
    "_experts",
    *("_clamped_experts", "_float8_clamped_experts"),
    "_clamped_gate",
    "_clamped_gate_grad",
    "_sum_choices",
    *("_float8_experts", "_grouped_scaled_sums", "_quantize_experts", "_quantize_choices"),
    *("_quantize_gate", "_quantize_gate_grad"),
    *("_project", "_feed_forward", "_extended_gemm", "_hidden", "_hidden_grad", "_heads_gemm"),
    *("_recomputing_gate_grad", "_stack_adapters", "_unstack_gradients", "_split_thin"),
    "_epilogue",
    *("_softmax_terms", "_softmax_moments", "_limited_gemm_", "_scale_rows_"),
    *("_softmax_statistics", "_softmax_gradient_", "_linear_softmax"),
    *("_order_rows", "_start_terms", "_raise_shifts", "_row_losses_"),
    *("linear_cross_entropy", "linear_log_probs"),
    *DERIVED,
}


def loss_of(function):
    """A scalar that every result changes, and whose second derivative is not zero."""
    return lambda *tensors: sum(result.sin().sum() for result in function(*tensors))


def results_and_loss_gradients(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = function(*leaves)
    return [*results, *torch.autograd.grad(loss_of(lambda: results)(), leaves)]
