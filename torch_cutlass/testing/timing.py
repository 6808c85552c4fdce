"""Times GPU work as a model meets it: with a cold L2, and without the host in the way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import ceil
from statistics import median

import torch
from torch import Tensor

from .operands import copied

Contender = Callable[..., object]

ROUNDS = 8
# How long one contender runs in one round, and the least that one graph should run.
TURN_SECONDS = 0.008
GRAPH_SECONDS = 0.001
L2_MULTIPLE = 3
# Bounds the graph of a problem so small that its launch costs more than its memory traffic.
MAX_COPIES = 256


def turns(contenders: int, rounds: int) -> Iterator[int]:
    """Who runs next. The order rotates, as a GPU's clock depends on what it has just run."""
    for first in range(rounds):
        yield from ((first + step) % contenders for step in range(contenders))


def operand_copies(operands: Sequence[Tensor], l2_bytes: int) -> list[Sequence[Tensor]]:
    """Enough sets of operands that each has left the L2 when its turn comes again."""
    count = min(MAX_COPIES, ceil(L2_MULTIPLE * l2_bytes / sum(t.nbytes for t in operands)))
    return [operands, *([copied(x, x.device) for x in operands] for _ in range(count - 1))]


@dataclass(frozen=True)
class Graph:
    """Calls of one contender, which go through all the copies a whole number of times."""

    replay: Callable[[], object]
    calls: int
    seconds: float


class Timer:
    """Compares contenders on one set of operands, by interleaved replays of CUDA graphs."""

    def __init__(self, operands: Sequence[Tensor], graph_seconds: float = GRAPH_SECONDS) -> None:
        self.graph_seconds = graph_seconds
        device = operands[0].device
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        self.copies = operand_copies(operands, l2_bytes)
        self.stream = _side_stream(device)
        # No result outlives its call, so the graphs can share their memory.
        self.pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize(device)

    def capture(self, contender: Contender) -> Graph:
        """Records calls of `contender(*operands)`."""
        with torch.cuda.stream(self.stream):
            # The first call plans, compiles and loads; the second gives a rough time.
            contender(*self.copies[0])
            rough = _Stopwatch(lambda: contender(*self.copies[0])).seconds()
            graph = self.record(contender, rough)
            # The first replay also uploads the graph.
            graph.replay()
            return replace(graph, seconds=_Stopwatch(graph.replay).seconds())

    def record(self, contender: Contender, seconds: float) -> Graph:
        """For a contender that has run before, and takes about so long."""
        calls = self.copies * ceil(self.graph_seconds / (seconds * len(self.copies)))
        with torch.cuda.stream(self.stream):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(self.pool)
            try:
                for operands in calls:
                    contender(*operands)
            finally:
                graph.capture_end()
        return Graph(graph.replay, len(calls), seconds * len(calls))

    def seconds_per_call(
        self, graphs: Sequence[Graph], rounds: int = ROUNDS, turn_seconds: float = TURN_SECONDS
    ) -> list[float]:
        """Each graph's median."""
        order = list(turns(len(graphs), 1 + rounds))
        times = self.seconds_in_turn([graphs[index] for index in order], turn_seconds)
        samples: list[list[float]] = [[] for _ in graphs]
        # The first round only warms the GPU up.
        for index, seconds in list(zip(order, times, strict=True))[len(graphs) :]:
            samples[index].append(seconds)
        return [median(each) for each in samples]

    def seconds_in_turn(self, graphs: Sequence[Graph], turn_seconds: float) -> list[float]:
        """For a call of each. Nothing waits until all is queued, so the GPU never idles."""
        with torch.cuda.stream(self.stream):
            queued = [_Stopwatch(x.replay, max(1, round(turn_seconds / x.seconds))) for x in graphs]
        return [each.seconds() / x.calls for each, x in zip(queued, graphs, strict=True)]


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Capture needs one, and cuBLAS keeps a workspace for each that it has seen."""
    return torch.cuda.Stream(device)


class _Stopwatch:
    """Queues `work` between two events."""

    def __init__(self, work: Callable[[], object], times: int = 1) -> None:
        self.start, self.end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.times = times
        self.start.record()
        for _ in range(times):
            work()
        self.end.record()

    def seconds(self) -> float:
        self.end.synchronize()
        return float(self.start.elapsed_time(self.end)) / 1e3 / self.times
