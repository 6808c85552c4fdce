"""Measures the planner's candidates on random shapes, fits the cost model, and checks it.

python -m bench.costs measure fit.jsonl --seed 1 --shapes 400
python -m bench.costs fit fit.jsonl
python -m bench.costs measure held-out.jsonl --seed 2
python -m bench.costs check held-out.jsonl

With --quantized the products are scaled and mixed-width ones, and only their own costs are fitted.
"""

import json
import math
import random
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, astuple, dataclass
from itertools import islice
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import torch

from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.catalog.quantized import SCALE_BLOCK
from torch_cutlass.cli.parsing.console import (
    CommandError,
    Parser,
    current_gpu,
    positive_integer,
    run_command,
)
from torch_cutlass.cli.shapes import Shape
from torch_cutlass.cli.tune import capture_candidates, heat_and_final
from torch_cutlass.cli.tuning.workloads import Workload as Call
from torch_cutlass.cli.tuning.workloads import from_shapes
from torch_cutlass.planner.cost.counts import Counts, count_work
from torch_cutlass.planner.cost.model import (
    COSTS,
    QUANTIZED_COSTS,
    QUANTIZED_DECODE_COSTS,
    elementwise_seconds,
)
from torch_cutlass.planner.gemm.expansion import MOST_PACKED_ROWS
from torch_cutlass.planner.gpus import Gpu
from torch_cutlass.planner.matrices import LINE_BYTES, round_up
from torch_cutlass.planner.schedules import Schedule, Workload
from torch_cutlass.runtime.devices import describe
from torch_cutlass.runtime.options import current_options
from torch_cutlass.testing.timing import Timer

from .quantized import E4M3, int4_operands, scaled_operands

MOST_MULTIPLIES = 1.5e11
# Rounds, and the seconds of a turn.
HEAT, FINAL = (2, 0.001), (9, 0.001)
FINALISTS = 3
QUANTIZED_KINDS = ("row", "row", "fast", "block", "block", "int8", "int4", "int4")
# How quickly a candidate stops mattering to the fit as it falls behind the best.
FOCUS = 4
# Only differences within a shape decide a choice, so most of a shape's common error is forgiven.
FORGIVEN = 0.8
# Pulls the coefficients that the samples say little about towards their present values.
INERTIA = 0.1


@dataclass(frozen=True)
class Sample:
    gpu: Gpu
    work: Workload
    # The kernel, its schedule and the seconds measured, for the planner's pick first.
    timings: Sequence[tuple[str, Schedule, float]]
    # The pick's time over the best's. The fastest few are timed again for this, since the least
    # of many noisy times is too low.
    slowdown: float

    def to_json(self) -> str:
        timings = [(name, astuple(schedule), seconds) for name, schedule, seconds in self.timings]
        return json.dumps([astuple(self.gpu), astuple(self.work), timings, self.slowdown])

    @classmethod
    def from_json(cls, line: str) -> "Sample":
        gpu, work, timings, slowdown = json.loads(line)
        timings = [(name, Schedule(*schedule), seconds) for name, schedule, seconds in timings]
        return cls(Gpu(*gpu), Workload(*work), timings, slowdown)


def random_shapes(seed: int) -> Iterator[Shape]:
    """Layers as models have them: any count of tokens, and widths that are round numbers."""
    rng = random.Random(seed)

    def spread(low: int, high: int) -> float:
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    def width(high: int) -> int:
        unit = rng.choice((8, 64, 128, 256, 256, 512, 1024))
        return max(256, round(spread(512, high) / unit) * unit)

    while True:
        layout = rng.choice(("rc", "rc", "rc", "rr", "cr"))
        tokens = round(spread(1 if layout == "rc" else 256, 16384))
        tokens = rng.choice((tokens, 1 << round(math.log2(tokens))))
        m, n, k = tokens, width(24576), width(16384)
        if m * n * k <= MOST_MULTIPLIES:
            yield Shape(k, n, m, layout=layout) if layout == "cr" else Shape(m, n, k, layout=layout)


def quantized_calls(seed: int, device: torch.device) -> Iterator[tuple[Shape, Call]]:
    rng = random.Random(seed)
    for shape in random_shapes(seed):
        kind = rng.choice(QUANTIZED_KINDS)
        m, n, k = shape.m, shape.n, round_up(shape.k, SCALE_BLOCK)
        if shape.layout != "rc" or (kind == "int4" and m > MOST_PACKED_ROWS):
            continue
        if kind == "int4":
            op, names = "mixed_gemm", ("a", "weight", "scales", "zeros")
            tensors, scalars = int4_operands(m, n, k, device)[0], {}
        else:
            dtype = torch.int8 if kind == "int8" else E4M3
            tensors = scaled_operands("block" if kind == "block" else "row", dtype, m, n, k, device)
            op, names = "scaled_gemm", ("a", "b", "scale_a", "scale_b")
            scalars = {"fast_accum": kind == "fast"}
        arguments = {**dict(zip(names, tensors, strict=True)), **scalars}
        yield Shape(m, n, k), Call(op, arguments, current_options())


def _calls(arguments: Namespace, device: torch.device) -> Iterator[tuple[Shape, Call]]:
    if arguments.quantized:
        return islice(quantized_calls(arguments.seed, device), arguments.shapes)
    shapes = list(islice(random_shapes(arguments.seed), arguments.shapes))
    return zip(shapes, from_shapes(shapes, device), strict=True)


def measure(arguments: Namespace) -> int:
    device = current_gpu("measuring")
    gpu = describe(device.index)
    with arguments.files[0].open("a") as file:
        for shape, workload in _calls(arguments, device):
            timer = Timer(workload.operands)
            _, graphs = capture_candidates(workload, timer, arguments.candidates)
            heat, final = heat_and_final(timer, graphs, FINALISTS, HEAT, FINAL)
            timings = [(choice.kernel, choice.schedule, time) for choice, time in heat.items()]
            slowdown = next(iter(final.values())) / min(final.values())
            a, b = (max(x.stride()) * x.itemsize % LINE_BYTES != 0 for x in workload.operands[:2])
            work = Workload(1, shape.m, shape.n, shape.k, epilogue_bytes=2, straddling=(a, b))
            print(Sample(gpu, work, timings, slowdown).to_json(), file=file, flush=True)
            del timer, graphs
            torch.cuda.empty_cache()
    return 0


def read_samples(paths: Sequence[Path]) -> list[Sample]:
    return [Sample.from_json(line) for path in paths for line in path.read_text().splitlines()]


def check(arguments: Namespace) -> int:
    """Of the picks that the planner made when the samples were measured."""
    losses = [sample.slowdown - 1 for sample in read_samples(arguments.files)]
    print(
        f"On {len(losses)} shapes the pick is slower than the best by {mean(losses):.1%} on "
        f"average, {median(losses):.1%} in the median and {max(losses):.1%} at worst."
    )
    return 0


def fitted(samples: Sequence[Sample], quantized: bool = False) -> list[Any]:
    """Both kernels' coefficients at once, since they compete for the same shapes."""
    from scipy.optimize import least_squares

    specs = {spec.name: spec for spec in Manifest(include=["dsl*"])}
    rows = [
        (
            *(index, seconds, _clear_seconds(sample, schedule), specs[name].schedule == "decode"),
            *count_work(specs[name], sample.work, schedule, sample.gpu),
        )
        for index, sample in enumerate(samples)
        for name, schedule, seconds in sample.timings
        if name in specs
    ]
    if not rows:
        raise CommandError("only Hopper's dsl kernels have fitted costs, and no sample times one")
    table = np.array(rows, dtype=float).T
    owners, measured, clears, is_decode = table[:4]
    owners = np.unique(owners, return_inverse=True)[1]
    counts = [Counts(*table[4:, is_decode == kind]) for kind in range(len(COSTS))]
    best = np.full(owners.max() + 1, np.inf)
    np.minimum.at(best, owners, measured)
    weights = (best[owners] / measured) ** FOCUS
    weights /= np.bincount(owners, weights)[owners]
    free = (QUANTIZED_COSTS, QUANTIZED_DECODE_COSTS) if quantized else COSTS
    start = np.log([value for costs in free for value in astuple(costs)])

    def costs_of(values: Iterable[float]) -> list[Any]:
        left = iter(values)
        return [type(costs)(*islice(left, len(astuple(costs)))) for costs in free]

    def residuals(logs: np.ndarray) -> np.ndarray:
        estimates, tried = clears.copy(), costs_of(np.exp(logs))
        for kind, costs in enumerate((COSTS[0], tried[1]) if quantized else tried):
            quantized_costs = tried[0] if quantized else QUANTIZED_COSTS
            estimates[is_decode == kind] += costs.seconds(counts[kind], quantized_costs)
        errors = np.log(estimates / measured)
        errors -= FORGIVEN * np.bincount(owners, errors * weights)[owners]
        return np.concatenate([errors * np.sqrt(10 * weights), INERTIA * (logs - start)])

    solution = least_squares(residuals, start, loss="soft_l1", f_scale=0.03, max_nfev=40)
    return costs_of(float(f"{value:.3g}") for value in np.exp(solution.x))


def _clear_seconds(sample: Sample, schedule: Schedule) -> float:
    return elementwise_seconds(0, sample.gpu) if schedule.counter_words else 0


def fit(arguments: Namespace) -> int:
    for costs in fitted(read_samples(arguments.files), arguments.quantized):
        print(type(costs).__name__)
        for name, value in asdict(costs).items():
            print(f"    {name}: float = {value:g}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    actions = {"measure": measure, "fit": fit, "check": check}
    parser = Parser(prog="bench.costs", description="Measure, fit and check the cost model.")
    parser.add_argument("action", choices=actions)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="samples, one a line")
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes")
    parser.add_argument("--shapes", type=positive_integer, default=200)
    parser.add_argument("--candidates", type=positive_integer, default=32, help="for each shape")
    parser.add_argument("--quantized", "--narrow", action="store_true", help="FP8, int8 and int4")
    return run_command(parser, argv, lambda arguments: actions[arguments.action](arguments))


if __name__ == "__main__":
    sys.exit(main())
