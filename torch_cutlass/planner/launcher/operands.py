"""Plans the quantizing of FP8 training's operands. TcOperandsArgs says what the kernels do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from typing import NamedTuple

from ...catalog import abi
from ...catalog.dtypes import DTYPES, DType
from ...catalog.epilogues.activations import CODES
from ...catalog.quantized import SCALE_BLOCK
from ..gemm.encoding import Writer
from ..gpus import Gpu
from ..matrices import COLUMNS, Matrix, ceil_div, rows_of
from ..plan import NORM, QUANTIZE_OPERANDS, Buffer, Plan, PlanError
from ..standalone import LauncherProblem
from ..tracing import least, most
from ..views import View
from .forms import STRAIGHT, TRANSPOSED, WIDE, form_layouts, wide_layout
from .norms import F32, Normalizing
from .quantizing import Pair, is_column_major, swapped_roles, write_pairs
from .scale_blocks import ROW_BLOCK, WHOLE

# Those for which csrc/launcher/quantize_sources.cuh has code.
ARCHS = range(90, 120)
# About so many blocks find the partial maxima. More balance better, but leave more to read.
FINDING_BLOCKS = 512
# The end of a stack's last matrix.
NEVER = 1 << 62
_INPUTS = {abi.HIDDEN: 2, abi.PRE_GRADIENT: 3}


class _Output(NamedTuple):
    # By role: "straight" or "transposed".
    pairs: Mapping[str, Pair]
    wide: Matrix | None = None

    def window(self, start: int, size: int) -> "_Output":
        """Some of its columns, which start a block or lie within one."""
        pairs = {}
        for role, pair in self.pairs.items():
            scales, extent = pair.scales, pair.block[1]
            if extent != WHOLE:
                scales = scales.window(COLUMNS, start // extent, ceil_div(size, extent))
            pairs[role] = Pair(pair.values.window(COLUMNS, start, size), scales, pair.block)
        return _Output(pairs, self.wide and self.wide.window(COLUMNS, start, size))


@dataclass(frozen=True)
class StackQuantization(LauncherProblem):
    """Of matrices, one below another."""

    matrices: tuple[View, ...]
    block: tuple[int, int]
    wanted: int
    is_weight: bool

    @property
    def tokens(self) -> int:
        return self.matrices[0].shape[0]

    def plan(self, gpu: Gpu) -> Plan:
        _check_architecture(gpu)
        *ends, m = accumulate(x.shape[0] for x in self.matrices)
        n, matrices = self.matrices[0].shape[1], [rows_of(x) for x in self.matrices]
        results, pairs = _forms("result", m, n, self.block, self.wanted, self.is_weight)
        kind = abi.STACKED_ROWS
        if any(map(is_column_major, matrices)):
            m, n, matrices, pairs = n, m, [x.transposed() for x in matrices], swapped_roles(pairs)
            kind = abi.STACKED_COLUMNS if ends else kind
        return replace(_plan(kind, m, n, matrices, [_Output(pairs)], ends=ends), results=results)


@dataclass(frozen=True)
class GateQuantization(LauncherProblem):
    """Of the hidden values of `pre`, or with `grad` of its gradient."""

    pre: View
    activation: str
    halves: str | None
    block: tuple[int, int]
    wanted: int
    grad: View | None = None
    # Whether the gradient comes with the hidden values, transposed.
    wants_hidden: bool = False

    @property
    def tokens(self) -> int:
        return self.pre.shape[0]

    def plan(self, gpu: Gpu) -> Plan:
        _check_architecture(gpu)
        m, width = self.pre.shape
        n = width // 2 if self.halves else width
        starts = {None: [0], "gate_first": [0, n], "up_first": [n, 0]}[self.halves]
        matrices = [rows_of(self.pre).window(COLUMNS, start, n) for start in starts]
        columns = width if self.grad else n
        results, pairs = _forms("result", m, columns, self.block, self.wanted)
        wide = Buffer("result_wide", self.pre.dtype, *wide_layout(m, columns, self.wanted))
        whole = _Output(pairs, rows_of(wide.view) if self.wanted & WIDE else None)
        if not self.grad:
            plan = _plan(abi.HIDDEN, m, n, matrices, [whole], self.activation)
            return replace(plan, results=(*results, wide))

        hidden, of_hidden = _forms("hidden", m, n, self.block, TRANSPOSED * self.wants_hidden)
        grad, results = rows_of(self.grad), (*results, wide, *hidden[2:])

        def gradient(output: _Output) -> Plan:
            gate, up = [*(output.window(start, n) for start in starts), _Output({})][:2]
            inputs = [*matrices, None][:2]
            outputs = [gate, up, _Output(of_hidden)]
            return _plan(abi.PRE_GRADIENT, m, n, [*inputs, grad], outputs, self.activation)

        if not (
            self.halves and "straight" in pairs and self.block == ROW_BLOCK and n % SCALE_BLOCK
        ):
            return replace(gradient(whole), results=results)
        # A block straddles the halves, so the straight form is made from the wide one.
        spare = Buffer.packed("wide", self.pre.dtype, (m, width))
        workspace, written = ((), whole.wide) if whole.wide else ((spare,), rows_of(spare.view))
        straight = _Output({"straight": pairs.pop("straight")})
        plans = (
            gradient(_Output(pairs, written)),
            _plan(abi.STACKED_ROWS, m, width, [written], [straight]),
        )
        return Plan(results, workspace, tuple(step for plan in plans for step in plan.steps))


@dataclass(frozen=True)
class QuantizingNorm(Normalizing):
    """It writes the straight form itself, and the terms from which `NormQuantization` starts."""

    block: tuple[int, int]
    is_wide_too: bool

    def plan(self, gpu: Gpu) -> Plan:
        _check_architecture(gpu)
        m, n = prod(self.x.shape[:-1]), self.x.shape[-1]
        writer, results = self.written(self.out_dtype if self.is_wide_too else None)
        straight = _forms("result", m, n, self.block, STRAIGHT)[0][:2]
        arguments, terms = writer.arguments, Buffer.packed("result_terms", F32, (2 * (n + m),))
        arguments.out.dtype = self.out_dtype.code
        write_pairs(writer, arguments, {"quantized": Pair.of(straight, self.block)})
        if WHOLE in self.block:
            arguments.quantized.sharing = abi.WHOLE_ROW
        vectors, statistics = _terms(terms.view, m, n)
        writer.matrices({"vectors": vectors, "statistics": statistics})
        return Plan((*results, *straight, terms), (), (writer.step(NORM),))


@dataclass(frozen=True)
class NormQuantization(LauncherProblem):
    """The transposed form of a norm's result."""

    stream: View
    terms: View
    dtype: DType
    block: tuple[int, int]

    @property
    def tokens(self) -> int:
        return self.stream.shape[0]

    def plan(self, gpu: Gpu) -> Plan:
        _check_architecture(gpu)
        m, n = self.stream.shape
        results, pairs = _forms("result", m, n, self.block, TRANSPOSED)
        matrices = [rows_of(self.stream), *_terms(self.terms, m, n)]
        plan = _plan(abi.NORMED, m, n, matrices, [_Output(pairs)], rounded=self.dtype)
        return replace(plan, results=results[2:])


def _terms(terms: View, m: int, n: int) -> tuple[Matrix, Matrix]:
    """TcNormArgs's `vectors`, and after them its `statistics`."""
    (step,) = terms.strides
    vectors = replace(terms, shape=(2, n), strides=(n * step, step))
    statistics = replace(terms, shape=(m, 2), strides=(2 * step, step))
    return rows_of(vectors), rows_of(replace(statistics, offset=terms.offset + 2 * n * step))


def _check_architecture(gpu: Gpu) -> None:
    if gpu.arch not in ARCHS:
        raise PlanError(
            f"FP8 training needs Hopper or SM100, and the {gpu.name} is sm_{gpu.arch}; "
            "train in 16 bits there"
        )


def _forms(
    name: str, m: int, n: int, block: tuple[int, int], wanted: int, is_weight: bool = False
) -> tuple[tuple[Buffer, ...], dict[str, Pair]]:
    """The four buffers of the quantized forms, and by role those that have something to hold."""
    kinds = zip(("values", "scales", "values_t", "scales_t"), ("e4m3", "f32") * 2, strict=True)
    layouts = form_layouts(m, n, block, wanted, is_weight)
    buffers = tuple(
        Buffer(f"{name}_{part}", DTYPES[dtype], *layout)
        for (part, dtype), layout in zip(kinds, layouts, strict=True)
    )
    pairs = {}
    if wanted & STRAIGHT:
        pairs["straight"] = Pair.of(buffers[:2], block)
    if wanted & TRANSPOSED:
        pairs["transposed"] = Pair.of(buffers[2:], block).transposed()
    # An empty matrix still has the scale of each axis that a block spans.
    return buffers, {role: pair for role, pair in pairs.items() if all(pair.scales.shape)}


def _plan(
    kind: int,
    m: int,
    n: int,
    matrices: Sequence[Matrix | None],
    outputs: Sequence[_Output],
    activation: str | None = None,
    ends: Sequence[int] = (),
    rounded: DType | None = None,
) -> Plan:
    """One step and its workspace, without the results. `rounded` is a norm's result's type."""
    pairs = [(role, pair) for output in outputs for role, pair in output.pairs.items()]
    if not pairs and not (outputs[0].wide and m and n):
        return Plan((), (), ())
    writer = Writer(abi.OperandsArgs, m=m, n=n, source=kind, activation=CODES[activation])
    arguments = writer.arguments
    writer.fill(arguments, "ends", [*ends, NEVER, NEVER][:2])
    for part, matrix in zip(arguments.matrices, matrices, strict=False):
        if matrix:
            writer.place(part, matrix)
    for part, output in zip(arguments.outputs, outputs, strict=False):
        write_pairs(writer, part, output.pairs)
        if output.wide:
            writer.place(part.wide, output.wide)
    if rounded:
        arguments.outputs[0].wide.dtype = rounded.code

    workspace: tuple[Buffer, ...] = ()
    if any(WHOLE in pair.block for _, pair in pairs):
        assert matrices[0]
        dtype = rounded or matrices[0].dtype
        longest = abi.MAX_WHOLE_ROW_BYTES >> _INPUTS.get(kind, 1) - 1
        is_straight = kind != abi.STACKED_COLUMNS and all(role == "straight" for role, _ in pairs)
        if is_straight and n * dtype.bytes <= longest:
            arguments.outputs[0].straight.sharing = abi.WHOLE_ROW
        else:
            count = _place_partials(writer, m, n, outputs, dtype.bytes)
            workspace = (Buffer.packed("maxima", dtype, (count,)),)
    return Plan((), workspace, (writer.step(QUANTIZE_OPERANDS),))


def _place_partials(
    writer: Writer, m: int, n: int, outputs: Sequence[_Output], element_bytes: int
) -> int:
    """Returns how many there are."""

    def even(tiles: int, limit: int) -> int:
        """The fewest blocks that leave none more tiles than `limit` blocks would."""
        return ceil_div(tiles, ceil_div(tiles, least(limit, abi.MOST_PARTIAL_MAXIMA)))

    down, across = (most(1, ceil_div(size, SCALE_BLOCK)) for size in (m, n))
    of_column = even(down, FINDING_BLOCKS)
    of_row = even(across, FINDING_BLOCKS // of_column)
    writer.set(writer.arguments, row_partials=of_row, column_partials=of_column)
    # Those of the rows come first.
    count = of_row * down * SCALE_BLOCK if "straight" in outputs[0].pairs else 0
    for forms, output in zip(writer.arguments.outputs, outputs, strict=False):
        for role in output.pairs:
            part = getattr(forms, role)
            writer.relocate(part, "maxima", "maxima")
            if role == "transposed":
                writer.set(part, maxima=count * element_bytes)
                count += of_column * across * SCALE_BLOCK
    return count
