"""Times whole models. All of them compile at once, and then take turns on the GPU."""

import multiprocessing
import os
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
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
from .rows import Row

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

    def answer(self) -> Any:
        if not self.pipe.poll(PATIENCE_SECONDS):
            raise RuntimeError(f"no answer in {PATIENCE_SECONDS} s")
        try:
            answer = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            raise RuntimeError(f"a process ended with status {self.process.exitcode}") from None
        if isinstance(answer, RuntimeError):
            raise answer
        return answer

    def call(self, method: str) -> Any:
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
    threads = max(MIN_COMPILE_THREADS, len(os.sched_getaffinity(0)) // (2 * len(rows)))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)))
        lock = folder / "gpu.lock"

        def start(name: str, ours: bool) -> Remote:
            common = {"device": device, "options": options, "compile_threads": threads}
            cache = folder / f"{name}-{ours}"
            remote = Remote(row=rows[name], ours=ours, cache=cache, lock=lock, seed=seed, **common)
            return stack.enter_context(closing(remote))

        pairs = {name: [start(name, ours) for ours in (True, False)] for name in rows}
        for name, sides in pairs.items():
            try:
                for side in sides:
                    side.answer()
                with FileLock(lock):
                    result = _take_turn(name, sides, rounds)
            except (RuntimeError, ConnectionError) as error:
                result = Result(SUITE, name, fault=str(error))
            for side in sides:
                side.close()
            yield result


def _take_turn(name: str, sides: list[Remote], rounds: int) -> Result:
    (our_values, kernels), (their_values, _) = (side.call("warm_up") for side in sides)
    if fault := disagreement(our_values, their_values):
        return Result(SUITE, name, kernels=kernels, fault=fault)
    samples: list[list[float]] = [[], []]
    for index in turns(len(sides), rounds):
        samples[index].append(sides[index].call("seconds_per_step"))
    peaks, compile_seconds = zip(*(side.call("costs") for side in sides), strict=True)
    return Result(
        SUITE,
        name,
        *map(median, samples),
        kernels=kernels,
        peak_bytes=peaks[0],
        torch_peak_bytes=peaks[1],
        compile_seconds=compile_seconds[0],
        torch_compile_seconds=compile_seconds[1],
    )


def disagreement(ours: dict[str, list[float]], theirs: dict[str, list[float]]) -> str | None:
    for key, wanted in theirs.items():
        if not (error := dist(ours[key], wanted) / hypot(*wanted)) <= AGREEMENT:
            return f"the first step is {error:.0%} off PyTorch's in its {key}"
    return None
