"""The calls that `verify` puts a grouped kernel through, and their exact results."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate, cycle
from typing import Any
from zlib import crc32

import torch
from torch import Tensor

from ...catalog.abi import MAX_GROUPS
from ...catalog.spec import KernelSpec
from ...ops.grouped.reference import group_slices
from ...ops.quantized.scaled_gemm import dequantized
from ...planner.matrices import ceil_div, round_up
from ..operands import torch_dtype
from .case import RELU, Case, Size, laid_out
from .quantized import recipes_of, writes_fp32
from .quantized_values import Block


@dataclass(frozen=True)
class Routed:
    """A ragged M. For a ragged K, M and K trade places."""

    # From each end to the next. A negative one makes `offs` fall.
    lengths: tuple[int, ...]
    size: Size


@dataclass(frozen=True)
class Routings:
    many_waves: Routed
    # Its ends fall, and then pass the last row. All others leave rows past the last group.
    unaligned: Routed
    many_groups: Routed
    most_groups: Routed
    # Few tiles, so that a decode kernel splits K.
    long_k: Routed
    no_rows: Routed


ROUTINGS = Routings(
    Routed((0, 1, 1301, 127, 0, 128, 129, 64, 65, 900, 17, 0), Size(2900, 1560, 712)),
    Routed((-5, 8, 131, -40, 45, 1, 1000, 7), Size(333, 331, 139)),
    Routed((3, 0, 0, 33, 1, 8, 16) * 10, Size(620, 328, 296)),
    Routed((1, 0, 2, 0) * (MAX_GROUPS // 4), Size(777, 24, 16)),
    Routed((3, 0, 9, 1), Size(15, 264, 4104)),
    Routed((0, 0, 0), Size(40, 72, 24)),
)


@dataclass(frozen=True)
class GroupedCase(Case):
    lengths: tuple[int, ...] = ()
    ragged: str = "m"
    index_dtype: str = "s32"
    # What shares a scale in `a` and in each matrix of `b`, and the layout letter of the scales.
    recipe: tuple[Block, ...] = ()
    major: str = "r"

    def __str__(self) -> str:
        blocks = ("x".join(str(extent or "all") for extent in block) for block in self.recipe)
        scales = f", {self.major}-major scales of {' and '.join(blocks)}" if self.recipe else ""
        return (
            f"{super().__str__()}, {len(self.lengths)} groups along {self.ragged.upper()}{scales}"
        )

    def __call__(self, tensors: dict[str, Tensor], *, is_reference: bool = False) -> list[Tensor]:
        """A ragged N is the transpose of a ragged M, whose tensors and result it so shares."""
        if self.ragged != "n":
            return super().__call__(tensors, is_reference=is_reference)
        swapped = {**tensors, "a": tensors["b"].mT, "b": tensors["a"].mT}
        return [result.mT for result in super().__call__(swapped, is_reference=is_reference)]

    def operands(self, spec: KernelSpec, device: torch.device) -> dict[str, Tensor]:
        a, b = torch_dtype(spec.dtype_a), torch_dtype(spec.dtype_b)
        layouts = dict.fromkeys(("a", "grad"), (a, spec.layout[0], spec.operand_alignment))
        layouts |= dict.fromkeys(("b", "b_up"), (b, spec.layout[1], spec.operand_alignment))
        layouts |= dict.fromkeys(("gate", "up", "bias"), (torch_dtype(spec.dtype_out), "r", 1))
        layouts |= dict.fromkeys(("scale_a", "scale_b"), (torch.float32, self.major, 1))
        tensors = {}
        for name, values in _values(self).items():
            if name in layouts:
                dtype, order, alignment = layouts[name]
                tensors[name] = laid_out(values.to(dtype), order, alignment, device)
            else:
                tensors[name] = values.to(device)
        return tensors

    def expected(self, spec: KernelSpec, device: torch.device) -> list[Tensor]:
        dtype = torch_dtype(self.out_dtype or spec.dtype_out)
        return [x.to(dtype).to(device) for x in _exact(replace(self, out_dtype=None, major="r"))]


def cases_of(spec: KernelSpec) -> Iterator[GroupedCase]:
    def case(routed: Routed, *extras: str, **others: Any) -> GroupedCase:
        size, ragged = routed.size, spec.ragged or "m"
        if ragged == "k":
            size = Size(size.k, size.n, size.m)
        elif spec.gathers:
            size = replace(size, k=round_up(size.k, spec.operand_alignment))
        tensors = ("a", "b", "offs", *extras)
        out = spec.dtype_out if spec.dtype_out != spec.dtype_a else None
        made = GroupedCase("grouped_gemm", size, tensors, (), out, routed.lengths, ragged)
        return replace(made, **others)

    every = list(vars(ROUTINGS).values())
    if spec.dense_op == "gate_grad":
        tensors = ("grad", "b", "offs", "gate", "up")
        yield from (case(r, op="_grouped_gate_grad", tensors=tensors, scalars=RELU) for r in every)
    elif spec.dense_op == "scaled_gemm":
        *coarser, finest = recipes_of(spec)
        scaled = partial(case, recipe=finest)
        biased = ("scale_a", "scale_b", "bias")
        yield scaled(ROUTINGS.many_waves, "scale_a", "scale_b")
        for routed, major in zip(every, cycle("cr")):
            yield scaled(routed, *biased, scalars=RELU, major=major)
        widened: dict[str, Any] = {"out_dtype": "f32"} if writes_fp32(spec) else {}
        yield scaled(ROUTINGS.unaligned, *biased, "index", **widened)
        for recipe, major in zip(coarser, cycle("cr")):
            yield scaled(ROUTINGS.many_groups, *biased, recipe=recipe, major=major)
    else:
        yield from _unscaled(spec, case)


def _unscaled(spec: KernelSpec, case: Callable[..., GroupedCase]) -> Iterator[GroupedCase]:
    is_gate = spec.dense_op == "gated_gemm"
    plain = partial(case, scalars=RELU) if is_gate else case
    extra = "b_up" if is_gate else "bias"
    saving = "_grouped_gated_gemm_saving" if is_gate else "_grouped_gemm_saving"
    for routed in vars(ROUTINGS).values():
        yield plain(routed, extra)
    yield case(ROUTINGS.many_waves, extra, op=saving, scalars=RELU)
    yield case(ROUTINGS.unaligned, extra, op=saving, scalars=RELU)
    if spec.gathers:
        yield case(ROUTINGS.many_waves, extra, "index", op=saving, scalars=RELU)
        for routed in (ROUTINGS.unaligned, ROUTINGS.many_groups, ROUTINGS.long_k):
            yield plain(routed, extra, "index", index_dtype="s64")
    if is_gate:
        return
    yield case(ROUTINGS.many_waves)
    yield case(ROUTINGS.many_groups, ragged="n" if spec.ragged == "m" else "k")
    if spec.family == "dsl":
        # These kernels choose their result's type at run time.
        yield case(ROUTINGS.many_groups, "bias", out_dtype="f32")
        yield case(ROUTINGS.unaligned, out_dtype="f32")


@cache
def _integers(name: str, low: int, high: int, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(crc32(name.encode()))
    return torch.randint(low, high + 1, shape, generator=generator, dtype=torch.int16)


def _values(case: GroupedCase) -> dict[str, Tensor]:
    """What no group uses is NaN. Sums of -1 to 1 stay within 256, so only the last step rounds."""
    m, n, k, groups = case.size.m, case.size.n, case.size.k, len(case.lengths)
    rows = m // 3 + 2 if "index" in case.tensors else m
    weight = (k, n) if case.ragged == "k" else (groups, k, n)
    shapes = {"a": (rows, k), "grad": (m, k), "b": weight, "b_up": weight}
    addends = {"bias": (groups, n), "gate": (m, n), "up": (m, n)}
    values = {
        name: _integers(name, -most, most, *shape).bfloat16()
        for most, named in ((1, shapes), (3, addends))
        for name, shape in named.items()
        if name in case.tensors
    }
    for name, block in zip("ab", case.recipe, strict=False):
        *batch, height, width = shapes[name]
        counts = (ceil_div(x, y or x) for x, y in zip((height, width), block, strict=True))
        scales = 2.0 ** _integers(f"scale_{name}", -1, 1, *batch, *counts)
        # A lone scale of 1 would hide a kernel that ignores it.
        scales.view(-1)[0] = 2
        values[f"scale_{name}"] = scales
    values["offs"] = torch.tensor(list(accumulate(case.lengths)), dtype=torch.int32)
    _poison_unused(case, values)
    if "index" in case.tensors:
        # Rows repeat, and some are out of range: in int64, also by their upper half alone.
        index = _integers("index", -1, rows, m).to(torch_dtype(case.index_dtype))
        index[4::11] += 1 << (32 if case.index_dtype == "s64" else 30)
        values["index"] = index
    return values


def _poison_unused(case: GroupedCase, values: dict[str, Tensor]) -> None:
    if case.ragged == "k":
        end = group_slices(values["offs"], case.size.k)[-1].stop
        values["a"][:, end:] = values["b"][end:] = torch.nan
        return
    parts = group_slices(values["offs"], case.size.m)
    for name in values.keys() & {"b", "b_up", "bias", "scale_b"}:
        values[name][[part.start == part.stop for part in parts]] = torch.nan
    if "index" not in case.tensors:
        for name in values.keys() & {"a", "grad", "gate", "up"}:
            values[name][parts[-1].stop :] = torch.nan


@cache
def _exact(case: GroupedCase) -> list[Tensor]:
    """From the op's CPU reference, so that a sanitizer sees no GPU work but ours."""
    values = {n: x.double() if x.is_floating_point() else x for n, x in _values(case).items()}
    if case.recipe:
        for name in "ab":
            values[name] = dequantized(values[name], values.pop(f"scale_{name}"))
    return [result.float() for result in case(values, is_reference=True)]
