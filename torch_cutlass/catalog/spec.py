"""A kernel as a value."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from .dtypes import DTYPES, FP8_TYPES, DType
from .epilogues.graph import Epilogue
from .epilogues.operation import Operation
from .operations import GROUPED, OPERATIONS, custom_operation

Shape = tuple[int, int, int]

FAMILIES = ("dsl", "cutlass")
# Schedules that load with TMA and multiply with WGMMA, and those in the style of SM80.
HOPPER_SCHEDULES = ("cooperative", "pingpong", "decode", "swapped", "plain")
SM80_SCHEDULES = ("tensorop", "simt", "gemv", "small")
# Those that multiply with tcgen05, on one SM or on a pair. A pair's tile is that of both blocks.
BLACKWELL_SCHEDULES = ("1sm", "2sm")
# The tile schedulers of CUTLASS's kernels, beside the static persistent one.
SCHEDULERS = ("dynamic", "streamk")
# The trait of a kernel whose K goes on in further operands: TcExtension.
EXTENDED = "extended"
# The trait of a grouped kernel whose groups share out K in whole blocks of 128, which `offs` then
# counts. So its operands can be contiguous along K, as FP8 ones must be.
K_BLOCKS = "kblocks"


def _joined(shape: tuple[int, ...]) -> str:
    if len(shape) == 3:
        return f"{shape[0]}x{shape[1]}x{shape[2]}"
    return "x".join(map(str, shape))


@dataclass(frozen=True)
class KernelSpec:
    """One kernel. Its name is also its symbol, its profiler label and what `options` takes.

    A field with a default enters the name only when set, so new fields leave old names valid.
    """

    op: str
    family: str
    arch: int
    dtype_a: str
    dtype_b: str
    dtype_out: str
    layout: str
    tile: Shape
    schedule: str
    cluster: Shape = (1, 1, 1)
    # Pipeline depth. None fills the shared memory.
    stages: int | None = None
    # SM80-style kernels only; a Hopper kernel's tile and types imply these three.
    warp_tile: Shape | None = None
    instruction: Shape | None = None
    alignment: int | None = None
    # The finest blocks of M, N and K whose scales the main loop applies. With None, the scales
    # of a quantized operation cannot change along K.
    scale_block: Shape | None = None
    # Whether FP8 sums stay in the tensor cores, which keep about 14 of their bits.
    fast_accum: bool = False
    # Whether a grouped kernel can take the rows of `a` through an index.
    gathers: bool = False
    # Of MX or NVFP4 scales. Others are FP32, or have the type of `a`.
    scale_type: str | None = None
    # These three are for CUTLASS's kernels. Ours choose their scheduler at run time.
    scheduler: str | None = None
    # Whether `cluster` is only preferred: SMs that are left over take the fallback cluster.
    dynamic_cluster: bool = False
    # Whether it was compiled without the source operand, `c`.
    no_source: bool = False
    # Words that set a variant apart, such as "dgrad" or "gaussian". Its rules say which it takes.
    traits: tuple[str, ...] = ()
    # If `op` is "epilogue", the text of that user's epilogue.
    graph: str | None = None

    @cached_property
    def name(self) -> str:
        types = (self.dtype_a, self.dtype_b, self.dtype_out)
        parts = [
            self.family,
            f"sm{self.arch}",
            self.op,
            *(types if len(set(types)) > 1 else types[:1]),
            self.layout,
            _joined(self.tile),
            _joined(self.cluster),
            self.schedule,
            self.stages and f"s{self.stages}",
            self.warp_tile and f"w{_joined(self.warp_tile)}",
            self.instruction and f"i{_joined(self.instruction)}",
            self.alignment and f"align{self.alignment}",
            self.scale_block and f"b{_joined(self.scale_block)}",
            self.fast_accum and "fast",
            self.gathers and "gather",
            self.scale_type,
            self.scheduler,
            self.dynamic_cluster and "anycluster",
            self.no_source and "noc",
            *self.traits,
            self.graph and f"e{self.epilogue.id:x}",
        ]
        return "_".join([part for part in parts if type(part) is str])

    def __hash__(self) -> int:
        # Planning looks specs up hundreds of times, and a string remembers its hash.
        return hash(self.name)

    @cached_property
    def operation(self) -> Operation:
        """Only GEMM kernels have one."""
        return custom_operation(self.graph) if self.graph else OPERATIONS[self.op]

    @cached_property
    def epilogue(self) -> Epilogue:
        return self.operation.epilogue

    @cached_property
    def operand(self) -> DType:
        return DTYPES[self.dtype_a]

    @property
    def accumulator(self) -> DType:
        return DTYPES[self.operand.accumulator]

    @cached_property
    def dense_op(self) -> str:
        """The op without its "grouped_" prefix. A complex GEMM counts as `gemm`."""
        return "gemm" if self.op == "complex_gemm" else self.op.removeprefix(GROUPED)

    @cached_property
    def ragged(self) -> str | None:
        """The axis that the groups cut. TMA can start anywhere along `a`'s outer axis only."""
        if not self.op.startswith(GROUPED):
            return None
        return "m" if self.layout[0] == "r" and not self.has_k_blocks else "k"

    @cached_property
    def has_k_blocks(self) -> bool:
        return K_BLOCKS in self.traits

    @cached_property
    def limited_axis(self) -> str | None:
        """The axis that a limit cuts. The tokens are the outer axis of `a`."""
        if not self.operation.has_limit:
            return None
        return "m" if self.layout[0] == "r" else "k"

    @cached_property
    def promotes(self) -> bool:
        """Whether the sums of each block of K are added up outside the tensor cores."""
        is_accurate_fp8 = self.dtype_a in FP8_TYPES and not (self.fast_accum or self.is_blackwell)
        has_blocks = self.scale_block is not None and self.scale_type is None
        return self.dense_op == "scaled_gemm" and (is_accurate_fp8 or has_blocks)

    @cached_property
    def is_blackwell(self) -> bool:
        return self.schedule in BLACKWELL_SCHEDULES

    @cached_property
    def is_extended(self) -> bool:
        return EXTENDED in self.traits

    @cached_property
    def swaps_operands(self) -> bool:
        """Whether the weights are WGMMA's rows, and the tokens its columns."""
        return self.schedule in ("decode", "swapped")

    @cached_property
    def uses_tma(self) -> bool:
        return self.schedule in HOPPER_SCHEDULES or self.is_blackwell

    @property
    def is_memory_bound(self) -> bool:
        """Whether it is one of our CUDA C++ kernels, whose blocks divide the work at run time."""
        return self.schedule in ("gemv", "small")

    @property
    def mma_blocks(self) -> int:
        """Blocks that compute one tile together. They are neighbours along M in their cluster."""
        return 2 if self.schedule == "2sm" else 1

    @cached_property
    def block_rows(self) -> int:
        return self.tile[0] // self.mma_blocks

    @cached_property
    def block_columns(self) -> int:
        """Columns of the result that one block writes: half the tile's for a gate."""
        return self.tile[1] // self.epilogue.products

    @cached_property
    def stored_k(self) -> int:
        """The tile's K in the elements of a tensor, each of which holds two of FP4."""
        return self.tile[2] * self.operand.bits // self.operand.storage.bits

    @cached_property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1] * self.cluster[2]

    @property
    def operand_alignment(self) -> int:
        """Stored elements that the operands' addresses and strides must be a multiple of."""
        return self.alignment or self.operand.storage.tma_alignment

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "KernelSpec":
        known = cls.__dataclass_fields__
        values: dict[str, Any] = {
            name: tuple(x) if type(x) is list else x for name, x in record.items() if name in known
        }
        if len(values) < len(known):
            return cls(**values)
        # The first call reads hundreds of these, and a frozen class is slow to initialise.
        spec = object.__new__(cls)
        vars(spec).update(values)
        return spec
