"""Times a call's candidates. It launches their plans itself, as planning each anew is slower."""

import ctypes
import json
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_cutlass.planner.cost.model import gemm_seconds
from torch_cutlass.planner.gemm.candidates import Candidate
from torch_cutlass.planner.gpus import Gpu
from torch_cutlass.planner.plan import Plan
from torch_cutlass.planner.planning import ranked_candidates
from torch_cutlass.planner.problem import Problem
from torch_cutlass.planner.schedules import Schedule, Workload
from torch_cutlass.runtime import packs
from torch_cutlass.runtime.dispatch import record_plans
from torch_cutlass.runtime.launcher import installed_launcher
from torch_cutlass.testing.timing import Graph, Timer

from .problems import Call

GRAPH_SECONDS = 0.0003
HEAT_ROUNDS, FINAL_ROUNDS, FINALISTS = 6, 7, 3
# So that a kernel which the estimates underrate is timed too.
MOST_OF_A_KERNEL = 2
# Of the largest element: two units in bf16's last place.
AGREEMENT = 2**-6
ENTRY = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)


class Timing(NamedTuple):
    kernel: str
    # Of its first GEMM.
    work: Workload
    schedule: Schedule
    # The estimate for all its other launches.
    other_seconds: float
    seconds: float


@dataclass(frozen=True)
class Sample:
    gpu: Gpu
    # The planner's pick is the first.
    timings: Sequence[Timing]
    # The pick's time over the best's. The fastest few are timed again for this, since the least
    # of many noisy times is too low.
    slowdown: float
    torch_seconds: float | None = None

    def to_json(self) -> str:
        timings = [(x, astuple(y), astuple(z), *rest) for x, y, z, *rest in self.timings]
        return json.dumps([astuple(self.gpu), timings, self.slowdown, self.torch_seconds])

    @classmethod
    def from_json(cls, line: str) -> "Sample":
        gpu, rows, *rest = json.loads(line)
        timings = [Timing(x, Workload(*y), Schedule(*z), *others) for x, y, z, *others in rows]
        return cls(Gpu(*gpu), timings, *rest)


def read_samples(paths: Sequence[Path]) -> list[Sample]:
    return [Sample.from_json(line) for path in paths for line in path.read_text().splitlines()]


class PlanRunner:
    """Takes the call's tensors, in order."""

    def __init__(self, plan: Plan, arguments: dict[str, Any], names: Sequence[str]) -> None:
        self._plan, self._arguments, self._names = plan, arguments, names
        self._entries = [ENTRY(installed_launcher().entry(x).value or 0) for x in plan.steps]

    def __call__(self, *tensors: Tensor) -> Tensor:
        named, device = dict(zip(self._names, tensors, strict=True)), tensors[0].device
        for x in self._plan.results + self._plan.workspace:
            dtype = getattr(torch, x.dtype.torch_name)
            named[x.name] = torch.empty_strided(x.shape, x.strides, dtype=dtype, device=device)
        stream = torch.cuda.current_stream(device).cuda_stream
        for step, entry in zip(self._plan.steps, self._entries, strict=True):
            struct = type(step.arguments).from_buffer_copy(step.arguments)
            struct.header.device, struct.header.stream = device.index, stream
            for position, source in step.relocations:
                if source in named:
                    ctypes.c_uint64.from_buffer(struct, position).value += named[source].data_ptr()
                else:
                    ctypes.c_double.from_buffer(struct, position).value = self._arguments[source]
            if status := entry(ctypes.addressof(struct)):
                raise RuntimeError(f"{step.entry} was not launched: status {status}")
        return named[self._plan.results[0].name]


def _varied(ranked: Iterator[tuple[Candidate, Any]]) -> Iterator[tuple[Candidate, Any]]:
    counts = Counter[str]()
    for each in ranked:
        counts[name := each[0].spec.name] += 1
        if counts[name] <= MOST_OF_A_KERNEL:
            yield each


def measure(call: Call, most: int) -> Sample:
    tensors = {name: x for name, x in call.arguments.items() if isinstance(x, Tensor)}
    with record_plans() as records:
        expected = getattr(torch.ops.cutlass, call.op).default(**call.arguments)
    ((_, problem, _, options, gpu, arguments),) = records
    assert isinstance(problem, Problem)
    if call.dense:
        # In 16 bits cuBLAS may round the parts of a split K, and is then the one that is off.
        expected = torch.mm(*(x.float() for x in call.dense))
    ranked = ranked_candidates(problem, packs.kernels(), gpu, options)
    timer, graphs, timed, errors = Timer([*tensors.values()], GRAPH_SECONDS), [], [], []
    for candidate, encode in islice(_varied(ranked), most):
        run = PlanRunner(encode(), arguments, [*tensors])
        # The next result takes this one's memory, and must not find it right already.
        errors.append(run(*tensors.values()).sub_(expected).abs_().max())
        graphs.append(timer.record(run, candidate.seconds))
        timed.append(candidate)
    torch.cuda.synchronize()
    limit = AGREEMENT * expected.abs().max().item() * (4 if arguments.get("fast_accum") else 1)
    for candidate, error in zip(timed, torch.stack(errors).tolist(), strict=True):
        if not error <= limit:
            raise RuntimeError(f"{candidate.config} is wrong on {candidate.sequence.workloads}")
    if call.dense:
        theirs = timer if call.op == "gemm" else Timer(call.dense, GRAPH_SECONDS)
        graphs.append(theirs.capture(torch.mm))
    heat = _shuffled(timer, graphs, HEAT_ROUNDS)
    fastest = sorted(range(1, len(timed)), key=heat.__getitem__)[:FINALISTS]
    final = _shuffled(timer, [graphs[i] for i in (0, *fastest)], FINAL_ROUNDS)
    timings = [_timing(x, gpu, time) for x, time in zip(timed, heat, strict=False)]
    return Sample(gpu, timings, final[0] / min(final), heat[-1] if call.dense else None)


def _shuffled(timer: Timer, graphs: Sequence[Graph], rounds: int) -> list[float]:
    """Medians over rounds in random orders, since the power limit moves the clock in waves."""
    indices = range(len(graphs))
    order = [index for _ in range(rounds) for index in random.sample(indices, len(graphs))]
    times = timer.seconds_in_turn([*graphs, *(graphs[index] for index in order)], GRAPH_SECONDS)
    # The first of each only warms the GPU up.
    timed = list(zip(order, times[len(graphs) :], strict=True))
    return [median(time for owner, time in timed if owner == index) for index in indices]


def _timing(candidate: Candidate, gpu: Gpu, seconds: float) -> Timing:
    work, schedule = next(iter(candidate.schedules.items()))
    others = candidate.seconds - gemm_seconds(candidate.spec, work, schedule, gpu)
    return Timing(candidate.spec.name, work, schedule, others, seconds)
