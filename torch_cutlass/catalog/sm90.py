"""The SM90 enumerator: instruction shapes x tile multipliers x clusters x schedules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TypeVar

from .dtypes import DTYPES, RESULT_TYPES
from .epilogues import OPERATIONS
from .geometry import WGMMA_ROWS, geometry
from .layouts import LAYOUTS
from .rules import WGMMA_TYPES, why_illegal
from .spec import FAMILIES, HOPPER_SCHEDULES, KernelSpec

T = TypeVar("T")

# Each table lists what every level adds to the one before it.
INSTRUCTION_WIDTHS = (
    (128,),
    (256,),
    (64, 32),
    (192, 16, 8),
    (96, 160, 224),
    tuple(n for n in range(48, 256, 16) if n % 32),
    tuple(n for n in range(24, 256, 8) if n % 16),
)
# Instructions in a tile along its 64-row axis, and along K.
TILE_MULTIPLIERS = (((2, 4),), ((1, 4),), ((4, 4), (3, 4)), ((1, 8), (2, 8)), ((3, 8), (4, 8)))
CLUSTERS = (((1, 1), (2, 1)), ((1, 2),), ((2, 2),), ((4, 1), (1, 4)), ((4, 2), (2, 4)))


@dataclass(frozen=True)
class Level:
    """How much of the space to enumerate."""

    instructions: int
    multipliers: int
    clusters: int
    prune: bool

    @classmethod
    def parse(cls, text: str) -> "Level":
        """Digits, from the right: instruction shapes, tile multipliers, clusters, pruning off."""
        digits = "9999" if text == "max" else text
        if not (digits.isascii() and digits.isdigit() and len(digits) <= 4):
            raise ValueError(f"level must be 'default', 'max' or up to four digits, not {text!r}")
        unpruned, clusters, multipliers, instructions = map(int, digits.zfill(4))
        return cls(instructions, multipliers, clusters, prune=not unpruned)


def _up_to(table: Sequence[Sequence[T]], level: int) -> list[T]:
    return [entry for row in table[: level + 1] for entry in row]


def why_pruned(spec: KernelSpec) -> str | None:
    """Why a legal kernel is not worth building, or None."""
    if spec.cluster_size > 4:
        return "clusters of 8 leave SMs idle"
    if spec.family == "dsl" and geometry(spec).stages < 3:
        return "two stages cannot hide the latency of a load"
    if spec.schedule != "decode" and spec.tile[1] < 32:
        return "so narrow a tile reloads `a` for almost no work"
    return None


def enumerate_sm90(level: Level) -> Iterator[KernelSpec]:
    shapes = list(
        product(
            _up_to(INSTRUCTION_WIDTHS, level.instructions),
            _up_to(TILE_MULTIPLIERS, level.multipliers),
            _up_to(CLUSTERS, level.clusters),
        )
    )
    kinds = product(OPERATIONS, FAMILIES, WGMMA_TYPES, LAYOUTS, HOPPER_SCHEDULES)
    for op, family, dtype, layout, schedule in kinds:
        instruction_k = 256 // DTYPES[dtype].bits
        for dtype_out, (width, (times_m, times_k), cluster) in product(RESULT_TYPES[dtype], shapes):
            rows, depth = WGMMA_ROWS * times_m, instruction_k * times_k
            # A decode kernel swaps its operands: the tokens are the instruction's width.
            tile = (width, rows, depth) if schedule == "decode" else (rows, width, depth)
            spec = KernelSpec(
                op, family, 90, dtype, dtype, dtype_out, layout, tile, schedule, (*cluster, 1)
            )
            if why_illegal(spec) is None and not (level.prune and why_pruned(spec)):
                yield spec
