"""Convolutions by implicit GEMM. A "conv3d" kernel also runs two axes, a little more slowly."""

from ..dtypes import DTYPES
from ..spec import KernelSpec, Shape
from .rules import rules
from .spaces import shipped, space
from .tables import DIRECT, hopper_stages, pass_of, rank_of, run_of

__all__ = ["BATCHING", "HEADER", "instance", "rules", "shipped", "space"]

HEADER = "kernels/conv.cuh"
BATCHING = (12, 1.5, 0.1)


def _sizes(shape: Shape | None) -> str:
    return f"tc::conv::Sizes<{', '.join(map(str, shape or ()))}>"


def instance(spec: KernelSpec) -> str:
    shared = [DTYPES[spec.dtype_a].cpp, rank_of(spec), f"tc::conv::k{pass_of(spec).capitalize()}"]
    own: list[object]
    if spec.schedule == DIRECT:
        template, own = "DirectConv", [spec.accumulator.cpp]
    elif spec.uses_tma:
        is_pingpong = str(spec.schedule == "pingpong").lower()
        template, own = "Sm90Conv", [*spec.tile[:2], is_pingpong, hopper_stages(spec)]
    else:
        shapes = map(_sizes, (spec.tile, spec.warp_tile, spec.instruction))
        unit = "tc::conv::Simt" if spec.schedule == "simt" else "tc::conv::TensorOp"
        template, own = "Sm80Conv", [spec.accumulator.cpp, *shapes, unit, spec.stages or 0]
        own.append(run_of(spec))
    return f"tc::conv::{template}<{', '.join(map(str, [*shared, *own]))}>"
