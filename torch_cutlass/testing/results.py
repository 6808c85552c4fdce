"""What `verify` and its child processes tell each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum


class Outcome(Enum):
    PASSED = "passed"
    FAILED = "failed"
    CRASHED = "crashed"
    HUNG = "hung"
    # Through no fault of the kernel's, which so gets no verdict.
    UNTRIED = "untried"


@dataclass(frozen=True)
class Result:
    kernel: str
    # As the process that ran the kernel had loaded it. None if it is untried.
    build: str | None
    outcome: Outcome
    faults: Sequence[str] = ()


@dataclass(frozen=True)
class Step:
    """A child is about to launch its kernel, and has seen all earlier launches finish."""

    build: str
    case: str


@dataclass(frozen=True)
class Setup:
    """The first message to a child. Each later one is the name of a kernel."""

    device: str
    repeat: int
    # Beyond those that are installed.
    packs: Sequence[str] = ()
