"""Every way to run a matmul, with its estimated time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import chain, repeat
from math import prod
from typing import NamedTuple

from ...catalog.epilogues.graph import PAIRS
from ...catalog.spec import KernelSpec
from ..cost.model import elementwise_seconds, gemm_seconds, least_seconds
from ..gpus import Gpu
from ..matrices import ceil_div, round_up
from ..problem import Options
from ..schedules import Schedule, Split, Workload, schedules
from .chunking import RULES, UNSPLIT, chain_limit, chunkings
from .long_sums import CHAIN_STEP
from .matmul import Matmul
from .requirements import Requirements, requirements
from .sequence import Chunks, GemmSequence

COUNTER_BYTES = 4


@dataclass(frozen=True)
class Config:
    """What tells one candidate from another.

    Where the plan splits K, the schedule's `stream_k_workers` counts the chunks.
    """

    kernel: str
    schedule: Schedule


class Tactic(NamedTuple):
    """A candidate without its sizes."""

    spec: KernelSpec
    chunking: str
    # For each workload, in order.
    splits: tuple[Split, ...]


class Candidate(NamedTuple):
    seconds: float
    spec: KernelSpec
    sequence: GemmSequence
    schedules: Mapping[Workload, Schedule]
    k_chunks: int

    @property
    def config(self) -> Config:
        schedule = next(iter(self.schedules.values()))
        if self.k_chunks > 1:
            schedule = replace(schedule, stream_k_workers=self.k_chunks)
        return Config(self.spec.name, schedule)

    @property
    def tactic(self) -> Tactic:
        chunks = self.sequence.chunks
        splits = tuple(Split.of(self.spec, *each) for each in self.schedules.items())
        return Tactic(self.spec, chunks.rule if chunks else UNSPLIT, splits)


def launch_seconds(spec: KernelSpec, work: Workload, schedule: Schedule, gpu: Gpu) -> float:
    """Of one GEMM, with the kernel that clears its stream-K counters."""
    seconds = gemm_seconds(spec, work, schedule, gpu)
    if schedule.counter_words:
        seconds += elementwise_seconds(schedule.counter_words * COUNTER_BYTES, gpu)
    return seconds


def arithmetic_of(spec: KernelSpec) -> object:
    """All that the limit on a sum depends on, among the kernels that one matmul admits."""
    return (spec.dtype_a, spec.fast_accum) if spec.uses_tma else spec


class Search:
    """Prices kernels for one matmul. Those with the same requirements share their sequences."""

    def __init__(self, matmul: Matmul, gpu: Gpu, options: Options, may_drift: bool = False) -> None:
        self._matmul, self._gpu, self._options, self._may_drift = matmul, gpu, options, may_drift
        self._sequence = cache(partial(GemmSequence, matmul))
        self._overhead = cache(partial(GemmSequence.overhead, gpu=gpu))
        self._least_overhead = cache(self._least_overhead_of)
        self._limits: dict[object, int] = {}

    def longest(self, spec: KernelSpec) -> int:
        """The most of K that one of the kernel's accumulators may sum."""
        kind = arithmetic_of(spec)
        if not (self._may_drift or kind in self._limits):
            self._limits[kind] = chain_limit(spec, self._matmul, self._gpu, self._options)
        return self._limits.get(kind, self._matmul.k)

    def parts(self, spec: KernelSpec) -> int:
        """The fewest parts of K that are short enough."""
        return ceil_div(self._matmul.k, self.longest(spec))

    def require_parts(self, spec: KernelSpec, parts: int) -> None:
        """In place of the limit that the matmul's own sizes set, for all kernels that add alike."""
        k = self._matmul.k
        self._limits[arithmetic_of(spec)] = min(k, round_up(ceil_div(k, parts), CHAIN_STEP))

    def drifts(self, spec: KernelSpec) -> bool:
        return self.longest(spec) < self._matmul.k

    def bind(self, tactic: Tactic) -> Candidate | None:
        """Unpriced. Where these sizes rule out a part of the tactic, the nearest part stands in."""
        spec, gpu, options = tactic.spec, self._gpu, self._options
        longest = self.longest(spec)
        for rule in dict.fromkeys((tactic.chunking, *RULES)):
            for chunks in chunkings(spec, self._matmul, gpu, options, longest, (rule,)):
                sequence, found = GemmSequence(self._matmul, requirements(spec), chunks), {}
                splits = chain(tactic.splits, repeat(Split()))
                for work, split in zip(sequence.workloads, splits, strict=False):
                    allowed = partial(schedules, spec, work, gpu, options, longest)
                    if not (
                        schedule := next(chain.from_iterable(map(allowed, split.nearest())), None)
                    ):
                        break
                    found[work] = schedule
                else:
                    return Candidate(0, spec, sequence, found, self._count(chunks))
        return None

    def priced(self, candidate: Candidate) -> Candidate:
        _, spec, sequence, found, _ = candidate
        launches = (
            count * launch_seconds(spec, work, found[work], self._gpu)
            for work, count in sequence.workloads.items()
        )
        return candidate._replace(seconds=self._overhead(sequence) + sum(launches))

    def _least_overhead_of(self, kernel: Requirements) -> float:
        """The copies of operands and the finish that can be told without making the sequence."""
        matmul, problem = self._matmul, self._matmul.problem
        copied = [x for role, x in matmul.operands.items() if not kernel.need(role).accepts(x)]
        # A broadcast mode is copied once.
        sizes = [
            2 * x.dtype.bytes * prod(size for i, size in enumerate(x.shape) if not x.repeats(i))
            for x in copied
        ]
        if kernel.epilogue != problem.epilogue or (problem.activation and not kernel.fuses_all):
            sizes.append(2 * prod(matmul.shape) * self._whole.epilogue_bytes)
        return sum(elementwise_seconds(size, self._gpu) for size in sizes)

    @cached_property
    def _whole(self) -> Workload:
        matmul, grouping = self._matmul, self._matmul.grouping
        written = min((each.dtype.bytes for each in matmul.outputs.values()), default=0)
        is_halved = any(port.kind == PAIRS for port in matmul.problem.epilogue.outputs)
        groups = grouping.count if grouping else 0
        batch, m, n = matmul.shape
        return Workload(batch, m, n, matmul.k, written * (not is_halved), groups=groups)

    def _count(self, chunks: Chunks | None) -> int:
        return ceil_div(self._matmul.k, chunks.length) if chunks else 1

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
                k_chunks = self._count(chunks)
                for schedule in schedules(spec, first, gpu, options, longest):
                    total = seconds + launches * launch_seconds(spec, first, schedule, gpu)
                    yield Candidate(total, spec, sequence, {first: schedule, **rest}, k_chunks)

    def is_direct(self, spec: KernelSpec) -> bool:
        """Whether the kernel needs no copy and no finish."""
        return not (self._least_overhead(requirements(spec)) or self.overhead(spec))

    def floors(self, specs: Sequence[KernelSpec]) -> list[float]:
        """For kernels with equal requirements: fewer seconds than any of their candidates takes."""
        launches = (len(self._matmul.operands) - 1) // specs[0].epilogue.products
        overhead, whole = self._least_overhead(requirements(specs[0])), self._whole
        return [launches * least_seconds(spec, whole, self._gpu) + overhead for spec in specs]

    def overhead(self, spec: KernelSpec) -> float:
        """The seconds of the copies and the finish that this kernel needs."""
        if spec.schedule == "small":  # It can win even so, so it must always be priced.
            return 0
        return self._overhead(self._sequence(requirements(spec), None))
