"""Every way to run a matmul, with its estimated time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ...catalog.spec import KernelSpec
from ..cost.model import elementwise_seconds, gemm_seconds
from ..gpus import Gpu
from ..matrices import ceil_div
from ..problem import Options
from ..schedules import Schedule, Workload, schedules
from .chunking import chain_limit, chunkings
from .launches import Gemm
from .matmul import Matmul
from .requirements import Requirements, requirements
from .sequence import Chunks, GemmSequence

COUNTER_BYTES = 4


@dataclass(frozen=True)
class Choice:
    """What tells one candidate from another.

    Where the plan splits K, the schedule's `stream_k_workers` counts the chunks.
    """

    kernel: str
    schedule: Schedule


class PricedSequence(NamedTuple):
    sequence: GemmSequence
    # The workloads of its GEMM launches, in order. There are several for a gate, a split or a huge
    # problem.
    workloads: Sequence[Workload]
    # The time of all its other launches.
    seconds: float


class Candidate(NamedTuple):
    seconds: float
    spec: KernelSpec
    sequence: GemmSequence
    schedules: Mapping[Workload, Schedule]
    k_chunks: int

    @property
    def choice(self) -> Choice:
        schedule = next(iter(self.schedules.values()))
        if self.k_chunks > 1:
            schedule = replace(schedule, stream_k_workers=self.k_chunks)
        return Choice(self.spec.name, schedule)


def launch_seconds(spec: KernelSpec, work: Workload, schedule: Schedule, gpu: Gpu) -> float:
    """Of one GEMM, with the kernel that clears its stream-K counters."""
    seconds = gemm_seconds(spec, work, schedule, gpu)
    if schedule.counter_words:
        seconds += elementwise_seconds(schedule.counter_words * COUNTER_BYTES, gpu)
    return seconds


class Search:
    """Prices kernels for one matmul. Those with the same requirements share their sequences."""

    def __init__(self, matmul: Matmul, gpu: Gpu, options: Options, may_drift: bool = False) -> None:
        self._matmul, self._gpu, self._options, self._may_drift = matmul, gpu, options, may_drift
        self._sequences: dict[tuple[Requirements, Chunks | None], PricedSequence] = {}
        self._limits: dict[object, int] = {}

    def longest(self, spec: KernelSpec) -> int:
        """The most of K that one of the kernel's accumulators may sum."""
        # All that the limit depends on, of the kernels that one matmul admits.
        kind = (spec.dtype_a, spec.fast_accum) if spec.uses_tma else spec
        limit = self._limits.get(kind)
        if limit is None:
            matmul = self._matmul
            limit = (
                matmul.k if self._may_drift else chain_limit(spec, matmul, self._gpu, self._options)
            )
            self._limits[kind] = limit
        return limit

    def candidates(self, spec: KernelSpec) -> Iterator[Candidate]:
        """One for each schedule of the first launch. Launches of other sizes take their best."""
        longest = self.longest(spec)
        for chunks in chunkings(spec, self._matmul, self._gpu, self._options, longest):
            priced = self._sequence(requirements(spec), chunks)
            first, *others = dict.fromkeys(priced.workloads)
            seconds, rest = priced.seconds, {}
            for work in others:
                price = partial(launch_seconds, spec, work, gpu=self._gpu)
                best = min(self._schedules(spec, work, longest), key=price, default=None)
                if best is None:
                    break
                rest[work] = best
                seconds += priced.workloads.count(work) * price(best)
            else:
                k_chunks = ceil_div(self._matmul.k, chunks.length) if chunks else 1
                launches = priced.workloads.count(first)
                for schedule in self._schedules(spec, first, longest):
                    total = seconds + launches * launch_seconds(spec, first, schedule, self._gpu)
                    yield Candidate(
                        total, spec, priced.sequence, {first: schedule, **rest}, k_chunks
                    )

    def overhead(self, spec: KernelSpec) -> float:
        """The seconds of the copies and the finish that this kernel needs."""
        return self._sequence(requirements(spec), None).seconds

    def _schedules(self, spec: KernelSpec, work: Workload, longest: int) -> Iterator[Schedule]:
        return schedules(spec, work, self._gpu, self._options, longest)

    def _sequence(self, kernel: Requirements, chunks: Chunks | None) -> PricedSequence:
        priced = self._sequences.get((kernel, chunks))
        if priced is None:
            sequence = GemmSequence(self._matmul, kernel, chunks)
            workloads = [each.workload for each in sequence.launches if isinstance(each, Gemm)]
            seconds = sequence.overhead(self._gpu)
            priced = self._sequences[kernel, chunks] = PricedSequence(sequence, workloads, seconds)
        return priced
