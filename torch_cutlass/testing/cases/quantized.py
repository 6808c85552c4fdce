"""The cases of scaled_gemm and mixed_gemm."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, product
from typing import Any

import torch
from torch import Tensor

from ...catalog.dtypes import DTYPES, FP8_TYPES
from ...catalog.quantized import BLOCKWISE, DEFAULT_ZEROS, SCALE_BLOCK, WEIGHT_GROUPS
from ...catalog.spec import KernelSpec
from ...ops.quantized.pack_weight import pack_weight
from ...ops.quantized.rounding import LARGEST
from ...planner.gemm.requirements import requirements
from ..operands import laid_out, torch_dtype
from ..reference import dequantized, scaled_product
from .case import RELU, Block, Case, Factor, Size, Sizes, Storage, Tensors, factors_of

# These ops have no batches: `batched` is the size at which every recipe is tried.
LARGE = Sizes(
    Size(1000, 4424, 1416), Size(333, 1001, 267), Size(150, 328, 300), Size(140, 264, 4104)
)
DECODE = Sizes(Size(141, 17032, 200), Size(1, 1001, 1099), Size(19, 331, 300), Size(13, 264, 4104))
# As for `gemm`. Each K ends inside a block of MX or NVFP4 scales, and before the last of its atom.
BLACKWELL = LARGE._replace(many_waves=Size(3300, 5968, 648))

WHOLE: Block = (0, 0)
UNBIASED = ("a", "b", "scale_a", "scale_b")


class ScaledCase(Case):
    def placed(self, name: str, x: Tensor) -> Tensor:
        if name not in ("scale_a", "scale_b", "scales", "zeros"):
            return super().placed(name, x)
        # Gaps between the rows hold poison too, unless a row is one value.
        alignment = self.storage.alignment if min(x.shape) > 1 else 1
        x = x.to(self.storage.a) if self.op == "mixed_gemm" else x
        return laid_out(x, self.storage.major, alignment)

    def product(self, values: Tensors) -> Tensor:
        block = max(*self.factors[0].block or WHOLE, *self.factors[1].block or WHOLE)
        a, b, scale_a, scale_b = (values[name] for name in UNBIASED)
        return scaled_product(a, b, scale_a, scale_b, block) * values.get("global_scale", 1)

    def exact(self, values: Tensors) -> list[Tensor]:
        total = self.product(values) + values.get("bias", 0) + values.get("c", 0)
        return [total.relu() if RELU[0] in self.scalars else total]


@dataclass(frozen=True)
class MixedCase(ScaledCase):
    # Where it has no zeros.
    default_zero: int = 0

    def stored(self, values: Tensors) -> Tensors:
        weight, *_ = pack_weight(values["weight"].to(self.storage.b), values["scales"])
        return super().stored(values) | {"weight": weight}

    def product(self, values: Tensors) -> Tensor:
        zeros = values.get("zeros", self.default_zero)
        return values["a"] @ dequantized(values["weight"], values["scales"], zeros)


def sizes_of(spec: KernelSpec) -> Sizes:
    return DECODE if spec.schedule == "decode" else BLACKWELL if spec.is_blackwell else LARGE


def writes_fp32(spec: KernelSpec) -> bool:
    """Beside its own type: our kernels choose their result's at run time."""
    return DTYPES["f32"] in requirements(spec).results[1:]


def widened(case: Case) -> Case:
    """With a result in FP32, in which no rounding hides a small error."""
    return replace(case, out_dtype="f32", storage=case.storage._replace(addend=torch.float32))


def cases_of(spec: KernelSpec) -> Iterator[Case]:
    return (_scaled if spec.op == "scaled_gemm" else _mixed)(spec, sizes_of(spec))


def recipes_of(spec: KernelSpec) -> list[tuple[Factor, Factor]]:
    """Those that the kernel serves, with the finest last."""
    of_a, of_b = [WHOLE, (1, 0)], [WHOLE]
    if spec.scale_block != BLOCKWISE:
        of_b.append((0, 1))
    if spec.scale_block:
        of_a.append((1, SCALE_BLOCK))
        if spec.family == "dsl" or spec.scale_block == BLOCKWISE:
            of_b.append((SCALE_BLOCK, SCALE_BLOCK))
        if spec.scale_block != BLOCKWISE:
            of_b.append((SCALE_BLOCK, 1))
    return [(Factor(block=a), Factor(block=b)) for a, b in product(of_a, of_b)]


def _whole_numbers(name: str) -> tuple[int, int]:
    """The least and the greatest of those that need no more bits than the type has for digits."""
    dtype, count = torch_dtype(name), 1 << DTYPES[name].bits
    if dtype.is_floating_point:
        largest = round(2 / torch.finfo(dtype).eps) - 1
        return -largest, largest
    least = -count // 2 if dtype.is_signed else 0
    return least, least + count - 1


def _times(factor: Factor, scale: float, **changes: Any) -> Factor:
    return factor._replace(scales=tuple(scale * each for each in factor.scales), **changes)


def _scaled(spec: KernelSpec, sizes: Sizes) -> Iterator[Case]:
    *coarser, finest = recipes_of(spec)
    relu = RELU if requirements(spec).results[-1].bits > 8 else ()
    fast = (("fast_accum", True),) if spec.fast_accum else ()

    def case(size: Size, factors: tuple[Factor, Factor], major: str, **others: Any) -> Case:
        call = "scaled_gemm", size, (*UNBIASED, "bias"), fast, spec.dtype_out
        return replace(ScaledCase(*call, Storage.of(spec)._replace(major=major), factors), **others)

    scale = 1 / 64 if spec.operand.is_integer else 1
    a, b = (_times(x, scale, block=y.block) for x, y in zip(factors_of(spec), finest, strict=True))
    yield case(sizes.many_waves, (a, b), "c", tensors=UNBIASED)
    yield case(sizes.many_waves, finest, "c", scalars=fast + relu)
    yield case(sizes.unaligned, finest, "r")
    yield case(sizes.long_k, finest, "r", scalars=fast + relu)
    if (result := torch_dtype(spec.dtype_out)).itemsize == 1:
        # So large that the result saturates at both ends.
        scale = 2.0 ** (int(LARGEST[result]).bit_length() - 5)
        yield case(sizes.unaligned, (_times(finest[0], scale), finest[1]), "c")
    elif "c" in requirements(spec).addends:
        yield case(sizes.many_waves, finest, "c", tensors=(*UNBIASED, "bias", "c"))
        yield widened(case(sizes.unaligned, finest, "c", tensors=(*UNBIASED, "c")))
    if writes_fp32(spec):
        yield widened(case(sizes.unaligned, finest, "c"))
        yield widened(case(sizes.long_k, coarser[0], "c"))
    for recipe, major in zip(coarser, cycle("cr")):
        yield case(sizes.batched, recipe, major)


def _mixed(spec: KernelSpec, sizes: Sizes) -> Iterator[Case]:
    least, zero = (spec.scale_block or BLOCKWISE)[2], DEFAULT_ZEROS.get(spec.dtype_b, 0)
    is_ours = spec.family == "dsl"

    def case(size: Size, group: int, *extras: str, major: str = "r") -> Case:
        """A `group` of 0 is all of K. CUTLASS's kernels take no zeros, and whole blocks of K."""
        size = size.rounded_up((group or 1) if is_ours else SCALE_BLOCK, "k")
        tensors = ("a", "weight", "scales", *(x for x in extras if is_ours or x != "zeros"))
        storage, b = Storage.of(spec), Factor(*_whole_numbers(spec.dtype_b), (group, 1))
        if spec.dtype_b in FP8_TYPES and "zeros" not in tensors:
            # Subnormals, which a conversion by shifts and masks may lose.
            limits = torch.finfo(storage.b)
            b = _times(b, 256, unit=limits.smallest_normal * limits.eps)
        call = "mixed_gemm", size, tensors, (), None
        return MixedCase(*call, storage._replace(major=major), (Factor(), b), default_zero=zero)

    yield case(sizes.many_waves, least, "zeros")
    yield case(sizes.unaligned, 0, "zeros", "bias")
    yield case(sizes.long_k, least, "zeros", "bias")
    yield case(sizes.long_k, least)
    yield case(sizes.long_k, 0, "bias")
    for group in (group for group in WEIGHT_GROUPS if group % least == 0):
        yield case(sizes.batched, group, "zeros", major="c")
        yield case(sizes.batched, group, "bias")
