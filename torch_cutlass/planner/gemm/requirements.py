"""What each kind of kernel asks of its arguments, and how much of an epilogue it fuses."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from ...catalog.dtypes import DTYPES, DType
from ...catalog.epilogues.definitions.linear import LINEAR
from ...catalog.epilogues.graph import BYTE_TYPES, MATRIX, PAIRS, Epilogue
from ...catalog.epilogues.stages import stages
from ...catalog.geometry import partial_block
from ...catalog.spec import KernelSpec
from ...catalog.variants import HALF_SOURCE, TRANSPOSED, result_alignment, stores_directly
from ..matrices import Need
from ..schedules import tile_rows
from ..views import TMA_ALIGNMENT_BYTES
from .scaling import GLOBAL_SCALE, SCALE_FIELDS

# Kernels index with 32 bits, and a tile may reach past the last row.
MAX_EXTENT = 1 << 30
MAX_GRID_EXTENT = 65535
# The tiles of N that an SM80-style kernel folds into the first axis of its grid.
SM80_SWIZZLE = 8

ANY_STRIDES = Need()
UNIT_COLUMNS = Need("r", rows_may_repeat=True)
TMA_LOAD = Need("r", TMA_ALIGNMENT_BYTES)
TMA_BROADCAST_LOAD = Need("r", TMA_ALIGNMENT_BYTES, rows_may_repeat=True)
TMA_STORE = Need("r", TMA_ALIGNMENT_BYTES, whole_rows=True)
VECTOR = Need("r", rows_may_repeat=True, elements_may_repeat=True)
# 16-bit scales, of which one load takes two columns.
SCALE_PAIRS = Need("r", 4, rows_may_repeat=True, whole_rows=True, short_strides=True)
# MX and NVFP4 scales, as one row of bytes.
ATOMS = TMA_LOAD
SCALES = Need(short_strides=True)
GATHERED = Need("r", TMA_ALIGNMENT_BYTES, whole_rows=True, short_strides=True)


@dataclass(frozen=True)
class Requirements:
    """All that the copies and finishes round a kernel depend on. Other tiles have the same."""

    operation: str
    # LINEAR also for a kernel that has only a part of it, such as scaled_gemm's.
    epilogue: Epilogue
    layout: str
    operand_alignment_bytes: int
    # The types that it can round its sums to, widest last.
    results: tuple[DType, ...]
    # Whether it does the whole of its operation's epilogue, or only adds `c` and the bias.
    fuses_all: bool
    c: Need
    # None if a bias must take the place of `c`.
    bias: Need | None
    # For the matrix inputs of any epilogue but LINEAR.
    saved: Need
    output: Need
    # The most batches, rows and columns of one launch.
    limits: tuple[int, int, int]
    scale_a: Need = ANY_STRIDES
    # For the zero points too.
    scale_b: Need = ANY_STRIDES
    scale_dtype: DType = DTYPES["f32"]
    # Whether K must run through `a` in the order in which a packed weight stores it.
    takes_packed_order: bool = False
    # The rows that an entry of its routing table stands for, if M is ragged.
    tile_rows: int = 0
    gathers: bool = False
    spare_rows: int = 0
    # The type of `c` and the bias, if it is not the result's.
    addend: DType | None = None
    # The rows that a partial of a row vector covers, and the columns for a column vector.
    partial_block: tuple[int, int] = (1, 1)
    # Whether `a` and `b` may have any strides, whatever its layout.
    takes_any_layout: bool = False
    is_extended: bool = False
    # Those of `c` and the bias that it can add.
    addends: tuple[str, ...] = ("c", "bias")

    def __hash__(self) -> int:
        return hash((self.operation, self.layout, self.operand_alignment_bytes, self.tile_rows))

    def need(self, role: str) -> Need:
        """What it asks of an operand, a scale, or an input of the epilogue."""
        if role == "a" and self.gathers:
            return GATHERED
        if role in ("a", "b", "b_up") and self.takes_any_layout:
            return ANY_STRIDES
        if role in ("a", "b", "b_up"):
            return Need(
                self.layout[role != "a"], self.operand_alignment_bytes, spare_rows=self.spare_rows
            )
        if self.epilogue is not LINEAR:
            return self.saved if self.epilogue.ports[role].kind == MATRIX else ANY_STRIDES
        if role == GLOBAL_SCALE:
            return ANY_STRIDES
        if role in SCALE_FIELDS:
            return self.scale_a if role == "scale_a" else self.scale_b
        return (self.bias or self.c) if role == "bias" else self.c

    def output_need(self, name: str) -> Need:
        """Only TMA stores pairs and bytes from shared memory."""
        port = self.epilogue.ports[name]
        is_small = port.kind == PAIRS or port.dtype in BYTE_TYPES
        return TMA_STORE if is_small and self.output != ANY_STRIDES else self.output

    def read_as(self, role: str, dtype: DType) -> DType:
        """The type in which it takes a matrix that has `dtype`."""
        if self.epilogue is not LINEAR:
            return dtype
        if role in SCALE_FIELDS:
            return self.scale_dtype
        is_known = dtype in self.results or dtype == self.addend
        return self._widest_addend if role == "bias" and not is_known else dtype

    def fused_addends(self, dtypes: Mapping[str, DType], is_grouped: bool) -> list[str]:
        """Which of `c` and the bias it adds before it rounds, if a finish may do the rest."""
        addend = self.addend or self.results[-1]
        # A finish does not know the group of a row, so a bias of another type is widened instead.
        widens = is_grouped or self.results[-1].bits == 8
        fitting = [x for x in self.addends if x in dtypes and (widens or dtypes[x] == addend)]
        return fitting if self.bias else fitting[:1]

    @property
    def _widest_addend(self) -> DType:
        return DTYPES["f32"] if self.results[-1].bits == 8 else self.results[-1]


@cache
def requirements(spec: KernelSpec) -> Requirements:
    results = _results(spec)
    limits = (MAX_EXTENT, MAX_EXTENT, MAX_EXTENT)
    bias: Need | None
    if spec.swaps_operands:
        c, bias, output = ANY_STRIDES, ANY_STRIDES, ANY_STRIDES
    elif spec.family == "dsl":
        c, bias, output = TMA_BROADCAST_LOAD, ANY_STRIDES, Need("r")
        # Its epilogue counts an FP32 element as two columns.
        limits = (MAX_EXTENT, MAX_EXTENT, MAX_EXTENT // 2)
    elif spec.uses_tma:
        c, bias, output = TMA_BROADCAST_LOAD, UNIT_COLUMNS, TMA_STORE
        if stores_directly(spec):
            c, bias, output = UNIT_COLUMNS, None, Need("r")
        if spec.schedule == "plain" or (spec.is_blackwell and spec.scheduler):
            limits = _grid_limits(spec)
    elif spec.is_memory_bound:
        c, bias, output = ANY_STRIDES, None, ANY_STRIDES
    else:
        output = Need("r", result_alignment(spec, results[0].bits) * results[0].bytes)
        c, bias = replace(output, rows_may_repeat=True), None
        columns = min(MAX_EXTENT, MAX_GRID_EXTENT * SM80_SWIZZLE * spec.tile[1])
        limits = (MAX_GRID_EXTENT, MAX_EXTENT, columns)
    if spec.ragged:
        # `route` zeroes whole rows.
        output = Need("r") if spec.schedule == "decode" else TMA_STORE
    if results[0].bits == 8:
        output = TMA_STORE
    epilogue = LINEAR if spec.operation.is_linear else spec.epilogue
    slides_along_k = spec.ragged == "k" and spec.family == "dsl" and not spec.has_k_blocks
    kernel = Requirements(
        operation=spec.dense_op,
        epilogue=epilogue,
        partial_block=partial_block(spec) if epilogue.reductions else (1, 1),
        layout=spec.layout,
        operand_alignment_bytes=spec.operand_alignment * spec.operand.storage.bytes,
        results=results,
        fuses_all=spec.family == "dsl",
        c=c,
        bias=bias,
        saved=ANY_STRIDES if spec.swaps_operands else TMA_LOAD,
        output=output,
        limits=limits,
        tile_rows=tile_rows(spec) if spec.ragged == "m" else 0,
        gathers=spec.gathers,
        takes_any_layout=spec.schedule == "small",
        is_extended=spec.is_extended,
        addend=_addend(spec),
        spare_rows=spec.tile[2] if slides_along_k else 0,
    )
    return _shared(_with_scales(kernel, spec))


@cache
def _shared(kernel: Requirements) -> Requirements:
    """Equal ones are one object, which compares quickly."""
    return kernel


def _results(spec: KernelSpec) -> tuple[DType, ...]:
    own = DTYPES[spec.dtype_out]
    if not spec.operation.is_linear:
        return (own if stages(spec.epilogue).only_adds_biases else spec.accumulator,)
    return (own, DTYPES["f32"]) if spec.family == "dsl" and own.bits < 32 else (own,)


def _addend(spec: KernelSpec) -> DType | None:
    if HALF_SOURCE in spec.traits:
        return spec.operand
    return DTYPES["f32"] if spec.family == "cutlass" and DTYPES[spec.dtype_out].bits == 8 else None


def _grid_limits(spec: KernelSpec) -> tuple[int, int, int]:
    """For a grid with a block for each tile, which has N on an axis of at most 65535."""
    columns = MAX_GRID_EXTENT // spec.cluster[1] * spec.cluster[1] * spec.tile[1]
    return MAX_GRID_EXTENT, columns if TRANSPOSED in spec.traits else MAX_EXTENT, columns


def _with_scales(kernel: Requirements, spec: KernelSpec) -> Requirements:
    is_cutlass = spec.family == "cutlass"
    if spec.op == "scaled_gemm" and is_cutlass:
        kernel = replace(kernel, addends=("bias",))
    if spec.op == "mixed_gemm":
        need = TMA_BROADCAST_LOAD if is_cutlass else SCALE_PAIRS
        kernel = replace(kernel, scale_b=need, scale_dtype=spec.operand)
        return replace(kernel, takes_packed_order=is_cutlass)
    if spec.scale_type:
        return replace(kernel, scale_a=ATOMS, scale_b=ATOMS, scale_dtype=DTYPES[spec.scale_type])
    if spec.dense_op == "scaled_gemm" and is_cutlass and spec.scale_block is None:
        return replace(kernel, scale_a=replace(VECTOR, major="c"), scale_b=VECTOR)
    if spec.dense_op == "scaled_gemm" and (spec.ragged or not is_cutlass):
        return replace(kernel, scale_a=SCALES, scale_b=SCALES)
    return kernel
