"""Every way to run a task, with its estimated time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ..catalog.epilogues import OPERATIONS
from ..catalog.spec import KernelSpec
from .cost import elementwise_seconds, gemm_seconds
from .gpus import MIB, Gpu
from .interfaces import Interface, interface
from .launches import Gemm
from .matrices import ceil_div, round_up
from .problem import Options
from .routes import Route, padded_length
from .schedules import Schedule, Workload, schedules
from .sm80_cost import copies_that_fit, is_small_fp32_tile
from .tasks import Task

MAX_SPLIT_BYTES = 64 * MIB
# Chunks of K are multiples of this: aligned for any type, and long enough to fill a pipeline.
K_CHUNK_STEP = 256
# cuBLAS adds up small or thin FP32 products in a tree. Our sums must be this short to keep up.
LONGEST_FP32_SUM, THIN_SIDE = 768, 32
COUNTER_BYTES = 4


@dataclass(frozen=True)
class Choice:
    """What tells one candidate from another. Where the plan splits K, `sharers` counts chunks."""

    kernel: str
    schedule: Schedule


class PricedRoute(NamedTuple):
    route: Route
    # Of its GEMM launches, in order. There are several for a gate, a split or a huge problem.
    workloads: Sequence[Workload]
    # Of all its other launches.
    seconds: float


class Candidate(NamedTuple):
    seconds: float
    spec: KernelSpec
    route: Route
    schedules: Mapping[Workload, Schedule]
    k_chunks: int

    @property
    def choice(self) -> Choice:
        schedule = next(iter(self.schedules.values()))
        if self.k_chunks > 1:
            schedule = replace(schedule, sharers=self.k_chunks)
        return Choice(self.spec.name, schedule)


class Search:
    """Prices kernels for one task. Those with one interface share their routes."""

    def __init__(self, task: Task, gpu: Gpu, options: Options) -> None:
        self._task, self._gpu, self._options = task, gpu, options
        self._routes: dict[tuple[Interface, int | None], PricedRoute] = {}

    def candidates(self, spec: KernelSpec) -> Iterator[Candidate]:
        """One for each schedule of the first launch. Launches of other sizes take their best."""
        for k_chunk in self._k_chunks(spec):
            priced = self._route(interface(spec), k_chunk)
            first, *others = dict.fromkeys(priced.workloads)
            seconds, rest = priced.seconds, {}
            for work in others:
                price = partial(self._seconds, spec, work)
                best = min(self._schedules(spec, work), key=price, default=None)
                if best is None:
                    break
                rest[work] = best
                seconds += priced.workloads.count(work) * price(best)
            else:
                k_chunks = ceil_div(self._task.k, k_chunk) if k_chunk else 1
                launches = priced.workloads.count(first)
                for schedule in self._schedules(spec, first):
                    total = seconds + launches * self._seconds(spec, first, schedule)
                    yield Candidate(total, spec, priced.route, {first: schedule, **rest}, k_chunks)

    def overhead(self, spec: KernelSpec) -> float:
        """The seconds of the copies and the finish that this kernel needs."""
        return self._route(interface(spec), None).seconds

    def _schedules(self, spec: KernelSpec, work: Workload) -> Iterator[Schedule]:
        return schedules(spec, work, self._gpu, self._options)

    def _seconds(self, spec: KernelSpec, work: Workload, schedule: Schedule) -> float:
        seconds = gemm_seconds(spec, work, schedule, self._gpu)
        if schedule.counter_words:
            seconds += elementwise_seconds(schedule.counter_words * COUNTER_BYTES, self._gpu)
        return seconds

    def _route(self, kernel: Interface, k_chunk: int | None) -> PricedRoute:
        priced = self._routes.get((kernel, k_chunk))
        if priced is None:
            route = Route(self._task, kernel, k_chunk)
            workloads = [each.workload for each in route.launches if isinstance(each, Gemm)]
            moved = [each.bytes_moved for each in route.launches if not isinstance(each, Gemm)]
            seconds = sum(elementwise_seconds(size, self._gpu) for size in moved)
            priced = self._routes[kernel, k_chunk] = PricedRoute(route, workloads, seconds)
        return priced

    def _k_chunks(self, spec: KernelSpec) -> list[int | None]:
        """Lengths of K that fill the GPU once or twice, for kernels that cannot split it.

        None is all of K.
        """
        task, dtype = self._task, spec.accumulator
        if spec.family == "dsl" or spec.dtype_out != dtype.name or self._options.batch_invariant:
            return [None]
        batch, m, n = task.shape
        if task.scaling or task.grouping:
            return [None]
        # The chunks of a batch are launches in turn, and so fill the GPU no better.
        fitting = copies_that_fit(spec, m, n, self._gpu) if batch == 1 else 0
        least = 1
        if is_small_fp32_tile(spec) and (fitting or min(m, n) <= THIN_SIDE):
            least = ceil_div(task.k, LONGEST_FP32_SUM)
        wanted = (1, fitting, 2 * fitting) if fitting > 1 else (1,)
        products = OPERATIONS[task.problem.operation].products
        term_bytes = products * batch * m * padded_length(n, dtype) * dtype.bytes
        most = (MAX_SPLIT_BYTES - 1) // term_bytes
        counts = {max(1, min(max(count, least), most)) for count in wanted}
        chunks = {round_up(ceil_div(task.k, count), K_CHUNK_STEP) for count in counts}
        # One length for each number of chunks, since that number names the choice.
        by_count = {ceil_div(task.k, chunk): chunk for chunk in sorted(chunks, reverse=True)}
        return [chunk if count > 1 else None for count, chunk in by_count.items()]
