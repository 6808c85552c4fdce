"""The convolution kernels that ship, and those that could."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ..dtypes import DTYPES, HALF_TYPES
from ..levels import Level, legal, up_to
from ..spec import KernelSpec
from .rules import rules
from .tables import (
    BOX,
    DIRECT,
    PASSES,
    QUANTIZED,
    WARP_LEVELS,
    hopper_stages,
)

Pair = tuple[int, int]

_PIXEL_TILES = ((128, 128), (256, 64), (128, 256), (64, 64))
# Of each list, "conv3d" ships the first two. Three taps of 64 channels make 192 columns.
HOPPER_TILES = {
    "fprop": _PIXEL_TILES,
    "dgrad": _PIXEL_TILES,
    "wgrad": ((128, 192), (64, 192), (128, 256)),
}
# Tiles and warp tiles. Of each list, "conv3d" ships the first.
_TENSOR_TILES = (((64, 64), (32, 32)), ((128, 128), (64, 64)))
WARP_TILES = {
    **dict.fromkeys((*HALF_TYPES, "s8", "s4"), _TENSOR_TILES),
    "f32": (((64, 64), (32, 32)), ((128, 128), (32, 64))),
    "f64": (((64, 64), (32, 32)),),
}
# What each level of tile multipliers adds, and each level of instruction shapes.
TILE_SIZES = ((128,), (64,), (256,), (192,))
WARP_SIZES = ((64,), (32,))
STAGES = ((4,), (3,), (5, 6))


def _forms() -> Iterator[tuple[str, str, str]]:
    for dtype in WARP_LEVELS:
        if DTYPES[dtype].is_integer:
            yield QUANTIZED, dtype, "fprop"
        else:
            yield from product(("conv2d", "conv3d"), (dtype,), PASSES)


def _spec(arch: int, form: tuple[str, str, str], tile: Pair, schedule: str) -> KernelSpec:
    op, dtype, direction = form
    types = (dtype, dtype, dtype)
    layout = PASSES[direction]
    return KernelSpec(
        op, "cutlass", arch, *types, layout, (*tile, BOX), schedule, traits=(direction,)
    )


def _sm80_style(
    arch: int, form: tuple[str, str, str], tile: Pair, warp: Pair, depth: int, stages: int
) -> KernelSpec:
    level = WARP_LEVELS[form[1]]
    return replace(
        _spec(arch, form, tile, level.schedule),
        tile=(*tile, depth),
        stages=stages,
        warp_tile=(*warp, depth),
        instruction=level.instruction,
        alignment=level.alignment,
    )


def _direct(arch: int, form: tuple[str, str, str]) -> KernelSpec:
    return replace(_spec(arch, form, (1, 1), DIRECT), tile=(1, 1, 1), alignment=1)


def shipped(arch: int) -> Iterator[KernelSpec]:
    for form in _forms():
        op, dtype, direction = form
        specs = [
            _spec(arch, form, (m, n), "pingpong" if m * n <= 128 * 128 else "cooperative")
            for m, n in HOPPER_TILES[direction][: 2 if op == "conv3d" else None]
        ]
        specs += [
            _sm80_style(arch, form, tile, warp, WARP_LEVELS[dtype].depths[0], 4)
            for tile, warp in WARP_TILES[dtype][: 1 if op == "conv3d" else None]
        ]
        yield from legal([*specs, _direct(arch, form)], rules)


def why_pruned(spec: KernelSpec) -> str | None:
    m, n, _ = spec.tile
    if spec.uses_tma:
        if hopper_stages(spec) < 4:
            return "fewer than four stages cannot hide a load"
        if m * n > 128 * 128 * (2 if spec.schedule == "cooperative" else 1):
            return "more than 128 sums leave a thread too few registers for its epilogue"
        is_small = spec.schedule == "cooperative" and m * n < 128 * 128
        return "pingpong hides the epilogue of so small a tile" if is_small else None
    return "one warp cannot hide its own loads" if spec.warp_tile == spec.tile else None


def space(arch: int, level: Level) -> Iterator[KernelSpec]:
    """There are no clusters, so that digit adds depths of pipeline."""
    for form in _forms():
        yield from level.keeps(_blockings(arch, form, level), rules, why_pruned)


def _blockings(arch: int, form: tuple[str, str, str], level: Level) -> Iterator[KernelSpec]:
    sizes, warps = up_to(TILE_SIZES, level.multipliers), up_to(WARP_SIZES, level.instructions)
    kind = WARP_LEVELS[form[1]]
    yield _direct(arch, form)
    for tile in product(sizes, sizes):
        yield from (_spec(arch, form, tile, each) for each in ("pingpong", "cooperative"))
        for m, n, depth, stages in product(
            warps, warps, kind.depths, up_to(STAGES, level.clusters)
        ):
            spec = _sm80_style(arch, form, tile, (m, n), depth, stages)
            yield spec
            if kind.interleaved:
                yield replace(spec, traits=(*spec.traits, kind.interleaved[0]))
