"""The kernels that are built for a user's epilogue."""

from collections.abc import Iterator
from dataclasses import replace

from ..dtypes import HALF_TYPES
from ..epilogues.graph import Epilogue
from ..operations import CUSTOM
from ..rules import why_illegal
from ..spec import KernelSpec
from .rows import Row, expand

# By architecture and schedule. An FP32 epilogue cannot be deferred, so pingpong hides it best.
TILES = {
    90: {
        "pingpong": "128x128/2x1:5",
        "cooperative": "128x128:5 64x128",
        "decode": "32x64",
    },
    100: {"2sm": "256x256", "1sm": "64x128"},
}


def custom_kernels(epilogue: Epilogue, arch: int, dtype: str, layout: str) -> Iterator[KernelSpec]:
    """For other types and GPUs there are none: a plain GEMM and a `finish` run the epilogue."""
    for schedule, tiles in TILES.get(arch, {}).items() if dtype in HALF_TYPES else ():
        for spec in expand(Row("dsl", CUSTOM, layout, schedule, tiles, (dtype,))):
            if why_illegal(own := replace(spec, graph=epilogue.text)) is None:
                yield own
