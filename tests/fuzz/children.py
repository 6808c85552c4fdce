"""A process that runs cases, and is replaced when one kills it or hangs it."""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from .outcomes import FAILED, Outcome

Request = int | tuple[str, ...]
HANG = "a hang"


class StartError(RuntimeError):
    """A child could not get ready."""


class Child:
    """Forked, so that a new one need not import PyTorch. The parent must not have used CUDA."""

    def __init__(self, serve: Callable[[Connection], None], hang_limit: float) -> None:
        self._serve, self._hang_limit = serve, hang_limit
        self.process: multiprocessing.Process | None = None
        # What it says when it is ready.
        self.greeting: dict[str, list[str]] = {}

    def ask(self, request: Request) -> None:
        # The case in progress, and since when. Starting up is no part of a case.
        self.case, self.since = f"case {request}", None
        if self.process is None:
            self._start()
        else:
            self.since = time.monotonic()
        with suppress(ConnectionError):  # `listen` then finds it dead.
            self.pipe.send(request)

    def listen(self) -> Outcome | None:
        """Does not wait. None means that the request is still in progress."""
        try:
            while self.pipe.poll():
                message = self.pipe.recv()
                if isinstance(message, StartError):
                    raise message
                if isinstance(message, Outcome):
                    if message.is_fatal:
                        self.stop()
                    return message
                self.since = time.monotonic()
                if isinstance(message, str):
                    self.case = message
                else:
                    self.greeting = message
        except (EOFError, ConnectionError):
            return self._death()
        if self.busy_seconds > self._hang_limit:
            self.stop()
            return Outcome(self.case, FAILED, HANG, f"no answer in {self._hang_limit:g} s")
        return None

    @property
    def busy_seconds(self) -> float:
        return 0 if self.since is None else time.monotonic() - self.since

    def stop(self) -> None:
        """Does not wait: a GPU may take seconds to let a process go."""
        if self.process is not None:
            self.process.kill()
            self.pipe.close()
            self.process = None

    def _start(self) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, own_end = context.Pipe()
        self.process = context.Process(target=self._live, args=(own_end,), daemon=True)
        self.process.start()
        own_end.close()

    def _live(self, pipe: Connection) -> None:
        self.pipe.close()
        try:
            self._serve(pipe)
        except (EOFError, ConnectionError, KeyboardInterrupt):
            pass
        except Exception:
            pipe.send(StartError(traceback.format_exc(limit=-3)))
        os._exit(0)

    def _death(self) -> Outcome:
        self.process.join(self._hang_limit)
        code = self.process.exitcode or 0
        self.stop()
        cause = signal.Signals(-code).name if code < 0 else f"exit code {code}"
        if self.since is None:
            raise StartError(f"a child ended with {cause} before its first case")
        return Outcome(self.case, FAILED, f"a crash with {cause}", is_fatal=True)
