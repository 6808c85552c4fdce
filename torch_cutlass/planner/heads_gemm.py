"""Plans q, k and v as one launch. TcHeadsGemmArgs has the formula."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..catalog import abi
from ..catalog.epilogues.definitions.heads import HEADS_GEMM
from ..catalog.spec import KernelSpec
from .cost.model import elementwise_seconds, gemm_seconds
from .gemm.encoding import Writer
from .gemm.launch_sequence import LaunchSequence
from .gemm.requirements import MAX_EXTENT, TMA_BROADCAST_LOAD, TMA_LOAD
from .gpus import Gpu
from .ladders import OCTAVES
from .launcher.heads import heads_result, without_heads
from .launcher.norms import result
from .matrices import as_matrix, ceil_div, matrix_of, round_up
from .plan import Buffer, Plan, PlanError
from .problem import Options
from .schedules import Schedule, Split, Workload, schedules, tile_grid
from .standalone import Standalone
from .support import sift, why_not_these_options, why_not_this_gpu
from .tracing import Extent, Question, ask
from .views import View

PARTS = {"q": "query", "k": "key", "v": "value"}
# The kernel never splits K. Rounding to fp16 hides the drift of so long a sum.
MAX_K = 1 << 14
# With fewer, the decode kernels read the weights faster.
LEAST_TOKENS = 128
# What each further launch costs a host that the GPU waits for.
LAUNCH_SECONDS = 10e-6
# Of each tile's, what the next one's K steps do not hide.
EPILOGUE_SECONDS = 2e-6
# The share of the SMs' time that three small products leave idle too.
IDLE_IN_THREE = 0.15


@dataclass(frozen=True)
class HeadsGemm(Standalone):
    # The op's, by name.
    arguments: Mapping[str, Any]
    is_traced = True

    @property
    def name(self) -> str:
        return HEADS_GEMM

    def plan(self, specs: Sequence[KernelSpec], gpu: Gpu, options: Options) -> Plan:
        given, x = self.arguments, self.arguments["x"]
        batch, tokens, k = x.shape
        admitted, rejected = sift(
            self.name,
            specs,
            lambda spec: why_unsupported(spec, x.dtype.name, gpu, options),
            lambda: _what_is_missing(x.dtype.torch_name, gpu, options),
            options,
        )
        spec, widths = admitted[0], [given[name].shape[0] for name in PARTS]
        work = _workload(spec, batch * tokens, widths, k)
        if k > MAX_K or work.m >= MAX_EXTENT or work.n >= MAX_EXTENT:
            raise PlanError(
                f"{self.name}: K must be at most {MAX_K}, and the tokens and the outputs below "
                f"{MAX_EXTENT}, not {k}, {work.m} and {sum(widths)}"
            )
        ask(Question([Extent(work.m, OCTAVES, tokens)], 0, lambda _: None))
        schedule, sequence = _schedule(spec, work, gpu, options), LaunchSequence()
        writer = Writer(abi.HeadsGemmArgs, batch=1, m=work.m, n=work.n, k=k)
        arguments = writer.arguments
        writer.raster(schedule)
        writer.set(arguments.schedule, whole_tiles=schedule.whole_tiles, cluster_split=1)
        writer.set(arguments, tokens=tokens, head_dim=given["head_dim"])
        rows = as_matrix(x, (), (batch, tokens), (k,))
        writer.place(arguments.a, sequence.readable("x_copy", rows, TMA_LOAD))
        if given["cos"]:
            self._write_tables(writer, sequence)
        outs, saved, first = [], [], 0
        for name, width in zip(PARTS, widths, strict=True):
            writer.set(getattr(arguments, PARTS[name]), first=first, width=width)
            out, of_norm = self._write_part(writer, sequence, name)
            outs.append(out)
            saved.append(of_norm)
            first += round_up(width, spec.tile[1])
        sequence.launches.append(writer.step(spec.name))
        return sequence.plan((*outs, *saved[:2]), spec, rejected=rejected)

    def _write_tables(self, writer: Writer, sequence: LaunchSequence) -> None:
        given, arguments = self.arguments, writer.arguments
        (batch, tokens, _), columns = given["x"].shape, given["cos"].shape[-1]
        writer.set(arguments, table_half=columns - given["head_dim"] // 2)
        for name in ("cos", "sin"):
            table = as_matrix(without_heads(given[name]), (batch,), (tokens,), (columns,))
            table = sequence.readable(f"{name}_copy", table, TMA_BROADCAST_LOAD)
            writer.place(getattr(arguments, name), table)

    def _write_part(
        self, writer: Writer, sequence: LaunchSequence, name: str
    ) -> tuple[Buffer, Buffer]:
        """Returns its result, and that for the norm's input."""
        given, part = self.arguments, getattr(writer.arguments, PARTS[name])
        (batch, tokens, _), dim = given["x"].shape, given["head_dim"]
        weight = sequence.readable(f"{name}_copy", matrix_of(given[name]), TMA_LOAD)
        writer.place(part.weight, weight.transposed(), "c")
        for field, role in (("bias", f"{name}_bias"), ("norm_weight", f"{name}_weight")):
            vector: View | None = given.get(role)
            if vector:
                row = sequence.readable(
                    f"{role}_copy", as_matrix(vector, (), (), vector.shape), TMA_LOAD
                )
                writer.place(getattr(part, field), row)
        has_norm = given.get(f"{name}_eps") is not None
        writer.set(part, has_norm=has_norm, turns=name != "v" and given["cos"] is not None)
        for field in ("eps", "offset") if has_norm else ():
            writer.relocate(part, field, f"{name}_{field}")
        shape = (batch, given[name].shape[0] // dim, tokens, dim)
        out = heads_result(name, given["x"].dtype, shape, given["heads_first"])
        sequences, heads, rows, _ = out.strides
        writer.set(part.out, batch_stride=sequences, row_stride=rows, column_stride=1)
        writer.set(part.out, dtype=out.dtype.code)
        writer.set(part, head_stride=heads)
        writer.relocate(part.out, "data", out.name)
        if not (has_norm and given["saves"]):
            return out, result(f"{name}_saved", None, ())
        saved = replace(out, name=f"{out.name}_saved")
        writer.relocate(part, "saved", saved.name)
        return out, saved


def why_unsupported(spec: KernelSpec, dtype: str, gpu: Gpu, options: Options) -> str | None:
    if spec.op != HEADS_GEMM:
        return f"it computes {spec.op}, not {HEADS_GEMM}"
    if spec.dtype_a != dtype:
        return f"it multiplies {spec.dtype_a}, not {dtype}"
    if spec.cluster_size > gpu.sms - options.sm_margin or not gpu.holds(spec.cluster_size):
        return "its cluster does not fit"
    return why_not_this_gpu(spec, gpu) or why_not_these_options(spec, options)


def _what_is_missing(dtype: str, gpu: Gpu, options: Options) -> str:
    if options.family == "cutlass":
        return "only the dsl family has it; leave the family option unset"
    margin = " under these options; relax those" if options.sm_margin else ""
    return f"no loaded kernel for {dtype} can run on {gpu.description}{margin}"


class Projections(NamedTuple):
    tokens: int
    widths: tuple[int, ...]
    k: int
    # If so, the other way takes a pass over q, k and v.
    turns: bool
    # If so, the other way copies the weights for one product. Otherwise it takes three products.
    trains: bool


def pays(spec: KernelSpec, gpu: Gpu, options: Options, asked: Projections) -> bool:
    """Whether the kernel's one tile shape loses less time than the other way would."""
    tokens, widths, k, turns, trains = asked
    if tokens < LEAST_TOKENS or k > MAX_K:
        return False
    work, n = _workload(spec, tokens, widths, k), sum(widths)
    workers = gpu.workers(spec.cluster_size, options.sm_margin)
    waves = ceil_div(tile_grid(spec, work).tiles, workers)
    idle = 1 - tokens * n / (waves * workers * spec.cluster_size * spec.tile[0] * spec.tile[1])
    if not trains and idle <= IDLE_IN_THREE:
        return True
    seconds = gemm_seconds(spec, work, _schedule(spec, work, gpu, options), gpu)
    moved = 2 * spec.operand.bytes * n * (k * trains + tokens * turns)
    saved = elementwise_seconds(moved, gpu) + LAUNCH_SECONDS * (1 if trains else 2)
    return idle * seconds + waves * EPILOGUE_SECONDS <= saved


def _workload(spec: KernelSpec, tokens: int, widths: Sequence[int], k: int) -> Workload:
    n = sum(round_up(width, spec.tile[1]) for width in widths)
    return Workload(1, tokens, n, k, spec.operand.bytes)


def _schedule(spec: KernelSpec, work: Workload, gpu: Gpu, options: Options) -> Schedule:
    """The one that splits no tile, as batch invariance asks too."""
    return next(schedules(spec, work, gpu, replace(options, batch_invariant=False), only=Split()))
