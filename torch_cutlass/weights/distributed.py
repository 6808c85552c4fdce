"""Tensor parallelism for a quantized weight, whose parts are then DTensors.

An axis is split only if every rank gets the same number of whole groups and packed blocks.
Otherwise each rank holds all of the weight.
"""

from math import lcm
from typing import Any

import torch
from torch import Tensor

from ..catalog.quantized import packed_block_k
from ..catalog.weight_formats import WHOLE, WeightFormat
from .parts import WeightParts, dequantize
from .quantized_weight import QuantizedWeight

# The axes of a weight, and of its codes.
N, K = 0, 1


def dtensor() -> Any:
    """Imported late, since it is slow to import and most processes need none of it."""
    import torch.distributed.tensor

    return torch.distributed.tensor


def split_axis(x: Any) -> int | None:
    return x.placements[0].dim if x.placements[0].is_shard() else None


def _placements(format: WeightFormat, size: int, axis: int | None, mesh: Any) -> list[list[Any]]:
    """Each part's placements, when the weight is sharded along `axis`, which has this `size`."""
    shard, whole = dtensor().Shard, [dtensor().Replicate()] * mesh.ndim
    if axis is None or mesh.ndim != 1 or (axis == K and format.act_order):
        return [whole] * len(WeightParts._fields)
    is_packed, group = format.layout == "packed", format.group[axis]
    unit = lcm(abs(group), packed_block_k(format.element) if is_packed and axis == K else 1)
    if size % (unit * mesh.size()):
        return [whole] * len(WeightParts._fields)
    groups = whole if group == WHOLE else [shard(1 - axis if is_packed else axis)]
    return [[shard(axis)], groups, groups, whole, whole]


def is_whole(*tensors: Any) -> bool:
    return all(each.is_replicate() for x in tensors for each in getattr(x, "placements", ()))


def split_by_outputs(format: WeightFormat, parts: Any) -> WeightParts:
    """Shards replicated parts along N, which needs no communication."""
    mesh = parts.codes.device_mesh
    pairs = zip(parts, _placements(format, len(parts.codes), N, mesh), strict=True)
    return WeightParts(*(None if x is None else x.redistribute(mesh, to) for x, to in pairs))  # type: ignore[arg-type]


def distribute(
    format: WeightFormat, parts: WeightParts, k: int, dtype: torch.dtype, like: Any, is_linear: bool
) -> WeightParts:
    """Shards rank 0's parts as the DTensor `like` is sharded. It must hold their values."""
    like, mesh = (like if is_linear else like.T).detach(), like.device_mesh
    axis = split_axis(like)
    placements = _placements(format, like.shape[axis or 0], axis, mesh)

    def send(x: Tensor, to: list[Any]) -> Tensor:
        bits = x.view(torch.uint8) if x.itemsize == 1 else x  # gloo has no FP8.
        sent: Tensor = dtensor().distribute_tensor(bits, mesh, to).view(x.dtype)
        return sent

    if not hasattr(parts.codes, "placements"):
        pairs = zip(parts, placements, strict=True)
        parts = WeightParts(*(None if x is None else send(x, to) for x, to in pairs))  # type: ignore[arg-type]
    held: Any = distributed_weight(format, parts, k, dtype)
    ours, theirs = held.redistribute(mesh, like.placements).to_local(), like.to_local()
    if not (theirs.is_meta or torch.equal(ours.to(theirs.dtype), theirs)):
        raise RuntimeError("a quantized weight can be distributed, but not replaced by a DTensor")
    return parts


def distributed_weight(format: WeightFormat, parts: Any, k: int, dtype: torch.dtype) -> Tensor:
    mesh, local = parts.codes.device_mesh, parts.map(lambda x: x.to_local())
    k //= mesh.size() if split_axis(parts.codes) == K else 1
    make = dequantize if torch.compiler.is_compiling() else QuantizedWeight
    weight: Tensor = dtensor().DTensor.from_local(
        make(format, local, k, dtype), mesh, parts.codes.placements
    )
    return weight
