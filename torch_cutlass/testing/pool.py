"""Has child processes try kernels, so that a hang or a crash costs only the kernel at fault."""

import signal
import subprocess
import sys
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Pipe, wait
from time import monotonic

from .results import Outcome, Result, Setup, Step

WORKER = f"{__package__}.worker"
# To start PyTorch, and to work out the exact results on the CPU.
PREPARATION_SECONDS = 900
# A process may be slow to leave the driver, and a sanitizer to report.
EXIT_SECONDS = 60
# The longest that the system is asked to wait at once.
_POLL_SECONDS = 3600
# It imports what the parent does, and leaves Ctrl-C to the parent. `prctl` has it killed when the
# parent dies, however that happens.
_BOOTSTRAP = """
import sys
_, worker, descriptor, *sys.path = sys.argv
import ctypes, importlib, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
PR_SET_PDEATHSIG = 1
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
importlib.import_module(worker).serve(int(descriptor))
"""


def verify_in_children(
    batches: Iterable[Sequence[str]], setup: Setup, time_limit: float, jobs: int = 1
) -> Generator[Result, None, None]:
    """One result for each kernel. The kernels of a batch go to one job, in order."""
    waiting = deque(batch for batch in batches if batch)
    with ExitStack() as stack:
        busy = [_Job(waiting, setup, time_limit) for _ in range(jobs)]
        for job in busy:
            stack.callback(job.kill)
        busy = [job for job in busy if job.advance()]
        while busy:
            patience = min(_POLL_SECONDS, *(job.deadline - monotonic() for job in busy))
            wait([job.connection for job in busy], max(0, patience))
            for job in list(busy):
                if result := job.poll():
                    yield result
                    if not job.advance():
                        busy.remove(job)


class _Job:
    """One child at a time, which serves until a kernel hangs or crashes."""

    def __init__(self, waiting: deque[Sequence[str]], setup: Setup, time_limit: float) -> None:
        self._waiting, self._setup, self._time_limit = waiting, setup, time_limit
        self._batch: deque[str] = deque()
        self._process: subprocess.Popen[bytes] | None = None
        self._step: Step | None = None
        self._has_worked = False

    def advance(self) -> bool:
        """Send the next kernel, if there is one."""
        if not (self._batch or self._waiting):
            self._dismiss()
            return False
        self._batch = self._batch or deque(self._waiting.popleft())
        self._kernel, self._step = self._batch.popleft(), None
        self.deadline = monotonic() + max(PREPARATION_SECONDS, self._time_limit)
        # `poll` finds out about a child that has died.
        with suppress(ConnectionError):
            if not self._process:
                self._start()
            self.connection.send(self._kernel)
        return True

    def poll(self) -> Result | None:
        """None while the kernel is still running."""
        if not self.connection.poll():
            if monotonic() < self.deadline:
                return None
            self.kill()
            limit = self._time_limit if self._step else max(PREPARATION_SECONDS, self._time_limit)
            return self._blame(Outcome.HUNG, f"no answer in {limit:g} s")
        try:
            message: Step | Result = self.connection.recv()
        except (EOFError, OSError):
            return self._blame(Outcome.CRASHED, _ending(self._dismiss()))
        if isinstance(message, Step):
            self._step, self.deadline = message, monotonic() + self._time_limit
            self._has_worked = True
            return None
        if message.outcome is Outcome.CRASHED:
            self._dismiss()
            return self._blame(Outcome.CRASHED, *message.faults)
        return message

    def kill(self) -> None:
        if process := self._process:
            process.kill()
            self.connection.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_SECONDS)
            self._process = None

    def _start(self) -> None:
        self.connection, far_end = Pipe()
        self._has_worked = False
        with far_end:
            descriptor = far_end.fileno()
            arguments = [WORKER, str(descriptor), *map(str, sys.path)]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor],
            )
        self.connection.send(self._setup)

    def _dismiss(self) -> int | None:
        """Let the child end by itself, and return its status if it does."""
        status = None
        if self._process:
            self.connection.close()
            with suppress(subprocess.TimeoutExpired):
                status = self._process.wait(EXIT_SECONDS)
            self.kill()
        return status

    def _blame(self, outcome: Outcome, cause: str) -> Result:
        if self._step:
            fault = f"{self._step.case}: {outcome.value}: {cause}"
            return Result(self._kernel, self._step.build, outcome, [fault])
        if self._has_worked:
            return Result(self._kernel, None, Outcome.UNTRIED, [f"not tried: {cause}"])
        # Every later child would fare the same.
        raise RuntimeError(f"a child process failed before it ran any kernel: {cause}")


def _ending(status: int | None) -> str:
    if status is None:
        return "the process stopped answering"
    if status < 0:
        return f"the process ended on signal {-status} ({signal.strsignal(-status)})"
    return f"the process ended with status {status}"
