"""Plans `quantize`: which elements share a scale, and whether finding it takes a second pass."""

from collections.abc import Mapping, Sequence
from ctypes import Structure
from dataclasses import dataclass, replace
from math import prod

from ...catalog import abi
from ...catalog.dtypes import DTYPES, DType
from ...catalog.microscaling import FIRST_ARCH, FORMATS, Format, format_of
from ...catalog.quantized import SCALE_BLOCK
from ..gemm.encoding import Writer, clear_step
from ..gpus import Gpu
from ..matrices import Matrix, rows_of
from ..plan import QUANTIZE, Buffer, Plan, PlanError
from ..standalone import LauncherProblem
from ..views import View, packed_strides
from .scale_blocks import BLOCKS, ROW_BLOCK, WHOLE, microscaled_shapes, scale_shape

MAXIMA = "maxima"


@dataclass(frozen=True)
class Quantization(LauncherProblem):
    """The results are the values and scales of a matrix, then its transpose's if `transposed`."""

    source: View
    dtype: DType
    block: tuple[int, ...]
    transposed: bool = False
    # NVFP4's one FP32 factor.
    global_scale: View | None = None

    @property
    def tokens(self) -> int:
        return self.source.shape[0]

    @property
    def format(self) -> Format | None:
        """None if the scales are FP32."""
        fitting = (each for each in FORMATS if self.block == (1, each.block))
        return next((x for x in fitting if format_of(self.dtype.name, x.scale_type) is x), None)

    def plan(self, gpu: Gpu) -> Plan:
        check_architecture(self, gpu)
        return plan_quantization(self)


@dataclass(frozen=True)
class Pair:
    """Values and their scales, in the axes in which the kernel reads the source."""

    values: Matrix
    scales: Matrix
    block: tuple[int, ...]

    @classmethod
    def of(cls, buffers: Sequence[Buffer], block: tuple[int, ...]) -> "Pair":
        values, scales = (rows_of(buffer.view) for buffer in buffers)
        return cls(values, scales, block)

    def transposed(self) -> "Pair":
        return Pair(self.values.transposed(), self.scales.transposed(), self.block[::-1])

    @property
    def sharing(self) -> int:
        rows, columns = self.block
        if rows == columns:
            return int(abi.TILE)
        return int(abi.TILE_ROW if rows == 1 else abi.TILE_COLUMN)

    @property
    def spans_tiles(self) -> bool:
        sizes = zip(self.block, self.values.shape[1:], strict=True)
        return any(extent == WHOLE and size > SCALE_BLOCK for extent, size in sizes)


def check_architecture(problem: Quantization, gpu: Gpu) -> None:
    if problem.format and gpu.arch < FIRST_ARCH:
        raise PlanError(
            f"cutlass.quantize: block {problem.block} makes {problem.format.name}, which needs "
            f"Blackwell (sm_{FIRST_ARCH}), and the {gpu.name} is sm_{gpu.arch}. It "
            "runs FP8 and int8 with FP32 scales: one for the tensor (block=None), or one for "
            f"each block of {', '.join(map(str, BLOCKS[1:-1]))} or {BLOCKS[-1]}"
        )


def plan_quantization(problem: Quantization) -> Plan:
    shape = problem.source.shape
    results = _buffers("result", shape, problem)
    pairs = {"straight": Pair.of(results, problem.block)}
    if problem.transposed:
        results += _buffers("result_t", shape[::-1], problem)
        pairs["transposed"] = Pair.of(results[2:], problem.block).transposed()

    source = rows_of(problem.source)
    if is_column_major(source):
        source, pairs = source.transposed(), swapped_roles(pairs)
    # An empty matrix still has the scale of each axis that a block spans.
    pairs = {role: pair for role, pair in pairs.items() if all(pair.scales.shape)}
    if not pairs:
        return Plan(results, (), ())
    if rows := _as_whole_rows(source, pairs):
        writer = _writer(rows[0], {"straight": rows[1]})
        writer.arguments.straight.sharing = abi.WHOLE_ROW
        return Plan(results, (), (writer.step(QUANTIZE),))

    writer, words = _writer(source, pairs), 0
    if factor := problem.global_scale:
        one_value = replace(factor, shape=(1, 1), strides=(0, 0))
        writer.matrices({"global_scale": rows_of(one_value)})
    for role, pair in pairs.items():
        if pair.spans_tiles:
            part = getattr(writer.arguments, role)
            writer.set(part, maxima=words * DTYPES["s32"].bytes)
            writer.relocate(part, "maxima", MAXIMA)
            words += prod(pair.scales.shape)
    if not words:
        return Plan(results, (), (writer.step(QUANTIZE),))
    maxima = Buffer.packed(MAXIMA, DTYPES["s32"], (words,))
    return Plan(results, (maxima,), (clear_step(MAXIMA, words), writer.step(QUANTIZE)))


def _buffers(name: str, shape: tuple[int, ...], problem: Quantization) -> tuple[Buffer, ...]:
    if recipe := problem.format:
        shape, blocks = microscaled_shapes(shape, recipe)
    else:
        blocks = scale_shape(shape, problem.block)
    strides = (1, max(blocks[0], 1)) if problem.block == ROW_BLOCK else packed_strides(blocks)
    return (
        Buffer.packed(f"{name}_values", problem.dtype, shape),
        Buffer(f"{name}_scales", DTYPES[recipe.scale_type if recipe else "f32"], blocks, strides),
    )


def swapped_roles(pairs: Mapping[str, Pair]) -> dict[str, Pair]:
    """For a kernel that reads the source's transpose."""
    others = {"straight": "transposed", "transposed": "straight"}
    return {others[role]: pair.transposed() for role, pair in pairs.items()}


def is_column_major(source: Matrix) -> bool:
    _, row_stride, column_stride = source.strides
    return row_stride == 1 and column_stride != 1


def _as_whole_rows(source: Matrix, pairs: dict[str, Pair]) -> tuple[Matrix, Pair] | None:
    """The work as rows that each have one scale and fit a block's registers, if it can be."""
    pair = pairs.get("straight")
    if not pair or len(pairs) > 1 or pair.block[1] != WHOLE or not pair.spans_tiles:
        return None
    if pair.block[0] == WHOLE:
        _, m, n = source.shape
        if m > 1 and source.strides[1] != n * source.strides[2]:
            return None
        row = ((), (), ((m * n, source.strides[2]),))
        source = replace(source, modes=row)
        pair = replace(pair, values=replace(pair.values, modes=((), (), ((m * n, 1),))))
    fits = source.shape[2] * source.dtype.bytes <= abi.MAX_WHOLE_ROW_BYTES
    return (source, pair) if fits else None


def _writer(source: Matrix, pairs: dict[str, Pair]) -> Writer:
    _, m, n = source.shape
    writer = Writer(abi.QuantizeArgs, m=m, n=n)
    writer.matrices({"source": source})
    write_pairs(writer, writer.arguments, pairs)
    return writer


def write_pairs(writer: Writer, struct: Structure, pairs: Mapping[str, Pair]) -> None:
    for role, pair in pairs.items():
        part = getattr(struct, role)
        part.sharing = pair.sharing
        writer.place(part.values, pair.values, "c" if role == "transposed" else "r")
        writer.place(part.scales, pair.scales)
