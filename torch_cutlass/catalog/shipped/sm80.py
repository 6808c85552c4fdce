"""The SM80-style kernels that a default build compiles for each architecture."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from ..dtypes import COMPLEX_TYPES, HALF_TYPES, RESULT_TYPES
from ..rules.sm80 import SMALL_TILE, WARP_INSTRUCTIONS
from ..spec import KernelSpec, Shape
from ..variants import GAUSSIAN, TRIPLE_TF32

# There the TMA kernels serve all but FP32, FP64, complex, unaligned and small operands.
TMA_ARCHS = (90, 100)
BYTES = ("s8", "u8")


@dataclass(frozen=True)
class Blocking:
    dtypes: tuple[str, ...]
    schedule: str
    tile: Shape
    warp_tile: Shape | None = None
    stages: int | None = None
    layouts: str = "rc rr cr cc"
    dtype_out: str | None = None
    alignment: int = 1
    traits: tuple[str, ...] = ()

    def specs(self, arch: int) -> Iterator[KernelSpec]:
        """With the largest instruction that the architecture has."""
        for dtype, layout in product(self.dtypes, self.layouts.split()):
            choices = WARP_INSTRUCTIONS.get((self.schedule, dtype), {})
            instructions = [shape for shape, since in choices.items() if since <= arch]
            yield KernelSpec(
                op="complex_gemm" if dtype in COMPLEX_TYPES else "gemm",
                family="cutlass",
                arch=arch,
                dtype_a=dtype,
                dtype_b=dtype,
                dtype_out=self.dtype_out or RESULT_TYPES[dtype][0],
                layout=layout,
                tile=self.tile,
                schedule=self.schedule,
                stages=self.stages,
                warp_tile=self.warp_tile,
                instruction=max(instructions, default=None),
                alignment=self.alignment,
                traits=self.traits,
            )


def _gemv(*dtypes: str) -> tuple[Blocking, ...]:
    return (
        Blocking(dtypes, "gemv", (256, 1, 4), layouts="rc"),
        Blocking(dtypes, "gemv", (256, 1, 8), layouts="cr"),
    )


def _unaligned(*dtypes: str) -> tuple[Blocking, ...]:
    return (
        Blocking(dtypes, "tensorop", (128, 128, 32), (64, 32, 32), 2),
        Blocking(dtypes, "tensorop", (128, 128, 32), (64, 32, 32), 2, "cr", "f32"),
    )


def _simt(*dtypes: str) -> tuple[Blocking, ...]:
    return (
        Blocking(dtypes, "simt", (128, 128, 8), (32, 64, 8), 2),
        Blocking(dtypes, "simt", (128, 128, 8), (32, 64, 8), 2, "cr", "f32"),
    )


def _aligned(dtypes: tuple[str, ...], stages: int) -> tuple[Blocking, ...]:
    """An FP32 result serves gradient accumulation, and in the short tile, splits of K."""
    deep = min(stages, 3)
    return (
        Blocking(dtypes, "tensorop", (128, 256, 32), (64, 64, 32), deep, "rc rr cr", alignment=8),
        Blocking(dtypes, "tensorop", (128, 128, 32), (64, 64, 32), stages, alignment=8),
        Blocking(dtypes, "tensorop", (128, 128, 32), (64, 64, 32), stages, "cr", "f32", 8),
        Blocking(dtypes, "tensorop", (64, 128, 32), (32, 64, 32), stages, "rc rr", "f32", 8),
        Blocking(dtypes, "tensorop", (128, 128, 32), (64, 32, 32), deep, "rc", alignment=2),
    )


def _integer(stages: int) -> tuple[Blocking, ...]:
    return (
        Blocking(BYTES, "tensorop", (128, 128, 64), (64, 64, 64), stages, "rc", alignment=16),
        Blocking(BYTES, "tensorop", (128, 128, 64), (64, 32, 64), 2, "rc"),
    )


BEYOND_FP32 = (
    Blocking(("f64",), "tensorop", (128, 128, 16), (32, 64, 16), 3),
    *_unaligned(*HALF_TYPES),
    *_gemv("f32", "f64"),
    Blocking(HALF_TYPES, "small", SMALL_TILE, layouts="rc"),
    Blocking((*HALF_TYPES, "f32"), "small", SMALL_TILE, layouts="rc", dtype_out="f32"),
    Blocking(("c64",), "simt", (128, 128, 8), (32, 64, 8), 4),
    # For problems that leave SMs idle. These add in two levels: csrc/kernels/staged_sums.cuh.
    Blocking(("f32", "c64"), "simt", (64, 64, 8), (32, 32, 8), 4),
    Blocking(("c128",), "tensorop", (128, 64, 8), (32, 32, 8), 3),
    Blocking(("c64",), "tensorop", (128, 64, 16), (32, 32, 16), 3, "rc", traits=(TRIPLE_TF32,)),
    Blocking(("c128",), "tensorop", (64, 64, 8), (16, 32, 8), 3, "rc", traits=(GAUSSIAN,)),
)
FROM_AMPERE = (Blocking(("f32",), "simt", (256, 128, 8), (64, 64, 8), 4), *BEYOND_FP32)
WITHOUT_TMA = (
    *_aligned(HALF_TYPES, 4),
    Blocking(("tf32",), "tensorop", (128, 128, 16), (64, 64, 16), 4, alignment=4),
    Blocking(("tf32",), "tensorop", (128, 128, 16), (64, 32, 16), 3, "rc"),
    *_integer(4),
    *_gemv(*HALF_TYPES),
)
BEFORE_AMPERE = (
    Blocking(("f32",), "simt", (128, 128, 8), (32, 64, 8), 2),
    Blocking(("f64",), "simt", (64, 64, 8), (32, 32, 8), 2),
    *_simt("bf16"),
    Blocking(("s8",), "simt", (128, 128, 32), (64, 32, 32), 2, "rc", alignment=4),
    *_gemv("f32", "f64", *HALF_TYPES),
    Blocking(("c64",), "simt", (128, 128, 8), (32, 64, 8), 3),
    Blocking(("c128",), "simt", (64, 64, 8), (16, 32, 8), 3),
)
VOLTA = (*BEFORE_AMPERE, *_unaligned("f16"), *_aligned(("f16",), 2))
BLOCKINGS = {
    61: (*BEFORE_AMPERE, *_simt("f16")),
    70: VOLTA,
    75: (*VOLTA, *_integer(2)),
    90: FROM_AMPERE,
    # The larger FP32 tile spills there.
    100: (Blocking(("f32",), "simt", (128, 128, 8), (32, 64, 8), 4), *BEYOND_FP32),
}


def shipped_sm80_style(arch: int) -> Iterator[KernelSpec]:
    for blocking in BLOCKINGS.get(arch, (*FROM_AMPERE, *WITHOUT_TMA)):
        yield from blocking.specs(arch)
