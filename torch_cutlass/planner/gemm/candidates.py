"""Every way to run a matmul, with its estimated time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from ...catalog.spec import KernelSpec
from ..cost.model import elementwise_seconds, gemm_seconds
from ..gpus import Gpu
from ..matrices import ceil_div
from ..problem import Options
from ..schedules import Schedule, Workload, schedules
from .chunking import chain_limit, chunkings
from .matmul import Matmul
from .requirements import requirements
from .sequence import GemmSequence

COUNTER_BYTES = 4


@dataclass(frozen=True)
class Config:
    """What tells one candidate from another.

    Where the plan splits K, the schedule's `stream_k_workers` counts the chunks.
    """

    kernel: str
    schedule: Schedule


class Candidate(NamedTuple):
    seconds: float
    spec: KernelSpec
    sequence: GemmSequence
    schedules: Mapping[Workload, Schedule]
    k_chunks: int

    @property
    def choice(self) -> Config:
        schedule = next(iter(self.schedules.values()))
        if self.k_chunks > 1:
            schedule = replace(schedule, stream_k_workers=self.k_chunks)
        return Config(self.spec.name, schedule)


def launch_seconds(spec: KernelSpec, work: Workload, schedule: Schedule, gpu: Gpu) -> float:
    """Of one GEMM, with the kernel that clears its stream-K counters."""
    seconds = gemm_seconds(spec, work, schedule, gpu)
    if schedule.counter_words:
        seconds += elementwise_seconds(schedule.counter_words * COUNTER_BYTES, gpu)
    return seconds


class Search:
    """Prices kernels for one matmul. Those with the same requirements share their sequences."""

    def __init__(self, matmul: Matmul, gpu: Gpu, options: Options, may_drift: bool) -> None:
        self._matmul, self._gpu, self._options, self._may_drift = matmul, gpu, options, may_drift
        self._sequence = cache(partial(GemmSequence, matmul))
        self._overhead = cache(partial(GemmSequence.overhead, gpu=gpu))
        self._limits: dict[object, int] = {}

    def longest(self, spec: KernelSpec) -> int:
        """The most of K that one of the kernel's accumulators may sum."""
        # All that the limit depends on, of the kernels that one matmul admits.
        kind = (spec.dtype_a, spec.fast_accum) if spec.uses_tma else spec
        if not (self._may_drift or kind in self._limits):
            self._limits[kind] = chain_limit(spec, self._matmul, self._gpu, self._options)
        return self._limits.get(kind, self._matmul.k)

    def candidates(self, spec: KernelSpec) -> Iterator[Candidate]:
        """One for each schedule of the first launch. Launches of other sizes take their best."""
        gpu, options, longest = self._gpu, self._options, self.longest(spec)
        for chunks in chunkings(spec, self._matmul, gpu, options, longest):
            sequence = self._sequence(requirements(spec), chunks)
            (first, launches), *others = sequence.workloads.items()
            seconds, rest = self._overhead(sequence), {}
            for work, count in others:
                price = partial(launch_seconds, spec, work, gpu=gpu)
                best = min(schedules(spec, work, gpu, options, longest), key=price, default=None)
                if best is None:
                    break
                rest[work] = best
                seconds += count * price(best)
            else:
                k_chunks = ceil_div(self._matmul.k, chunks.length) if chunks else 1
                for schedule in schedules(spec, first, gpu, options, longest):
                    total = seconds + launches * launch_seconds(spec, first, schedule, gpu)
                    yield Candidate(total, spec, sequence, {first: schedule, **rest}, k_chunks)

    def overhead(self, spec: KernelSpec) -> float:
        """The seconds of the copies and the finish that this kernel needs."""
        return self._overhead(self._sequence(requirements(spec), None))
