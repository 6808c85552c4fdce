"""Times whole models. All of them compile at once, and then take turns on the GPU."""

import multiprocessing
import os
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from itertools import cycle
from math import dist, hypot
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from torch_cutlass.testing.timing import turns

from .results import Result
from .routes import Route
from .rows import Row

SUITE = "models"
# How far the sides' first steps may lie apart, in relative norm. They round in different places,
# and may draw different dropout masks.
AGREEMENT = 0.1
PATIENCE_SECONDS = 400
MIN_COMPILE_THREADS = 4
# A first step mostly waits for the host, but takes up to 30 GB of the GPU.
FIRST_STEPS_AT_ONCE = 2
COMPARED_COSTS = ("peak_bytes", "saved_bytes", "compile_seconds")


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
        if self.fault:
            return None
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

    def ask(self, method: str) -> None:
        if not self.fault:
            with suppress(ConnectionError):  # `answer` tells what happened.
                self.pipe.send(method)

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
    compilers = sum(bool(route.backend) for row in rows.values() for route in row.routes)
    threads = max(MIN_COMPILE_THREADS, len(os.sched_getaffinity(0)) // max(compilers, 1))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)))
        memory_locks = cycle(folder / f"memory{i}.lock" for i in range(FIRST_STEPS_AT_ONCE))

        def start(name: str, route: Route) -> Remote:
            remote = Remote(
                row=rows[name],
                route=route,
                device=device,
                options=options,
                cache=folder / f"{name}-{route.name}",
                timing_lock=folder / "timing.lock",
                memory_lock=next(memory_locks),
                compile_threads=threads,
                seed=seed,
            )
            return stack.enter_context(closing(remote))

        started = {name: {x: start(name, x) for x in row.routes} for name, row in rows.items()}
        # A side that is still preparing would take the host and the GPU from one that is timed.
        for side in (side for sides in started.values() for side in sides.values()):
            side.answer()
        for name, sides in started.items():
            outcomes = _take_turn(rows[name], sides, rounds)
            for side in sides.values():
                side.close()
            yield from compare(name, rows[name], outcomes)


class Outcome(NamedTuple):
    """Of one side. With a `fault`, the rest means nothing."""

    fault: str | None
    seconds: list[float]
    # See `Side.warm_up` and `Side.costs`.
    first_step: tuple[dict[str, list[float]], list[str]]
    costs: dict[str, Any]


def _take_turn(row: Row, sides: dict[Route, Remote], rounds: int) -> dict[Route, Outcome]:
    def ask_all(method: str) -> dict[Route, Any]:
        for side in sides.values():
            side.ask(method)
        return {route: side.answer() for route, side in sides.items()}

    def ask_in_turn(route: Route, method: str) -> Any:
        sides[route].ask(method)
        return sides[route].answer()

    ask_all("wake")
    firsts = {route: ask_in_turn(route, "warm_up") for route in sides}
    samples: dict[Route, list[float]] = {route: [] for route in sides}
    for route in map(row.routes.__getitem__, turns(len(sides), rounds)):
        samples[route].append(ask_in_turn(route, "seconds_per_step"))
    costs = {route: ask_in_turn(route, "costs") for route in sides}
    return {x: Outcome(sides[x].fault, samples[x], firsts[x], costs[x]) for x in sides}


def compare(name: str, row: Row, outcomes: Mapping[Route, Outcome]) -> Iterator[Result]:
    """For each group of rivals, a result against the fastest, and one for each that failed."""
    for route, rivals in row.contests():
        results = []
        for rival in rivals:
            case = f"{name} {route.name}/{rival.name}" if row.is_crowded else name
            results.append(_result(case, outcomes[route], outcomes[rival], rival.is_optional))
        yield from (result for result in results if not result.speedup)
        if timed := [result for result in results if result.speedup]:
            yield min(timed, key=lambda result: result.speedup)


def _result(case: str, ours: Outcome, theirs: Outcome, is_optional: bool) -> Result:
    if theirs.fault and is_optional and not ours.fault:
        return Result(SUITE, case, refusal=theirs.fault)
    fault = ours.fault or theirs.fault or disagreement(ours.first_step[0], theirs.first_step[0])
    if fault:
        return Result(SUITE, case, fault=fault)
    return Result(
        SUITE,
        case,
        median(ours.seconds),
        median(theirs.seconds),
        kernels=ours.first_step[1],
        **ours.costs,
        **{f"torch_{key}": theirs.costs[key] for key in COMPARED_COSTS},
    )


def disagreement(ours: dict[str, list[float]], theirs: dict[str, list[float]]) -> str | None:
    for key, wanted in theirs.items():
        if not (error := dist(ours[key], wanted) / hypot(*wanted)) <= AGREEMENT:
            return f"the first step is {error:.0%} off PyTorch's in its {key}"
    return None
