"""The calls that `verify` puts a convolution kernel through, and their exact results."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

from ...catalog.conv.tables import DIRECT, QUANTIZED, pass_of, rank_of
from ...catalog.spec import KernelSpec
from ...planner.conv.form import Form, Ints, read, written
from ..operands import torch_dtype
from .case import Case, Size


@dataclass(frozen=True)
class Layer:
    """The last two or three of each tuple count."""

    batch: int
    channels: int
    filters: int
    sizes: Ints = (3, 13, 11)
    taps: Ints = (2, 3, 3)
    stride: Ints = (1, 1, 1)
    padding: Ints = (1, 1, 1)
    dilation: Ints = (1, 1, 1)
    groups: int = 1
    transposed: bool = False
    channels_last: bool = True
    activation: str | None = None


# Enough tiles for each block of a persistent kernel to take several.
MANY_WAVES = Layer(5, 72, 72, (1, 151, 139), (1, 2, 2), padding=(0, 1, 0))
STEPPED = Layer(3, 136, 328, (5, 19, 23), (2, 3, 2), (2, 2, 3), (1, 2, 0), (1, 2, 3))
UNALIGNED = Layer(2, 3, 5, channels_last=False, activation="relu")
# Along the last axis, a third of the places meet no tap.
TRANSPOSED = Layer(2, 72, 136, (2, 7, 5), (2, 3, 2), (1, 2, 3), (0, 1, 0), transposed=True)
GROUPED = Layer(2, 24, 72, groups=3)


@dataclass(frozen=True)
class ConvCase(Case):
    shapes: tuple[Ints, ...] = ()

    def __str__(self) -> str:
        return f"{self.op}{self.shapes} as {self._form}"

    def __call__(self, tensors: dict[str, Tensor], *, is_reference: bool = False) -> list[Tensor]:
        return [getattr(torch.ops.cutlass, self.op).default(**tensors, **dict(self.scalars))]

    @property
    def _form(self) -> Form:
        return read(dict(self.scalars)["form"])

    def operands(self, spec: KernelSpec, device: torch.device) -> dict[str, Tensor]:
        generator, tensors = torch.Generator().manual_seed(0), {}
        limit = 1 << (spec.operand.bits - 1) if spec.operand.is_integer else 2
        for name, shape in zip(self.tensors, self.shapes, strict=True):
            values = torch.randint(-limit, limit, shape, generator=generator)
            if spec.operand.is_integer and len(shape) == 1:
                # About half of the results saturate.
                values = values / (limit * limit * 4 if name == "scale" else 4)
            else:
                values = values.to(torch_dtype(spec.dtype_a))
            strides = self._form.result_strides(shape) if len(shape) > 1 else (1,)
            tensors[name] = torch.empty_strided(shape, strides, dtype=values.dtype, device=device)
            tensors[name].copy_(values)
        return tensors

    def expected(self, spec: KernelSpec, device: torch.device) -> list[Tensor]:
        """The CPU's sums of such small integers are exact too."""
        return [result.to(device) for result in self(self.operands(spec, torch.device("cpu")))]


def cases_of(spec: KernelSpec) -> Iterator[ConvCase]:
    is_quantized = spec.op == QUANTIZED
    layers = [STEPPED, UNALIGNED]
    layers += [] if spec.schedule == DIRECT else [MANY_WAVES]
    layers += [] if pass_of(spec) == "wgrad" else [TRANSPOSED]
    layers += [] if spec.uses_tma or is_quantized else [GROUPED]
    results = ((torch.float32, 8), (torch.int8, 4), (torch.int8, 8), (torch.bfloat16, 8))
    for index, layer in enumerate(layers):
        yield _case(spec, layer, *results[index % len(results)])


def _case(spec: KernelSpec, layer: Layer, out_dtype: torch.dtype, out_bits: int) -> ConvCase:
    own = slice(-rank_of(spec), None)
    steps = (layer.stride[own], layer.padding[own], layer.padding[own], layer.dilation[own])
    form = Form(spec.op, *steps, layer.groups, layer.transposed, layer.channels_last)
    outer, inner = (layer.filters, layer.channels)[:: -1 if layer.transposed else 1]
    x = (layer.batch, layer.channels, *layer.sizes[own])
    weight = (outer, inner // layer.groups, *layer.taps[own])
    y, row = form.result_shape(x, weight), (layer.filters,)
    size = Size(prod(y) // layer.filters, layer.filters, prod(weight) // layer.filters)

    def case(op: str, form: Form, **shapes: Ints) -> ConvCase:
        scalars = (("form", written(form)),)
        return ConvCase(op, size, tuple(shapes), scalars, shapes=tuple(shapes.values()))

    if pass_of(spec) == "wgrad":
        return case("_conv_weight_grad", form._replace(filter_size=weight[2:]), input=x, grad=y)
    form = form._replace(activation=layer.activation)
    if spec.op != QUANTIZED:
        return case("_conv", form, input=x, weight=weight, bias=row)
    form = form._replace(bits=spec.operand.bits, out_bits=out_bits)
    plain = case("_quantized_conv", form, x=x, weight=weight, scale=row, bias=row)
    return replace(plain, scalars=(*plain.scalars, ("out_dtype", out_dtype)))
