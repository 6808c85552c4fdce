"""How a kernel of the `dsl` family divides its threads, registers and shared memory.

The legality rules, the kernels and the cost model all read these numbers.
"""

from dataclasses import dataclass, replace
from functools import cache
from math import gcd
from typing import Any

from .architectures import ARCHITECTURES
from .dtypes import DTYPES, HALF_TYPES
from .epilogues.graph import MATRIX, OPERAND, STRIP_ROWS
from .epilogues.stages import stages as stages_of
from .quantized import BLOCKWISE, SCALE_BLOCK
from .spec import KernelSpec
from .tensor_memory import LANES, is_folded, tensor_memory

WARP_THREADS = 32
WARP_GROUP_WARPS = 4
WARP_GROUP_THREADS = WARP_GROUP_WARPS * WARP_THREADS
WGMMA_ROWS, MAX_WIDTH = 64, 256
BARRIER_BYTES = 1024
MAX_STAGES = 12
# Half of these are filled at once, while the stages may still use others.
TABLE_STEPS = 32
# What a math thread needs beside its accumulators: addresses, loop state and epilogue values.
SPARE_REGISTERS = 32
# The period of the widest swizzle.
TILE_ALIGNMENT = 1024
# Keeps a decode kernel's transposed partial sums free of bank conflicts.
PARTIAL_PADDING = 4
# Neighbouring columns that a thread finishes at once, if the operands are swapped.
QUAD = 4
# What a warp group of a swapped kernel stores at once: 32 rows of 128 bytes.
TURNED_CHUNK_BYTES = 4096
# The largest portable cluster.
MAX_CLUSTER = 8


@dataclass(frozen=True)
class Geometry:
    # On Blackwell these only run the epilogue, on shares of the shape that WGMMA would leave.
    math_warp_groups: int
    # One warp group's share of a tile, as WGMMA sees it: rows come from its first operand.
    mma_rows: int
    mma_columns: int
    # The output columns of that share: half its width for a gate.
    out_columns: int
    stages: int
    stage_bytes: int
    # Epilogue buffer of each math warp.
    staging_bytes: int
    threads: int
    # Chunks of a tile whose epilogue can wait for the next tile's main loop.
    deferred_chunks: int = 0
    # Of a stage's block scales, which lie apart from its operands.
    scale_bytes: int = 0
    # Columns of one WGMMA whose sums are then added to the accumulators. 0 if it adds to those.
    promoted_columns: int = 0
    table_bytes: int = 0
    # Warps beside the one that drives TMA: they load block scales, or gather rows.
    loader_warps: int = 0
    # Wider chunks take fewer fences and TMA instructions, but more registers.
    widest_chunk: int = 32
    # What the stages leave of a swapped kernel's memory. Narrower tiles make more stages of both.
    slack_bytes: int = 0
    has_fixed_stages: bool = True

    @property
    def math_warps(self) -> int:
        return self.math_warp_groups * WARP_GROUP_WARPS

    @property
    def strips(self) -> int:
        """The instructions that one warp group stacks along its rows."""
        return self.mma_rows // WGMMA_ROWS

    @property
    def accumulators(self) -> int:
        return self.mma_rows * self.mma_columns // WARP_GROUP_THREADS

    @property
    def accumulator_registers(self) -> int:
        return self.accumulators + WGMMA_ROWS * self.promoted_columns // WARP_GROUP_THREADS

    @property
    def math_registers(self) -> int:
        return 160 if self.math_warp_groups == 3 else 240 - 8 * (self.loader_warps > 1)

    @property
    def load_registers(self) -> int:
        return 32 if self.math_warp_groups == 3 else 24 + 16 * (self.loader_warps > 1)

    @property
    def chunk_columns(self) -> int:
        """The epilogue works on chunks of 16 rows by this many columns."""
        return max(16, gcd(self.widest_chunk, self.out_columns))

    @property
    def wide_columns(self) -> int:
        """A plain product leaves in pieces this wide: up to 128 bytes, and two to a buffer."""
        return min(64, self.staging_bytes // (2 * STRIP_ROWS * 2))

    @property
    def chunks(self) -> int:
        """In a warp's share of a tile."""
        return self.mma_rows // WGMMA_ROWS * self.out_columns // self.chunk_columns

    @property
    def piece_bytes(self) -> int:
        """A chunk of 16-bit values: what one TMA instruction of the epilogue moves."""
        return STRIP_ROWS * self.chunk_columns * 2

    @property
    def staging_slots(self) -> int:
        return self.staging_bytes // self.piece_bytes

    @property
    def resident_blocks(self) -> int:
        """Blocks that fit on one SM, each with the 1 KiB that the system reserves."""
        return 2 if self.staging_bytes == 0 and self.smem_bytes <= 113 * 1024 else 1

    @property
    def smem_bytes(self) -> int:
        stages = self.stages * (self.stage_bytes + self.scale_bytes) + self.slack_bytes
        return stages + self.math_warps * self.staging_bytes + BARRIER_BYTES + self.table_bytes


@dataclass(frozen=True)
class ScaleTile:
    """The 32-bit words of one matrix of scales that a stage holds, for each of its `depth` blocks.

    `extent` words lie `pitch` rows of `a`, or columns of `b`, apart.
    """

    extent: int
    pitch: int
    depth: int

    @property
    def bytes(self) -> int:
        return 4 * self.extent * self.depth


def scale_tiles(spec: KernelSpec) -> dict[str, ScaleTile]:
    """By the names in TcScales."""
    if not spec.operation.is_quantized:
        return {}
    tile_m, tile_n, tile_k = spec.tile
    _, block_n, block_k = spec.scale_block or (1, 1, tile_k)
    depth = tile_k // block_k
    if spec.dense_op == "mixed_gemm":
        return dict.fromkeys(("b", "zeros"), ScaleTile(tile_n // 2, 2, depth))
    of_a = {"a": ScaleTile(tile_m + scale_slack(spec), 1, depth)}
    return of_a if block_n > 1 else {**of_a, "b": ScaleTile(tile_n, 1, depth)}


def scale_slack(spec: KernelSpec) -> int:
    """A group's rows start anywhere, so their scales are copied from the last multiple of this."""
    return 4 if spec.ragged == "m" and spec.scale_block and spec.schedule != "decode" else 0


def scale_table(spec: KernelSpec) -> ScaleTile | None:
    """A ring for the few scales of square blocks, which is filled for many K steps at once."""
    if spec.scale_block != BLOCKWISE:
        return None
    # A tile may start inside a block, so it takes a scale for each run that no block's edge cuts.
    run = gcd(SCALE_BLOCK, spec.tile[1])
    return ScaleTile(1 << (spec.tile[1] // run - 1).bit_length(), run, TABLE_STEPS)


def partial_block(spec: KernelSpec) -> tuple[int, int]:
    """The rows that a partial of a row vector covers, and the columns for a column vector."""
    return (1, QUAD) if spec.swaps_operands else (STRIP_ROWS, geometry(spec).out_columns)


def _least_staging(spec: KernelSpec) -> int:
    """An operation that always reads inputs needs room for them beside its outputs."""
    return 4096 if spec.epilogue.reads_matrices else 2048


def _staging(room: int, strip_bytes: int = 0) -> int:
    """A warp whose whole strip fits need not wait for one store before it makes the next."""
    sizes = (8192, 6144, 4096) if strip_bytes == 6144 else (8192, 4096)
    return next((size for size in sizes if size <= room), 2048)


@cache
def geometry(spec: KernelSpec) -> Geometry:
    if spec.schedule == "swapped":
        return _swapped(spec)
    return _blackwell(spec) if spec.is_blackwell else _hopper(spec)


def moves_edges(spec: KernelSpec) -> bool:
    """Whether dsl/sm90/edges.py applies. The largest tiles' long steps hide an edge."""
    is_persistent = spec.family == "dsl" and spec.schedule in ("cooperative", "pingpong")
    return is_persistent and not spec.ragged and spec.tile[0] * spec.tile[1] < 128 * 256


def token_step(spec: KernelSpec) -> int:
    """A swapped kernel has a main loop for each multiple of this. Quantized ones are long."""
    return 16 if spec.operation.is_quantized else 8


def tile_tokens(spec: KernelSpec, m: Any, tiles_m: Any) -> Any:
    """The width of a swapped kernel's tiles, if `tiles_m` clusters share `m` tokens."""
    step = token_step(spec)
    return ((m - 1) // (tiles_m * spec.cluster[0] * step) + 1) * step


@cache
def narrowed(spec: KernelSpec, tokens: int) -> KernelSpec:
    """A swapped kernel as it runs tiles of so many tokens."""
    return replace(spec, tile=(tokens, *spec.tile[1:]))


def _swapped(spec: KernelSpec) -> Geometry:
    """A stage also holds its scales. Each warp group has a strip of both weights of a gate."""
    tokens, weights, depth = spec.tile
    operands = (tokens * spec.operand.bits + weights * DTYPES[spec.dtype_b].bits) * depth // 8
    # Their room is the same at every width, so that only the tokens set a stage's size.
    scales = sum(tile.bytes for tile in scale_tiles(narrowed(spec, MAX_WIDTH)).values())
    stage_bytes = operands + scales + -scales % TILE_ALIGNMENT
    warp_groups = {WGMMA_ROWS: 1, 3 * WGMMA_ROWS: 3}.get(spec.block_columns, 2)
    # As many as leave the wide tiles their stages.
    buffers = 2 if spec.dense_op == "mixed_gemm" else 3 if weights > 2 * WGMMA_ROWS else 4
    staging = warp_groups * buffers * TURNED_CHUNK_BYTES
    room = ARCHITECTURES[spec.arch].smem_bytes - BARRIER_BYTES - staging
    stages = min(MAX_STAGES, room // stage_bytes)
    return Geometry(
        math_warp_groups=warp_groups,
        mma_rows=weights // warp_groups,
        mma_columns=tokens,
        out_columns=spec.block_columns,
        stages=stages,
        stage_bytes=stage_bytes,
        staging_bytes=buffers * TURNED_CHUNK_BYTES // WARP_GROUP_WARPS,
        threads=(warp_groups + 1) * WARP_GROUP_THREADS,
        promoted_columns=tokens * spec.promotes,
        loader_warps=int(bool(spec.scale_block)),
        slack_bytes=room - stages * stage_bytes,
        has_fixed_stages=False,
    )


def _blackwell(spec: KernelSpec) -> Geometry:
    memory, columns = tensor_memory(spec), spec.tile[1] // spec.mma_blocks
    stage_bytes = (spec.block_rows + columns) * spec.tile[2] * spec.operand.bits // 8
    warp_groups = 2 if spec.block_rows == LANES or is_folded(spec) else 1
    room = ARCHITECTURES[spec.arch].smem_bytes - BARRIER_BYTES
    warps, each = warp_groups * WARP_GROUP_WARPS, stage_bytes + memory.scale_bytes
    stages = spec.stages or min(MAX_STAGES, (room - warps * _least_staging(spec)) // each)
    return Geometry(
        math_warp_groups=warp_groups,
        mma_rows=WGMMA_ROWS,
        mma_columns=memory.buffer_columns,
        out_columns=memory.buffer_columns // spec.epilogue.products,
        stages=stages,
        stage_bytes=stage_bytes,
        staging_bytes=_staging((room - stages * each) // warps),
        threads=(warp_groups + 1 + spec.gathers) * WARP_GROUP_THREADS,
        scale_bytes=memory.scale_bytes,
        loader_warps=WARP_GROUP_WARPS * spec.gathers,
    )


def _fits_wide_chunks(spec: KernelSpec, shape: Geometry) -> bool:
    """A lane has 32 values of each product and port, unless two share a register."""
    ports = [x for x in spec.epilogue.ports.values() if not x.is_optional]
    halved = [x for x in ports if x.dtype in (OPERAND, *HALF_TYPES) and x.kind == MATRIX]
    registers = 32 * (spec.epilogue.products + len(ports)) - 16 * len(halved)
    has_room = shape.accumulators + registers + SPARE_REGISTERS <= shape.math_registers
    return has_room and shape.staging_bytes == 8192


def _hopper(spec: KernelSpec) -> Geometry:
    tile_m, tile_n, tile_k = spec.tile
    stage_bytes = (tile_m * spec.operand.bits + tile_n * DTYPES[spec.dtype_b].bits) * tile_k // 8
    scale_bytes = sum(tile.bytes for tile in scale_tiles(spec).values()) if spec.scale_block else 0
    out_columns = spec.block_columns
    table_bytes = table.bytes if (table := scale_table(spec)) else 0
    room = ARCHITECTURES[spec.arch].smem_bytes - BARRIER_BYTES - table_bytes

    loaders = int(scale_bytes > 0)
    if spec.gathers:
        loaders = 1 if spec.schedule == "decode" else WARP_GROUP_WARPS - 1

    def stages_in(space: int) -> int:
        return spec.stages or min(MAX_STAGES, space // (stage_bytes + scale_bytes))

    if spec.schedule == "decode":
        warp_groups = min(2, max(1, tile_n // WGMMA_ROWS))
        rows, columns, staging = tile_n // warp_groups, tile_m, 0
        # Half of the SM, so that the next kernel's blocks can start while these still run.
        stages = stages_in(room // 2 - BARRIER_BYTES)
        threads = warp_groups * WARP_GROUP_THREADS + (1 + loaders) * WARP_THREADS
    else:
        is_pingpong = spec.schedule == "pingpong"
        warp_groups = 2 if is_pingpong else {WGMMA_ROWS: 1, 3 * WGMMA_ROWS: 3}.get(tile_m, 2)
        rows, columns = tile_m if is_pingpong else tile_m // warp_groups, tile_n
        warps = warp_groups * WARP_GROUP_WARPS
        stages = stages_in(room - warps * _least_staging(spec))
        left = (room - stages * (stage_bytes + scale_bytes)) // warps
        staging = _staging(left, 2 * STRIP_ROWS * columns * spec.promotes)
        threads = (warp_groups + 1) * WARP_GROUP_THREADS
    shape = Geometry(warp_groups, rows, columns, out_columns, stages, stage_bytes, staging, threads)
    shape = replace(shape, scale_bytes=scale_bytes, table_bytes=table_bytes, loader_warps=loaders)
    if spec.promotes:
        whole = replace(shape, promoted_columns=columns)
        fits = whole.accumulator_registers + SPARE_REGISTERS <= shape.math_registers
        # Its warps have neither the registers nor the time to defer an epilogue.
        return whole if fits else replace(shape, promoted_columns=columns // 2)
    if not stages_of(spec.epilogue).can_defer:
        return replace(shape, widest_chunk=64) if _fits_wide_chunks(spec, shape) else shape
    if spec.schedule != "cooperative" or not shape.chunks:
        return shape
    # What a thread needs to finish a deferred chunk, beside the accumulators and those chunks.
    finishing = (56 if spec.epilogue.reads_matrices else 48) + (8 if rows > WGMMA_ROWS else 0)
    free = max(0, shape.math_registers - shape.accumulators - finishing)
    chunk_words = max(1, shape.accumulators // shape.chunks // 2)
    return replace(shape, deferred_chunks=min(shape.chunks, free // chunk_words))
