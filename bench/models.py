"""Times whole models. All of them compile at once, and then take turns on the GPU."""

import multiprocessing
import os
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from math import dist, hypot
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from filelock import FileLock

from torch_cutlass.testing.timing import turns

from .results import Result
from .rows import COMPILED, Row

SUITE = "models"
# How far the sides' first steps may lie apart, in relative norm. They round in different places,
# and may draw different dropout masks.
AGREEMENT = 0.1
PATIENCE_SECONDS = 400
MIN_COMPILE_THREADS = 4


class Remote:
    """A `Side` in another process, which starts to prepare at once."""

    def __init__(self, **arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        # Not a daemon, in which Inductor would compile on one core.
        self.process = context.Process(target=_serve, args=(far_end, arguments))
        self.process.start()
        far_end.close()
        self.fault: str | None = None

    def answer(self) -> Any:
        """None once it has a `fault`, so that the other sides of its row go on."""
        try:
            is_ready = self.pipe.poll(PATIENCE_SECONDS)
            answer = (
                self.pipe.recv() if is_ready else RuntimeError(f"no answer in {PATIENCE_SECONDS} s")
            )
        except (EOFError, ConnectionError):
            self.process.join()
            answer = RuntimeError(f"a process ended with status {self.process.exitcode}")
        if isinstance(answer, RuntimeError):
            self.fault = str(answer)
            self.close()
        return None if self.fault else answer

    def call(self, method: str) -> Any:
        if self.fault:
            return None
        with suppress(ConnectionError):  # `answer` tells what happened.
            self.pipe.send(method)
        return self.answer()

    def close(self) -> None:
        """Its GPU memory is free once this returns."""
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _serve(pipe: Connection, arguments: dict[str, Any]) -> None:
    try:
        # Slow to import, and only the whole models need transformers.
        from .side import Side

        side = Side(**arguments)
        pipe.send(side.prepare())
        while True:
            pipe.send(getattr(side, pipe.recv())())
    except Exception as error:
        traceback.print_exc()
        pipe.send(RuntimeError(f"{type(error).__name__}: {error}".splitlines()[0]))


def measure_models(
    rows: Mapping[str, Row], device: torch.device, rounds: int, options: dict[str, Any], seed: int
) -> Iterator[Result]:
    compilers = sum(route in COMPILED for row in rows.values() for route in row.routes)
    threads = max(MIN_COMPILE_THREADS, len(os.sched_getaffinity(0)) // max(compilers, 1))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)))
        lock = folder / "gpu.lock"

        def start(name: str, route: str) -> Remote:
            common = {"device": device, "options": options, "compile_threads": threads}
            cache = folder / f"{name}-{route}"
            remote = Remote(
                row=rows[name], route=route, cache=cache, lock=lock, seed=seed, **common
            )
            return stack.enter_context(closing(remote))

        started = {name: {x: start(name, x) for x in row.routes} for name, row in rows.items()}
        # A side that is still preparing would take the host and the GPU from one that is timed.
        for side in (side for sides in started.values() for side in sides.values()):
            side.answer()
        for name, sides in started.items():
            with FileLock(lock):
                results = list(_take_turn(name, rows[name], sides, rounds))
            for side in sides.values():
                side.close()
            yield from results


def _take_turn(name: str, row: Row, sides: dict[str, Remote], rounds: int) -> Iterator[Result]:
    firsts = {route: side.call("warm_up") for route, side in sides.items()}
    samples: dict[str, list[float]] = {route: [] for route in sides}
    for route in map(row.routes.__getitem__, turns(len(sides), rounds)):
        samples[route].append(sides[route].call("seconds_per_step"))
    costs = {route: side.call("costs") for route, side in sides.items()}
    for ours, theirs in row.pairs():
        case = name if len(row.routes) == 2 else f"{name} {ours}/{theirs}"
        fault = sides[ours].fault or sides[theirs].fault
        if fault and theirs == "liger" and not sides[ours].fault:
            yield Result(SUITE, case, refusal=fault)
        elif fault := fault or disagreement(firsts[ours][0], firsts[theirs][0]):
            yield Result(SUITE, case, fault=fault)
        else:
            yield Result(
                SUITE,
                case,
                median(samples[ours]),
                median(samples[theirs]),
                kernels=firsts[ours][1],
                peak_bytes=costs[ours][0],
                torch_peak_bytes=costs[theirs][0],
                compile_seconds=costs[ours][1],
                torch_compile_seconds=costs[theirs][1],
            )


def disagreement(ours: dict[str, list[float]], theirs: dict[str, list[float]]) -> str | None:
    for key, wanted in theirs.items():
        if not (error := dist(ours[key], wanted) / hypot(*wanted)) <= AGREEMENT:
            return f"the first step is {error:.0%} off PyTorch's in its {key}"
    return None
