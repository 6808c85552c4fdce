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
class Setup:
    """Goes to a child with the name of each kernel."""

    device: str
    repeat: int
    # Beyond those that are installed.
    packs: Sequence[str] = ()
