"""A sparse product takes one kernel, and a copy of each matrix that TMA cannot reach.

A long sum takes a launch for each chunk of K, and a finish that adds their FP32 terms.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ...catalog.abi import SparseArgs
from ...catalog.dtypes import DTYPES
from ...catalog.sparse.format import FORMATS
from ...catalog.sparse.rules import OP
from ...catalog.spec import KernelSpec
from ..gemm.encoding import Writer, copy_steps, finish_step, overlaps_launches
from ..gemm.launches import Copy, Finish, Ports
from ..gemm.long_sums import DRIFTS, Sums, longest_chain
from ..gemm.requirements import MAX_EXTENT, TMA_STORE
from ..gpus import Gpu
from ..matrices import BATCH, COLUMNS, ROWS, Matrix, Need, as_matrix, ceil_div, round_up
from ..plan import Buffer, Plan, PlanError, Step
from ..problem import Options
from ..schedules import Schedule
from ..standalone import Standalone
from ..support import fastest
from ..views import TMA_ALIGNMENT_BYTES, View, packed_strides
from .call import SparseCall
from .cost import LAUNCH_SECONDS, best_schedule, kernel_seconds
from .support import able, admit


class SparseProduct(SparseCall, Standalone):
    def plan(self, specs: Sequence[KernelSpec], gpu: Gpu, options: Options) -> Plan:
        shape, overlap = self.sizes[:2], overlaps_launches(gpu, options)
        result = Buffer("result_out", self.out_dtype, shape, packed_strides(shape))
        if not all(self.sizes):
            steps = self._without_product(_matrix(result), overlap) if all(shape) else ()
            return Plan((result,), (), tuple(steps))
        if max(self.sizes) >= MAX_EXTENT:
            raise PlanError(
                f"{OP}: M, N and K must be below {MAX_EXTENT}, not {self.sizes}; make smaller calls"
            )

        admitted, rejected = admit(self, specs, gpu, options)
        chunk = self._chunk(admitted[0], gpu, options)
        wide = replace(self, out_dtype=DTYPES["f32"])
        writing = able(wide, specs, gpu, options) if chunk < self.sizes[2] else []
        if is_split := bool(writing):
            rejected |= {spec.name: DRIFTS for spec in admitted}
            for spec in (admitted := writing):
                del rejected[spec.name]
        routes = {x: self._route(x, result, is_split) for x in {spec.layout for spec in admitted}}
        workers = {spec: gpu.workers(spec.cluster_size, options.sm_margin) for spec in admitted}
        seconds = {
            spec: kernel_seconds(spec, self.sizes, workers[spec]) + routes[spec.layout].seconds(gpu)
            for spec in admitted
        }
        best, losers = fastest(seconds)
        route = routes[best.layout]
        schedule = best_schedule(best, self.sizes, workers[best])
        if is_split:
            products = list(self._in_chunks(best, route, schedule, chunk, _matrix(result), overlap))
        else:
            products = [self._product(best, route.matrices, self.sizes[2], schedule)]
        return Plan(
            results=(result,),
            workspace=tuple(route.workspace),
            steps=(*_steps(route.before, overlap), *products, *_steps(route.after, overlap)),
            spec=best,
            copies=tuple(copy.source.buffer for copy in route.before),
            rejected=losers | rejected,
            seconds=seconds[best],
        )

    def _without_product(self, out: Matrix, overlap: bool) -> Iterator[Step]:
        if self.bias is None:
            yield finish_step(Finish(Ports({}, {"out": out})), overlap)
        else:
            repeated = _matrix(self.bias).with_axis(COLUMNS, out.shape[COLUMNS], 0)
            yield from copy_steps(Copy(repeated, out), overlap)

    def _chunk(self, spec: KernelSpec, gpu: Gpu, options: Options) -> int:
        """Of K, of which the tensor cores add half. FP8 is split only by promoting its sums."""
        m, n, k = self.sizes
        sums = Sums(1, m, 1 if options.batch_invariant else n, ceil_div(k, 2), self.out_dtype)
        return 2 * longest_chain(spec, sums, gpu) if spec.operand.bits > 8 else k

    def _route(self, layout: str, result: Buffer, is_split: bool) -> "_Route":
        route = _Route()
        route.read("values", _matrix(self.values), Need(layout[0], TMA_ALIGNMENT_BYTES))
        route.read("meta", _matrix(self.meta), Need("r", TMA_ALIGNMENT_BYTES))
        route.read("b", _matrix(self.b), Need(layout[1], TMA_ALIGNMENT_BYTES))
        if is_split:
            return route
        if self.bias:
            route.read("bias", _matrix(self.bias), Need("c"))
        route.write("out", _matrix(result), TMA_STORE)
        return route

    def _in_chunks(
        self,
        spec: KernelSpec,
        route: "_Route",
        schedule: Schedule,
        chunk: int,
        out: Matrix,
        overlap: bool,
    ) -> Iterator[Step]:
        (m, n, k), form = self.sizes, FORMATS[spec.operand.bytes]
        count = ceil_div(k, chunk)
        shape = (count, m, round_up(n, spec.accumulator.tma_alignment))
        route.workspace.append(
            room := Buffer("terms", spec.accumulator, shape, packed_strides(shape))
        )
        terms = as_matrix(room.view, *zip(shape)).window(COLUMNS, 0, n)
        for index, start in enumerate(range(0, k, chunk)):
            size = min(chunk, k - start)
            windows = {
                "values": (COLUMNS, start // 2, form.columns(size)),
                "meta": (ROWS, start // form.block_k, ceil_div(size, form.block_k)),
                "b": (ROWS, start, size),
            }
            part = {
                x: (all_k.window(*windows[x]), major)
                for x, (all_k, major) in route.matrices.items()
            }
            part["out"] = terms.window(BATCH, index, 1), "r"
            yield self._product(spec, part, size, schedule)
        # The bias has a value for each row, as only `c` may.
        inputs = {"c": _matrix(self.bias).with_axis(COLUMNS, n, 0)} if self.bias else {}
        first = {"product": terms.window(BATCH, 0, 1)}
        total = Finish(Ports(inputs, {"out": out}), first, count, terms.strides[BATCH])
        yield finish_step(total, overlap)

    def _product(
        self, spec: KernelSpec, matrices: dict[str, tuple[Matrix, str]], k: int, schedule: Schedule
    ) -> Step:
        m, n, _ = self.sizes
        writer = Writer(SparseArgs, dependent_launch=False, m=m, n=n, k=k)
        for role, (matrix, major) in matrices.items():
            writer.place(getattr(writer.arguments, role), matrix, major)
        part = writer.arguments.schedule
        part.workers, part.along_m, part.group = (
            schedule.workers,
            schedule.along_m,
            schedule.swizzle,
        )
        return writer.step(spec.name)


@dataclass
class _Route:
    """The matrices that a kernel gets, each with its layout letter, and the copies round it."""

    matrices: dict[str, tuple[Matrix, str]] = field(default_factory=dict)
    workspace: list[Buffer] = field(default_factory=list)
    before: list[Copy] = field(default_factory=list)
    after: list[Copy] = field(default_factory=list)

    def read(self, role: str, matrix: Matrix, need: Need) -> None:
        if (given := self._give(role, matrix, need)) is not matrix:
            self.before.append(Copy(matrix, given))

    def write(self, role: str, matrix: Matrix, need: Need) -> None:
        if (given := self._give(role, matrix, need)) is not matrix:
            self.after.append(Copy(given, matrix))

    def seconds(self, gpu: Gpu) -> float:
        copies = (*self.before, *self.after)
        return sum(LAUNCH_SECONDS + copy.bytes_moved / gpu.bandwidth for copy in copies)

    def _give(self, role: str, matrix: Matrix, need: Need) -> Matrix:
        major = need.major or "r"
        if not need.accepts(matrix):
            upright = matrix if major == "r" else matrix.transposed()
            rows, length = upright.shape[ROWS:]
            shape = (rows, round_up(length, matrix.dtype.tma_alignment))
            self.workspace.append(
                Buffer(f"copy_{role}", matrix.dtype, shape, packed_strides(shape))
            )
            upright = _matrix(replace(self.workspace[-1], shape=(rows, length)))
            matrix = upright if major == "r" else upright.transposed()
        self.matrices[role] = matrix, major
        return matrix


def _matrix(x: View | Buffer) -> Matrix:
    """With a row for each index of the first axis."""
    view = x.view if isinstance(x, Buffer) else x
    return as_matrix(view, (), view.shape[:1], view.shape[1:])


def _steps(copies: Sequence[Copy], overlap: bool) -> Iterator[Step]:
    return (step for copy in copies for step in copy_steps(copy, overlap))
