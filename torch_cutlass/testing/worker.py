"""Has child processes verify kernels: the parent's side, and the child's."""

import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection

import torch

from ..runtime import packs, verify_results
from ..runtime.notices import NeverRunWarning
from .pool import Child, Lost, Step, answers, spawn
from .results import Outcome, Result, Setup
from .verifier import CrashError, Verifier, kind_of

WORKER = __name__


def verify_in_children(
    batches: Iterable[Sequence[str]], setup: Setup, time_limit: float, jobs: int = 1
) -> Generator[Result, None, None]:
    """One result for each kernel. The kernels of a batch go to one child, in order."""
    waiting = filter(None, batches)
    queues = {Child(partial(spawn, WORKER), time_limit): deque[str]() for _ in range(jobs)}

    def advance(child: Child) -> None:
        queue = queues[child] = queues[child] or deque(next(waiting, ()))
        if queue:
            child.ask((setup, queue[0]))
        else:
            child.dismiss()

    with ExitStack() as stack:
        for child in queues:
            stack.callback(child.kill)
            advance(child)
        for child, answer in answers(list(queues)):
            kernel = queues[child].popleft()
            if isinstance(answer, Result) and answer.outcome is Outcome.CRASHED:
                child.dismiss()
                answer = Lost(answer.faults[0])
            yield _blame(kernel, child, answer) if isinstance(answer, Lost) else answer
            advance(child)


def _blame(kernel: str, child: Child, lost: Lost) -> Result:
    if step := child.step:
        outcome = Outcome.HUNG if lost.has_hung else Outcome.CRASHED
        return Result(kernel, step.build, outcome, [f"{step.case}: {outcome.value}: {lost.cause}"])
    if child.has_worked:
        return Result(kernel, None, Outcome.UNTRIED, [f"not tried: {lost.cause}"])
    # Every later child would fare the same.
    raise RuntimeError(f"a child process failed before it ran any kernel: {lost.cause}")


def serve(descriptor: int) -> None:
    """Until the parent closes its end."""
    warnings.simplefilter("ignore", NeverRunWarning)
    with Connection(descriptor) as parent, suppress(EOFError):
        worker = None
        while True:
            setup, kernel = parent.recv()
            worker = worker or Worker(setup, parent.send)
            parent.send(worker.check(kernel))


class Worker:
    def __init__(self, setup: Setup, tell: Callable[[Step], object]) -> None:
        self._tell, self._repeat, self._device = tell, setup.repeat, torch.device(setup.device)
        torch.get_device_module(self._device).set_device(self._device)
        for path in setup.packs:
            packs.load_pack(path)
        self._specs = {spec.name: spec for spec in packs.kernels()}
        self._verifier: Verifier | None = None

    def check(self, kernel: str) -> Result:
        if kernel not in self._specs:
            return Result(kernel, None, Outcome.UNTRIED, ["not tried: it is no longer built"])
        spec = self._specs[kernel]
        try:
            build = verify_results.build_of(kernel)
            if not self._verifier or self._verifier.kind != kind_of(spec):
                self._verifier = None  # Frees its tensors first.
                self._verifier = Verifier(spec, self._device, self._repeat)
        except RuntimeError as error:
            return Result(kernel, None, Outcome.UNTRIED, [f"not tried: {error}"])
        try:
            faults = self._verifier.faults(spec, lambda case: self._tell(Step(case, build)))
        except CrashError as error:
            return Result(kernel, build, Outcome.CRASHED, [error.cause])
        return Result(kernel, build, Outcome.FAILED if faults else Outcome.PASSED, faults)
