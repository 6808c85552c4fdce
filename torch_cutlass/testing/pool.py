"""Child processes that answer requests, so that a hang or a crash costs only the one at fault.

`concurrent.futures` can neither end one hung worker nor outlive a crashed one.

A child receives a request, sends any number of `Step`s, and then its answer. Each step starts
the time limit anew.
"""

import math
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from time import monotonic
from typing import Any, NamedTuple

# For all that comes before a request's first step, such as starting PyTorch.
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


class Step(NamedTuple):
    """A child is about to run this case, and has seen all earlier launches finish."""

    case: str
    build: str | None = None


class Lost(NamedTuple):
    """Stands for the answer of a child that hung or died."""

    cause: str
    has_hung: bool = False


def spawn(module: str, pipe: Connection) -> subprocess.Popen[bytes]:
    """A fresh Python, which calls the module's `serve` with the pipe's descriptor."""
    command = [sys.executable, "-c", _BOOTSTRAP, module, str(pipe.fileno()), *map(str, sys.path)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[pipe.fileno()])


class Child:
    """One process at a time: the next request after a loss starts another."""

    def __init__(self, start: Callable[[Connection], Any], time_limit: float) -> None:
        """`start` gets the child's end of the pipe, and returns a `Popen` or the like."""
        self._start, self._time_limit = start, time_limit
        self._process: subprocess.Popen[bytes] | None = None
        self.is_busy = self.has_worked = False

    def ask(self, request: object) -> None:
        if not self._process:
            self.pipe, far_end = Pipe()
            with far_end:
                self._process, self.has_worked = self._start(far_end), False
        self.step: Step | None = None
        self.since, self.is_busy = monotonic(), True
        with suppress(ConnectionError):  # `poll` finds out about a child that has died.
            self.pipe.send(request)

    @property
    def limit(self) -> float:
        return self._time_limit if self.step else max(PREPARATION_SECONDS, self._time_limit)

    def poll(self) -> Any:
        """The answer, `Lost`, or None while the child is still at work."""
        if self.pipe.poll():
            try:
                message = self.pipe.recv()
            except (EOFError, OSError):
                return Lost(_ending(self.dismiss()))
            if not isinstance(message, Step):
                self.is_busy = False
                return message
            self.step, self.since, self.has_worked = message, monotonic(), True
        elif monotonic() >= self.since + self.limit:
            self.kill()
            return Lost(f"no answer in {self.limit:g} s", has_hung=True)
        return None

    def dismiss(self) -> int | None:
        """Lets the process end by itself, and returns its status if it does."""
        status = self._wait()
        self.kill()
        return status

    def kill(self) -> None:
        if self._process:
            self._process.kill()
        self._wait()
        self._process, self.is_busy = None, False

    def _wait(self) -> int | None:
        if self._process:
            self.pipe.close()
            with suppress(subprocess.TimeoutExpired):
                return self._process.wait(EXIT_SECONDS)
        return None


def answers(children: Sequence[Child], seconds: float = math.inf) -> Iterator[tuple[Child, Any]]:
    """Each as it comes, until no child has a request or the time is up."""
    end = monotonic() + seconds
    while (busy := [child for child in children if child.is_busy]) and monotonic() < end:
        deadline = min(end, *(child.since + child.limit for child in busy))
        wait([child.pipe for child in busy], min(max(0, deadline - monotonic()), _POLL_SECONDS))
        yield from ((child, answer) for child in busy if (answer := child.poll()) is not None)


def _ending(status: int | None) -> str:
    if status is None:
        return "the process stopped answering"
    if status < 0:
        return f"the process ended on signal {-status} ({signal.strsignal(-status)})"
    return f"the process ended with status {status}"
