"""The enumerator of SM80-style kernels: breadth for any alignment and any later architecture."""

from collections.abc import Iterator
from dataclasses import dataclass

from .dtypes import HALF_TYPES
from .layouts import LAYOUTS
from .rules import WARP_INSTRUCTIONS, why_illegal
from .spec import KernelSpec, Shape


@dataclass(frozen=True)
class Blocking:
    dtypes: tuple[str, ...]
    schedule: str
    tile: Shape
    warp_tile: Shape
    stages: int
    layouts: tuple[str, ...] = tuple(LAYOUTS)
    dtype_out: str | None = None


BLOCKINGS = (
    Blocking(("f32",), "simt", (256, 128, 8), (64, 64, 8), 4),
    Blocking(("f64",), "tensorop", (128, 128, 16), (32, 64, 16), 3),
    Blocking(HALF_TYPES, "tensorop", (128, 128, 32), (64, 32, 32), 2),
    Blocking(HALF_TYPES, "tensorop", (128, 128, 32), (64, 32, 32), 2, ("cr",), "f32"),
)


def enumerate_sm80_style(arch: int) -> Iterator[KernelSpec]:
    for blocking in BLOCKINGS:
        for dtype in blocking.dtypes:
            choices = WARP_INSTRUCTIONS[blocking.schedule, dtype]
            instruction = max(shape for shape, since in choices.items() if since <= arch)
            for layout in blocking.layouts:
                spec = KernelSpec(
                    op="gemm",
                    family="cutlass",
                    arch=arch,
                    dtype_a=dtype,
                    dtype_b=dtype,
                    dtype_out=blocking.dtype_out or dtype,
                    layout=layout,
                    tile=blocking.tile,
                    schedule=blocking.schedule,
                    stages=blocking.stages,
                    warp_tile=blocking.warp_tile,
                    instruction=instruction,
                    alignment=1,
                )
                if why_illegal(spec) is None:
                    yield spec
