"""What every command shares: argument types, tables, and errors without tracebacks."""

import math
import os
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

import torch

from ...runtime.user_files import place, quoted

USAGE_ERROR = 2
LARGEST_COUNT = 1_000_000


class CommandError(RuntimeError):
    """A command cannot go on. The message says what to do."""


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(USAGE_ERROR, f"{self.prog}: error: {message}; see --help\n")


def positive_integer(text: str) -> int:
    return _integer(text, 1, "a positive integer")


def whole_number(text: str) -> int:
    return _integer(text, 0, "an integer from 0")


def _integer(text: str, least: int, wanted: str) -> int:
    with suppress(ValueError):
        if least <= int(text) <= LARGEST_COUNT:
            return int(text)
    raise ArgumentTypeError(f"must be {wanted} up to {LARGEST_COUNT:,}, not {quoted(text)}")


def positive_number(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"must be a positive number, not {text!r}")


def current_gpu(command: str) -> torch.device:
    if not torch.cuda.is_available():
        raise CommandError(f"{command} needs a GPU, and PyTorch {torch.__version__} sees none")
    return torch.device("cuda", torch.cuda.current_device())


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def note(message: str) -> None:
    """Says what a command has passed over, without stopping it."""
    print(f"note: {message}", file=sys.stderr)


def run_command(
    parser: ArgumentParser, argv: Sequence[str] | None, run: Callable[[Namespace], int]
) -> int:
    """Parse `argv` and run; return the exit status."""
    try:
        arguments = parser.parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        status = run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # As after `| head`. Python flushes stdout again on exit, which must not raise.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (OSError, RuntimeError, ValueError) as error:
        print(f"{parser.prog}: error: {message_of(error)}", file=sys.stderr)
        return 1
    return status


def message_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{place(error.filename)}: {error.strerror}"
    return str(error)
