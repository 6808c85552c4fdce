"""A child process of `verify`, which tries each kernel that it is sent."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from ..runtime import builds, packs
from ..runtime.notices import NeverRunWarning
from .results import Finding, Outcome, Setup, Step
from .verifier import CrashError, Examiner, kind_of


def serve(descriptor: int) -> None:
    """Until the parent closes its end."""
    warnings.simplefilter("ignore", NeverRunWarning)
    with Connection(descriptor) as parent, suppress(EOFError):
        worker = Worker(parent.recv(), parent.send)
        while True:
            parent.send(worker.examine(parent.recv()))


class Worker:
    def __init__(self, setup: Setup, tell: Callable[[Step], object]) -> None:
        self._tell, self._repeat, self._device = tell, setup.repeat, torch.device(setup.device)
        torch.get_device_module(self._device).set_device(self._device)
        for path in setup.packs:
            packs.load_pack(path)
        self._specs = {spec.name: spec for spec in packs.kernels()}
        self._examiner: Examiner | None = None

    def examine(self, kernel: str) -> Finding:
        if kernel not in self._specs:
            return Finding(kernel, None, Outcome.UNTRIED, ["not tried: it is no longer built"])
        spec = self._specs[kernel]
        try:
            build = builds.build_of(kernel)
            if not self._examiner or self._examiner.kind != kind_of(spec):
                self._examiner = None  # Frees its tensors first.
                self._examiner = Examiner(spec, self._device, self._repeat)
        except RuntimeError as error:
            return Finding(kernel, None, Outcome.UNTRIED, [f"not tried: {error}"])
        try:
            faults = self._examiner.faults(spec, lambda trial: self._tell(Step(build, trial)))
        except CrashError as error:
            return Finding(kernel, build, Outcome.CRASHED, [error.cause])
        return Finding(kernel, build, Outcome.FAILED if faults else Outcome.PASSED, faults)
