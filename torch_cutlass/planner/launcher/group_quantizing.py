"""Plans the ops that quantize the operands of FP8 experts. Each is one entry of the launcher."""

from collections.abc import Sequence
from ctypes import Structure
from dataclasses import dataclass
from math import prod

from ...catalog import abi
from ...catalog.dtypes import DTYPES
from ...catalog.epilogues.activations import CODES
from ...catalog.quantized import SCALE_BLOCK
from ..gemm.encoding import Writer
from ..gpus import Gpu
from ..matrices import Matrix, Need, matrix_of
from ..plan import QUANTIZE_GATE, QUANTIZE_GROUPS, Buffer, Plan, PlanError
from ..standalone import LauncherProblem
from ..tracing import least, most
from ..views import View, packed_strides
from . import group_forms
from .group_forms import ABSENT, Layout, blocks_in, most_blocks

MAXIMA, TABLE = "maxima", "table"
STRIP_LENGTH = 8
# What is taken to stay in L2 until it is read again, beside what is written meanwhile.
CACHED_BYTES = 16 << 20


class _Results:
    """Makes an op's results in order, and writes them into its entry's struct."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.buffers: list[Buffer] = []
        self._maxima: list[int] = []

    def add(self, layout: Layout) -> Matrix:
        strides = layout.strides or packed_strides(layout.shape)
        name = f"result_{len(self.buffers)}"
        self.buffers.append(Buffer(name, DTYPES[layout.dtype], layout.shape, strides))
        return matrix_of(self.buffers[-1].view)

    def form(
        self,
        part: Structure,
        layouts: Sequence[Layout],
        sharing: int,
        has_maxima: bool = False,
        is_transposed: bool = False,
    ) -> None:
        values, scales = map(self.add, layouts)
        if layouts is ABSENT:
            return
        if is_transposed:
            values, scales = values.transposed(), scales.transposed()
        writer, part.sharing = self._writer, sharing
        writer.place(part.values, values, "c" if is_transposed else "r")
        writer.place(part.scales, scales)
        # A scale repeats along an axis of size 1.
        writer.set(part.scales, row_stride=scales.strides[1], column_stride=scales.strides[2])
        if has_maxima:
            writer.set(part, maxima=sum(self._maxima) * DTYPES["s32"].bytes)
            writer.relocate(part, "maxima", MAXIMA)
            self._maxima.append(prod(layouts[1].shape))

    def plan_groups(self, *workspace: Buffer) -> Plan:
        writer = self._writer
        if self._maxima:
            workspace += (Buffer.packed(MAXIMA, DTYPES["s32"], (words := sum(self._maxima),)),)
            writer.set(writer.arguments, maxima_words=words)
            writer.relocate(writer.arguments, "maxima", MAXIMA)
        return Plan(tuple(self.buffers), workspace, (writer.step(QUANTIZE_GROUPS),))


def _in_strips(view: View) -> Matrix:
    matrix = matrix_of(view)
    if not Need("r", STRIP_LENGTH * view.dtype.bytes).accepts(matrix):
        raise PlanError(f"{view.buffer} must have contiguous, aligned rows; pass a copy of it")
    return matrix


@dataclass(frozen=True)
class ExpertQuantization(LauncherProblem):
    weights: View
    has_blocks: bool
    straight: bool
    transposed: bool

    @property
    def tokens(self) -> int:
        return self.weights.shape[0]

    def plan(self, gpu: Gpu) -> Plan:
        (groups, m, n), has_blocks = self.weights.shape, self.has_blocks
        sizes = {"groups": groups, "m": m, "n": n, "blocks": groups * blocks_in(m)}
        writer = Writer(abi.QuantizeGroupsArgs, source_rows=m, band=blocks_in(n), **sizes)
        writer.matrices({"source": matrix_of(self.weights)})
        results, arguments = _Results(writer), writer.arguments
        has_maxima = not has_blocks and m * n * self.weights.dtype.bytes > CACHED_BYTES
        sharings = (
            (abi.TILE_ROW, abi.TILE_COLUMN) if has_maxima else (abi.WHOLE_ROW, abi.WHOLE_COLUMN)
        )
        by_rows, by_columns = (abi.TILE, abi.TILE) if has_blocks else sharings
        layouts = group_forms.of_weights(groups, m, n, has_blocks) if self.straight else ABSENT
        results.form(arguments.straight, layouts, by_rows, has_maxima)
        layouts = group_forms.of_weights(groups, n, m, has_blocks) if self.transposed else ABSENT
        results.form(arguments.transposed, layouts, by_columns, has_maxima, is_transposed=True)
        return results.plan_groups()


@dataclass(frozen=True)
class GateGradient:
    """What makes a source of rows the gradient of their hidden values."""

    pre: View
    weights: View
    activation: str
    wants_hidden: bool


@dataclass(frozen=True)
class ChoiceQuantization(LauncherProblem):
    """TcQuantizeGroupsArgs has the formulas."""

    source: View
    index: View
    offs: View
    has_blocks: bool
    straight: bool
    transposed: bool = True
    gate: GateGradient | None = None

    @property
    def tokens(self) -> int:
        return self.index.shape[0]

    def plan(self, gpu: Gpu) -> Plan:
        (m,), (groups,), n = self.index.shape, self.offs.shape, self.source.shape[1]
        gate, has_blocks, blocks = self.gate, self.has_blocks, most_blocks(m, groups)
        rows = (gate.weights if gate else self.source).shape[0]
        writer = Writer(
            abi.QuantizeGroupsArgs, groups=groups, m=m, n=n, blocks=blocks, source_rows=rows
        )
        results, arguments, width = _Results(writer), writer.arguments, 2 * n if gate else n
        source = _in_strips(self.source) if gate else matrix_of(self.source)
        writer.matrices({"source": source, "index": matrix_of(self.index)})
        writer.matrices(
            {"offs": matrix_of(self.offs), "ends": results.add(Layout((groups,), "s32"))}
        )
        writer.relocate(arguments, "table", TABLE)
        # Several groups gather each row, so they take turns at as many columns as L2 holds.
        cached = CACHED_BYTES // (most(1, rows) * SCALE_BLOCK * source.dtype.bytes)
        writer.set(arguments, band=blocks_in(n) if gate else least(blocks_in(n), most(1, cached)))
        takes_whole_columns = not (has_blocks or gate or self.straight)
        sharing = abi.WHOLE_COLUMN if takes_whole_columns else abi.TILE_COLUMN
        has_maxima = not (has_blocks or takes_whole_columns)

        def add_transposed(part: Structure, columns: int, is_wanted: bool) -> None:
            layouts = (
                group_forms.transposed(m, columns, groups, has_blocks) if is_wanted else ABSENT
            )
            results.form(part, layouts, sharing, has_maxima, is_transposed=True)

        layouts = group_forms.straight(m, width, has_blocks, most) if self.straight else ABSENT
        results.form(arguments.straight, layouts, abi.TILE_ROW, has_maxima)
        add_transposed(arguments.transposed, width, self.transposed)
        if gate:
            add_transposed(arguments.hidden, n, gate.wants_hidden)
            arguments.activation = CODES[gate.activation]
            writer.matrices({"pre": _in_strips(gate.pre), "weights": matrix_of(gate.weights)})
            writer.matrices({"dots": results.add(Layout((m, blocks_in(n)), "f32"))})
        table = Buffer.packed(TABLE, DTYPES["u8"], (blocks * abi.GROUP_ENTRY_BYTES,))
        return results.plan_groups(table)


@dataclass(frozen=True)
class GateQuantization(LauncherProblem):
    """TcQuantizeGateArgs has the formulas."""

    pre: View
    activation: str
    has_blocks: bool

    @property
    def tokens(self) -> int:
        return self.pre.shape[0]

    def plan(self, gpu: Gpu) -> Plan:
        m, n = self.pre.shape[0], self.pre.shape[1] // 2
        writer = Writer(abi.QuantizeGateArgs, m=m, n=n, activation=CODES[self.activation])
        writer.matrices({"pre": _in_strips(self.pre)})
        results, sharing = _Results(writer), abi.TILE_ROW if self.has_blocks else abi.WHOLE_ROW
        layouts = group_forms.straight(m, n, self.has_blocks, most)
        results.form(writer.arguments.hidden, layouts, sharing)
        return Plan(tuple(results.buffers), (), (writer.step(QUANTIZE_GATE),) if m else ())
