"""A sparse product takes one kernel, and a copy of each matrix that TMA cannot reach.

A long sum takes a launch for each chunk of K, and a finish that adds their FP32 terms.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ...catalog.abi import SparseArgs
from ...catalog.dtypes import DTYPES, DType
from ...catalog.sparse.format import FORMATS
from ...catalog.sparse.rules import OP
from ...catalog.spec import KernelSpec
from ..gemm.encoding import Writer
from ..gemm.launch_sequence import LaunchSequence
from ..gemm.launches import Copy, Finish, Ports
from ..gemm.long_sums import DRIFTS, Sums, longest_chain
from ..gemm.requirements import MAX_EXTENT, TMA_STORE
from ..gpus import Gpu
from ..matrices import BATCH, COLUMNS, ROWS, Matrix, Need, ceil_div, round_up, rows_of, spans
from ..plan import Buffer, Plan, PlanError, Step
from ..problem import Options
from ..schedules import Schedule
from ..standalone import Standalone
from ..support import fastest, sift
from ..views import TMA_ALIGNMENT_BYTES
from .call import SparseCall
from .cost import LAUNCH_SECONDS, best_schedule, kernel_seconds
from .support import what_is_missing, why_not


class SparseProduct(SparseCall, Standalone):
    def plan(self, specs: Sequence[KernelSpec], gpu: Gpu, options: Options) -> Plan:
        result = Buffer.packed("result_out", self.out_dtype, self.sizes[:2])
        out = rows_of(result.view)
        if not all(self.sizes):
            return self._without_product(out).plan((result,))
        if max(self.sizes) >= MAX_EXTENT:
            raise PlanError(
                f"{OP}: M, N and K must be below {MAX_EXTENT}, not {self.sizes}; make smaller calls"
            )

        own = [spec for spec in specs if spec.op == OP or spec.name == options.kernel]
        refusal = partial(why_not, problem=self, gpu=gpu, options=options)
        missing = partial(what_is_missing, self, gpu, options)
        admitted, rejected = sift(OP, own, refusal, missing, options)
        chunk = self._chunk(admitted[0], gpu, options)
        wide = replace(self, out_dtype=DTYPES["f32"])
        writing = [x for x in own if chunk < self.sizes[2] and not why_not(x, wide, gpu, options)]
        if is_split := bool(writing):
            rejected |= {spec.name: DRIFTS for spec in admitted}
            for spec in (admitted := writing):
                del rejected[spec.name]
        layouts = {spec.layout for spec in admitted}
        sequences = {x: _Sequence(self, x, None if is_split else out) for x in layouts}
        workers = {spec: gpu.workers(spec.cluster_size, options.sm_margin) for spec in admitted}
        seconds = {
            spec: kernel_seconds(spec, self.sizes, count) + sequences[spec.layout].overhead(gpu)
            for spec, count in workers.items()
        }
        best, losers = fastest(seconds)
        sequence, schedule = sequences[best.layout], best_schedule(best, self.sizes, workers[best])
        if is_split:
            self._in_chunks(sequence, best, schedule, chunk, out)
        else:
            product = self._product(best, sequence.matrices, self.sizes[2], schedule)
            sequence.launches += [product, *sequence.write_backs]
        rejected = losers | rejected
        return sequence.plan((result,), best, rejected=rejected, seconds=seconds[best])

    def _bias_like(self, out: Matrix) -> Matrix | None:
        return rows_of(self.bias).with_axis(COLUMNS, out.shape[COLUMNS], 0) if self.bias else None

    def _without_product(self, out: Matrix) -> LaunchSequence:
        sequence, bias = LaunchSequence(), self._bias_like(out)
        if all(out.shape):
            sequence.launches.append(Copy(bias, out) if bias else Finish(Ports({}, {"out": out})))
        return sequence

    def _chunk(self, spec: KernelSpec, gpu: Gpu, options: Options) -> int:
        """The most of K for one launch. Only half of it is summed, and FP8 is never split."""
        m, n, k = self.sizes
        sums = Sums(1, m, 1 if options.batch_invariant else n, ceil_div(k, 2), self.out_dtype)
        return 2 * longest_chain(spec, sums, gpu) if spec.operand.bits > 8 else k

    def _in_chunks(
        self, sequence: "_Sequence", spec: KernelSpec, schedule: Schedule, chunk: int, out: Matrix
    ) -> None:
        (m, n, k), form = self.sizes, FORMATS[spec.operand.bytes]
        count = ceil_div(k, chunk)
        terms = sequence.allocate("terms", spec.accumulator, (count, m, n))
        for index, (start, size) in enumerate(spans(k, chunk)):
            windows = {
                "values": (COLUMNS, start // 2, form.columns(size)),
                "meta": (ROWS, start // form.block_k, ceil_div(size, form.block_k)),
                "b": (ROWS, start, size),
            }
            part = {x: matrix.window(*windows[x]) for x, matrix in sequence.matrices.items()}
            part["out"] = terms.window(BATCH, index, 1)
            sequence.launches.append(self._product(spec, part, size, schedule))
        # The bias has a value for each row, so the finish takes it as `c`.
        inputs = {"c": bias} if (bias := self._bias_like(out)) else {}
        first = {"product": terms.window(BATCH, 0, 1)}
        ports = Ports(inputs, {"out": out})
        sequence.launches.append(Finish(ports, first, count, terms.strides[BATCH]))

    def _product(
        self, spec: KernelSpec, matrices: dict[str, Matrix], k: int, schedule: Schedule
    ) -> Step:
        m, n, _ = self.sizes
        writer = Writer(SparseArgs, m=m, n=n, k=k)
        for role, matrix in matrices.items():
            writer.matrices({role: matrix}, _major(role, spec.layout))
        writer.raster(schedule)
        return writer.step(spec.name)


class _Sequence(LaunchSequence):
    """Starts with the copies that kernels of one layout need. A split of K passes no `out`."""

    def __init__(self, call: SparseCall, layout: str, out: Matrix | None) -> None:
        super().__init__()
        self.matrices: dict[str, Matrix] = {}
        for role in ("values", "meta", "b", *(["bias"] if out and call.bias else [])):
            need = Need(_major(role, layout), 1 if role == "bias" else TMA_ALIGNMENT_BYTES)
            self.matrices[role] = self.readable(f"copy_{role}", rows_of(getattr(call, role)), need)
        if out:
            self.matrices["out"] = self.writable("copy_out", out, TMA_STORE)

    def leading_stride(self, length: int, dtype: DType) -> int:
        return round_up(length, dtype.tma_alignment)

    def overhead(self, gpu: Gpu) -> float:
        copies = [x for x in (*self.launches, *self.write_backs) if isinstance(x, Copy)]
        return sum(LAUNCH_SECONDS + copy.bytes_moved / gpu.bandwidth for copy in copies)


def _major(role: str, layout: str) -> str:
    return {"values": layout[0], "b": layout[1], "bias": "c"}.get(role, "r")
