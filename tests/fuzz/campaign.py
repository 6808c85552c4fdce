"""Hands out cases to children, and shrinks the first finding of each kind."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from multiprocessing import get_context

from torch_cutlass.testing.pool import Child, Lost, answers

from .draws import RUN
from .outcomes import FAILED, REFUSED, Outcome
from .shrinking import Shrinker

# Of all the children's time, what shrinking may take.
SHRINKING_SHARE = 0.3
# Where each failure takes a new child, shrinking may take so many times as long.
FATAL_PATIENCE = 4
# A case that has run this long when the time is up counts as hung.
LATE_SECONDS = 8

HANG = "a hang"

# A request is a random case's index, the texts of cases, or None, which asks for the greeting.
Work = Generator[int | tuple[str, ...] | None, Outcome, None]


class Forked(get_context("fork").Process):
    """So that a new child need not import PyTorch. The parent must not have used CUDA."""

    def __init__(self, serve: Callable, pipe) -> None:
        super().__init__(target=serve, args=(pipe,), daemon=True)
        self.start()

    def wait(self, timeout: float) -> int | None:
        self.join(timeout)
        return self.exitcode


def forked(serve: Callable, hang_limit: float) -> Child:
    return Child(partial(Forked, serve), hang_limit)


@dataclass
class Finding:
    first: Outcome
    shrinker: Shrinker
    # The first few, and how many there were.
    cases: list[Outcome] = field(default_factory=list)
    count: int = 0
    # The case that must run before it, if it does not fail alone.
    prelude: str | None = None
    note: str = "not shrunk"


class Campaign:
    def __init__(self, cases: int, time_limit: float, shrink_limit: float) -> None:
        self._wanted, self._time_limit, self._shrink_limit = cases, time_limit, shrink_limit
        self._runs, self._seen = count(0, RUN), set()
        self.cases, self.refusals, self.totals = Counter(), Counter(), Counter()
        self.kernels: set[str] = set()
        # The first of each reason.
        self.refused_cases: dict[str, str] = {}
        self.findings: dict[tuple[str, ...], Finding] = {}
        self.seconds_by_op: dict[str, float] = defaultdict(float)
        self.seconds = 0.0
        # Why children could not start.
        self.errors: list[str] = []
        # The ops and the kernels that the children have.
        self.greeting: dict[str, list[str]] = {}

    def fuzz(self, children: Sequence[Child]) -> None:
        self._shrinking_left = SHRINKING_SHARE * self._time_limit * len(children)
        self._drive({child: self._random_cases() for child in children})

    def replay(self, child: Child, cases: Sequence[str]) -> None:
        def once() -> Work:
            self.greeting = yield None
            self._count((yield tuple(cases)))

        self._drive({child: once()})

    def _drive(self, work: dict[Child, Work]) -> None:
        start = time.monotonic()
        try:
            for child, requests in work.items():
                child.ask(next(requests))
            for child, answer in answers(list(work), self._time_limit):
                if isinstance(answer, Lost) and not child.step:  # The others go on.
                    self.errors.append(answer.cause)
                    continue
                if isinstance(answer, Lost):
                    symptom = HANG if answer.has_hung else f"a crash: {answer.cause}"
                    facts = child.step.case, FAILED, symptom, answer.cause
                    answer = Outcome(*facts, is_fatal=not answer.has_hung)
                elif isinstance(answer, Outcome) and answer.is_fatal:
                    child.kill()
                with suppress(StopIteration):
                    child.ask(work[child].send(answer))
            for child in (child for child in work if child.is_busy and child.step):
                if (seconds := time.monotonic() - child.since) > LATE_SECONDS:
                    detail = f"no answer in the last {seconds:.0f} s of the run"
                    self._count(Outcome(child.step.case, FAILED, HANG, detail))
        finally:
            self.seconds = time.monotonic() - start
            for child in work:
                child.kill()

    def _random_cases(self) -> Work:
        self.greeting = yield None
        for first in self._runs:
            previous = None
            for index in range(first, first + RUN):
                if self.cases.total() >= self._wanted:
                    return
                start = time.monotonic()
                outcome = yield index
                self.seconds_by_op[outcome.op] += time.monotonic() - start
                if finding := self._count(outcome):
                    yield from self._shrink(finding, previous)
                previous = outcome.case

    def _count(self, outcome: Outcome) -> Finding | None:
        """Returns a finding of a new kind."""
        if outcome.status == REFUSED:
            self.refusals[outcome.symptom] += 1
            self.refused_cases.setdefault(outcome.symptom, outcome.case)
            return None
        # Other data make no other case.
        if (identity := re.sub(r" data=\S+", "", outcome.case)) not in self._seen:
            self._seen.add(identity)
            self.cases[outcome.op] += 1
            self.totals.update(
                forced=" kernel=" in identity, gradients=outcome.gradients, fences=outcome.fences
            )
        self.kernels.update(outcome.kernels)
        if outcome.status != FAILED:
            return None
        finding = self.findings.setdefault(_kind(outcome), Finding(outcome, Shrinker(outcome)))
        finding.count += 1
        finding.cases = [*finding.cases, outcome][:20]
        return finding if finding.count == 1 else None

    def _shrink(self, finding: Finding, previous: str | None) -> Work:
        # Each attempt at a hang would take the whole limit.
        if finding.first.symptom == HANG or self._shrinking_left <= 0:
            return
        limit = self._shrink_limit * (FATAL_PATIENCE if finding.first.is_fatal else 1)
        self._shrinking_left -= limit
        shrinker, case = finding.shrinker, finding.first.case
        deadline = time.monotonic() + limit
        if shrinker.recurs_in((yield (case,))):
            finding.note = "shrunk until the time was up"
            search, outcome = shrinker.search(), None
            try:
                while time.monotonic() < deadline:
                    outcome = yield (search.send(outcome),)
            except StopIteration:
                finding.note = "minimal"
        elif previous and shrinker.recurs_in((yield (previous, case))):
            finding.prelude, finding.note = previous, "it needs the case before it"
        else:
            finding.note = "it did not recur"
        self._shrinking_left += deadline - time.monotonic()


def _kind(outcome: Outcome) -> tuple[str, ...]:
    """By op, symptom and the first kernel's template: its family, operation and schedule."""
    if outcome.traceback and not (outcome.kernels or outcome.is_fatal):  # Many ops may raise it.
        return (outcome.symptom,)
    kernel = next(iter(outcome.kernels), "")
    template = re.match(r"(\D+\d+_[a-z]+).*\dx\d+x\d+_\d+x\d+x\d+_([^_]+)", kernel)
    return outcome.op, outcome.symptom, *(template.groups() if template else ())
