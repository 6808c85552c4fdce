"""A child process of `verify`, which tries each kernel that it is sent."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from ..runtime import builds, packs
from ..runtime.notices import NeverRunWarning
from .results import Outcome, Result, Setup, Step
from .verifier import CrashError, Verifier, kind_of


def serve(descriptor: int) -> None:
    """Until the parent closes its end."""
    warnings.simplefilter("ignore", NeverRunWarning)
    with Connection(descriptor) as parent, suppress(EOFError):
        worker = Worker(parent.recv(), parent.send)
        while True:
            parent.send(worker.check(parent.recv()))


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
            build = builds.build_of(kernel)
            if not self._verifier or self._verifier.kind != kind_of(spec):
                self._verifier = None  # Frees its tensors first.
                self._verifier = Verifier(spec, self._device, self._repeat)
        except RuntimeError as error:
            return Result(kernel, None, Outcome.UNTRIED, [f"not tried: {error}"])
        try:
            faults = self._verifier.faults(spec, lambda case: self._tell(Step(build, case)))
        except CrashError as error:
            return Result(kernel, build, Outcome.CRASHED, [error.cause])
        return Result(kernel, build, Outcome.FAILED if faults else Outcome.PASSED, faults)
