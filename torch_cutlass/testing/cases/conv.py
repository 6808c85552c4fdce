"""The cases of the convolutions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

from ...catalog.conv.tables import DIRECT, QUANTIZED, pass_of, rank_of
from ...catalog.spec import KernelSpec
from ...planner.conv.form import Form, Ints, read, written
from ..intervals import Interval
from .case import Case, Draw, Factor, Size, Storage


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

    @property
    def _form(self) -> Form:
        return read(dict(self.scalars)["form"])

    def value(self, name: str, draw: Draw) -> Tensor:
        shape, limit = self.shapes[self.tensors.index(name)], -self.factors[0].low
        values = draw(name, shape, -limit, limit - 1)
        if self.storage.a.is_floating_point or len(shape) > 1:
            return values.to(self.storage.a)
        # About half of the results saturate.
        return values / (limit * limit * 4 if name == "scale" else 4)

    def placed(self, name: str, x: Tensor) -> Tensor:
        strides = self._form.result_strides(x.shape) if x.dim() > 1 else (1,)
        return x.new_empty_strided(x.shape, strides).copy_(x)

    def expected(self, device: torch.device) -> list[Interval]:
        """From the op on the CPU, whose sums of such small integers are exact too."""
        return [(result.to(device),) for result in self(self.stored(self.values()))]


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
        call = op, size, tuple(shapes), (("form", written(form)),), None
        factor = Factor(-(1 << spec.operand.bits - 1) if spec.operand.is_integer else -2)
        return ConvCase(*call, Storage.of(spec), (factor, factor), shapes=tuple(shapes.values()))

    if pass_of(spec) == "wgrad":
        return case("_conv_weight_grad", form._replace(filter_size=weight[2:]), input=x, grad=y)
    form = form._replace(activation=layer.activation)
    if spec.op != QUANTIZED:
        return case("_conv", form, input=x, weight=weight, bias=row)
    form = form._replace(bits=spec.operand.bits, out_bits=out_bits)
    plain = case("_quantized_conv", form, x=x, weight=weight, scale=row, bias=row)
    return replace(plain, scalars=(*plain.scalars, ("out_dtype", out_dtype)))
