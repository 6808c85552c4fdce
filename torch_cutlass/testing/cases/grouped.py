"""The cases of the grouped ops."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...catalog.abi import MAX_GROUPS
from ...catalog.quantized import SCALE_BLOCK
from ...catalog.spec import KernelSpec
from ...ops.grouped.reference import group_slices
from ...ops.grouped.scaled_sums import summed_by_group
from ..intervals import Interval
from ..operands import laid_out
from ..reference import spread
from .case import INDICES, RELU, Case, Draw, Factor, Shape, Size, Storage, Tensors
from .quantized import recipes_of, writes_fp32


class Routed(NamedTuple):
    """A ragged M. For another ragged axis, M and that one trade places."""

    # From each end to the next. A negative one makes `offs` fall.
    lengths: tuple[int, ...]
    size: Size


class Routings(NamedTuple):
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
    ends: tuple[int, ...] = ()
    # "g" stands for plain batches.
    ragged: str = "m"
    index_dtype: torch.dtype = torch.int32
    # Of `a`, if it has an index.
    rows: int = 0

    def __str__(self) -> str:
        return f"{super().__str__()}, {len(self.ends)} groups along {self.ragged.upper()}"

    def axes(self, name: str) -> str:
        if name == "weights":
            return "m"
        axes = super().axes(name).lstrip(".")
        if name == "a" and "index" in self.tensors:
            return "rk"
        return axes if self.ragged in axes else f"g{axes}"

    def extents(self) -> dict[str, Shape]:
        return super().extents() | {"g": (len(self.ends),), "r": (self.rows,)}

    def value(self, name: str, draw: Draw) -> Tensor:
        if name == "offs":
            return torch.tensor(self.ends, dtype=torch.int32)
        if name != "index":
            return super().value(name, draw)
        # Rows repeat, and some are out of range: in int64, also by their upper half alone.
        index = draw(name, (self.size.m,), -1, self.rows).to(self.index_dtype)
        index[4::11] += 1 << (32 if self.index_dtype == torch.int64 else 30)
        return index

    def placed(self, name: str, x: Tensor) -> Tensor:
        return x if name in (*INDICES, "weights") else super().placed(name, x)

    def spoiled(self, values: Tensors) -> Tensors:
        """What lies past the last group, and the weights of empty groups."""
        extent = getattr(self.size, self.ragged)
        spans, spoiled = group_slices(values["offs"], extent), dict(values)
        bounds = torch.tensor([0, *(span.stop for span in spans)])
        unread = {self.ragged: torch.arange(extent) >= bounds[-1]}
        unread |= {} if self.ragged == "k" else {"g": bounds.diff() == 0}
        for name in values.keys() - {*INDICES, "scale_a"}:
            axes = self.axes(name.removeprefix("scale_"))
            for axis in unread.keys() & set(axes):
                places = unread[axis].nonzero()[:, 0]
                spoiled[name] = values[name].index_fill(axes.index(axis), places, torch.nan)
        return spoiled

    def exact(self, values: Tensors) -> list[Tensor]:
        for name in "ab" if "scale_a" in values else ():
            values[name] = values[name] * spread(values.pop(f"scale_{name}"), values[name].shape)
        return super().exact(values)

    def expected(self, device: torch.device) -> list[Interval]:
        if "weights" not in self.tensors:
            return super().expected(device)
        joined, _, hidden = super().expected(device)
        _, dots, _ = Case.expected(replace(self, out_dtype="f32"), device)
        return [joined, dots, hidden]


# In blocks of K, which the size's K counts too.
BLOCK_ROUTINGS = (
    Routed((0, 1, 9, 2, 0, 3, 5), Size(1400, 1560, 21)),
    Routed((-5, 8, 2, -4, 5, 1, 100, 7), Size(331, 139, 9)),
    Routed((1, 0, 0, 0) * (MAX_GROUPS // 4), Size(24, 16, 260)),
    Routed((0, 0, 0), Size(72, 24, 1)),
)


@dataclass(frozen=True)
class BlocksCase(Case):
    """A ragged K in whole blocks, with K last in both operands."""

    ends: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{super().__str__()}, {len(self.ends)} groups along K"

    def axes(self, name: str) -> str:
        return "mk" if name == "a" else "nk"

    def value(self, name: str, draw: Draw) -> Tensor:
        if name == "offs":
            return torch.tensor(self.ends, dtype=torch.int32)
        x = super().value(name, draw)
        if name in "ab" or x.shape[1] > 1 or self.size.k == SCALE_BLOCK:
            return x
        # Each group's scales differ from its neighbours'.
        return x * 2 ** (torch.arange(len(self.ends), device=x.device) % 2)[:, None, None]

    def placed(self, name: str, x: Tensor) -> Tensor:
        if name in "ab":
            return laid_out(x.to(self.storage.a), "r", self.storage.alignment)
        return x if name == "offs" else super().placed(name, x)

    def spoiled(self, values: Tensors) -> Tensors:
        end = SCALE_BLOCK * group_slices(values["offs"], self.size.k // SCALE_BLOCK)[-1].stop
        unread = torch.arange(end, self.size.k)
        return values | {x: values[x].index_fill(1, unread, torch.nan) for x in "ab"}

    def exact(self, values: Tensors) -> list[Tensor]:
        return [summed_by_group(**values)]


def _in_blocks(spec: KernelSpec) -> Iterator[Case]:
    tensors, storage = ("a", "b", "offs", "scale_a", "scale_b"), Storage.of(spec)
    finest, by_row = Factor(block=(1, SCALE_BLOCK if spec.scale_block else 0)), Factor(block=(1, 0))

    def case(routed: Routed, major: str, out: str, factor: Factor = finest) -> Case:
        size = routed.size._replace(k=routed.size.k * SCALE_BLOCK)
        made = BlocksCase("_grouped_scaled_sums", size, tensors, (), out, factors=(factor, factor))
        ends = tuple(accumulate(routed.lengths))
        return replace(made, storage=storage._replace(major=major), ends=ends)

    for routed, major in zip(BLOCK_ROUTINGS, cycle("cr")):
        yield case(routed, major, spec.dtype_out)
    yield case(BLOCK_ROUTINGS[1], "c", "f32", by_row)
    yield case(BLOCK_ROUTINGS[0], "c", "f32")


def cases_of(spec: KernelSpec) -> Iterator[Case]:
    layout = spec.layout

    def case(routed: Routed, *extras: str, ragged: str = spec.ragged or "m", **others: Any) -> Case:
        size, storage = routed.size, Storage.of(spec)._replace(major=others.pop("major", "r"))
        size = size.rounded_up(spec.operand_alignment if spec.gathers else 1, "k")
        size = size._replace(**{"m": getattr(size, ragged), ragged: size.m})
        if ragged == "n":  # The kernel runs the transposed product.
            storage = storage._replace(layout={"rr": "cc", "cc": "rr"}.get(layout, layout))
        out = spec.dtype_out if spec.dtype_out != spec.dtype_a else None
        made = GroupedCase("grouped_gemm", size, ("a", "b", "offs", *extras), (), out, storage)
        ends = tuple(accumulate(routed.lengths))
        return replace(made, ends=ends, ragged=ragged, rows=size.m // 3 + 2, **others)

    if spec.has_k_blocks:
        yield from _in_blocks(spec)
    elif spec.dense_op == "gate_grad":
        tensors = ("grad", "b", "offs", "gate", "up", "weights")
        for routed in ROUTINGS:
            yield case(routed, op="_grouped_gate_grad", tensors=tensors, scalars=RELU)
    elif spec.dense_op == "scaled_gemm":
        *coarser, finest = recipes_of(spec)
        scaled = partial(case, factors=finest)
        biased = ("scale_a", "scale_b", "bias")
        yield scaled(ROUTINGS.many_waves, "scale_a", "scale_b")
        for routed, major in zip(ROUTINGS, cycle("cr")):
            yield scaled(routed, *biased, scalars=RELU, major=major)
        widened: dict[str, Any] = {"out_dtype": "f32"} if writes_fp32(spec) else {}
        yield scaled(ROUTINGS.unaligned, *biased, "index", **widened)
        for recipe, major in zip(coarser, cycle("cr")):
            yield scaled(ROUTINGS.many_groups, *biased, factors=recipe, major=major)
    else:
        yield from _unscaled(spec, case)


def _unscaled(spec: KernelSpec, case: Callable[..., Case]) -> Iterator[Case]:
    is_gate = spec.dense_op == "gated_gemm"
    plain = partial(case, scalars=RELU) if is_gate else case
    extra = "b_up" if is_gate else "bias"
    saving = "_grouped_gated_gemm_saving" if is_gate else "_grouped_gemm_saving"
    for routed in ROUTINGS:
        yield plain(routed, extra)
    yield case(ROUTINGS.many_waves, extra, op=saving, scalars=RELU)
    yield case(ROUTINGS.unaligned, extra, op=saving, scalars=RELU)
    if spec.gathers:
        yield case(ROUTINGS.many_waves, extra, "index", op=saving, scalars=RELU)
        for routed in (ROUTINGS.unaligned, ROUTINGS.many_groups, ROUTINGS.long_k):
            yield plain(routed, extra, "index", index_dtype=torch.int64)
    if is_gate:
        return
    yield case(ROUTINGS.many_waves)
    yield case(ROUTINGS.many_groups, ragged="n" if spec.ragged == "m" else "k")
    if spec.family == "dsl":
        # These kernels choose their result's type at run time.
        yield case(ROUTINGS.many_groups, "bias", out_dtype="f32")
        yield case(ROUTINGS.unaligned, out_dtype="f32")
