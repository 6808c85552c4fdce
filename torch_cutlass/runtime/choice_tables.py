"""Teaches the launcher to bind new sizes by itself: csrc/launcher/choice_table.h."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_double, c_int32, c_int64, c_void_p, sizeof
from threading import Lock
from time import monotonic
from typing import NamedTuple

from ..planner.plan import Plan
from ..planner.resizing import Resizer
from ..planner.tapes import Tape, selector_tape, template_tape
from ..planner.tracing import Extent, Ladder, Symbol, Trace, UntraceableError, value_of
from .launcher import Launcher, is_refusal
from .libraries import c_array

# For the tables of all ops together. Those that were taught longest ago go first.
MAX_TABLE_BYTES = 32 << 20
# About what an entry of a dictionary takes, here and in the launcher.
ENTRY_BYTES = 256

# A sweep teaches every number of tokens up to this, or until a plan has too many steps.
LARGEST_SWEPT, MOST_SWEPT_STEPS = 1 << 20, 32
# Any other extent is swept once it has had so many sizes, which is more than a model's weights
# have. Its ladder is finer, so that sweep ends sooner.
SIZES_THAT_CHANGE, LARGEST_OF_OTHERS = 8, 1 << 14
# Within a size class it tries sizes at least this far apart, and about so many.
PROBE_STEP, PROBES = 64, 8
# Sweeps may take so many seconds, and after that this share of the time. So a program that never
# repeats a weight is not held up. Any size that no sweep has covered is taught when it comes.
SWEEP_SECONDS, SWEEP_SHARE = 15.0, 0.05

Axes = Sequence[int]
# The size classes that differ in one extent: its position, and then the other sizes.
Row = tuple[int, ...]
# Plans a call of the table's form.
Planner = Callable[[Axes], Plan]


class Selector(NamedTuple):
    """What Python keeps of a trace's question."""

    answer: Callable[..., Hashable]
    extents: int
    tokens: int | None


class Table:
    """For one form of one op's calls."""

    def __init__(self, launcher: Launcher, names: Sequence[str], ranks: Sequence[int]) -> None:
        self._launcher, self._names, self._ranks = launcher, names, ranks
        self._library = launcher.library
        self.handle = c_void_p(self._library.tc_new_table())
        self.bytes = ENTRY_BYTES
        self._selectors: list[Selector] = []
        self._tactics: dict[Hashable, int] = {}
        # The sizes that calls have had along each row.
        self._seen: dict[Row, tuple[int, ...]] = {}
        # With a selector's number.
        self._swept: set[tuple[int, Row]] = set()

    def bind(self, axes: Axes, program: int | None = None) -> bool:
        return bool(self._library.tc_bind(self.handle, c_array(c_int64, axes), program))

    def teach(self, axes: Axes, planner: Planner) -> Plan | None:
        """Makes `bind` succeed, or raises. Returns the traced plan, if it took a trace."""
        words = c_array(c_int64, axes)
        if self._library.tc_bind(self.handle, words, None):
            return None
        number, sizes = self._select(axes)
        if number >= 0:
            self._assign(axes, self._selectors[number].answer(*sizes))
            if self._library.tc_bind(self.handle, words, None):
                return None

        trace, plan = _traced(axes, planner)
        if number < 0:
            self._add_selector(trace)
        tactic = self._assign(axes, trace.answer)
        tape, patches = template_tape(trace, plan)
        self._launcher.fill(self._draft(tape), plan, self._names)
        self._library.tc_add_template(
            self.handle, words, tactic, c_array(c_int32, patches), len(patches) // 4
        )
        self.bytes += 4 * len(patches) + sum(sizeof(step.arguments) for step in plan.steps)
        return plan

    def due_sweeps(self, axes: Axes) -> list[int]:
        """Of the extents that are seen to change, or else of the one that likely counts tokens."""
        number, sizes = self._select(axes)
        changing = []
        for extent, size in enumerate(sizes):
            row = _row(sizes, extent)
            self.bytes += ENTRY_BYTES * (row not in self._seen)
            self._seen[row] = tuple({*self._seen.get(row, ()), size})[:SIZES_THAT_CHANGE]
            changing += [extent] * (len(self._seen[row]) == SIZES_THAT_CHANGE)
        likely = [x for x in range(len(sizes)) if x == self._selectors[number].tokens]
        return [x for x in changing or likely if (number, _row(sizes, x)) not in self._swept]

    def sweep(self, axes: Axes, extent: int, planner: Planner) -> None:
        """Teaches calls like this one at all sizes of the extent."""
        trace, _ = _traced(axes, planner)
        assert trace.question
        swept: Extent = trace.question.extents[extent]
        self._mark_swept(axes, extent)
        if not (isinstance(swept.axis, Symbol) and swept.axis.value):
            return
        is_tokens = extent == trace.question.tokens
        resizer = Resizer(trace, swept.axis, self._ranks)
        multiple = max(1, value_of(swept.size) // swept.axis.value)
        for sizes in _probes(swept.ladder, LARGEST_SWEPT if is_tokens else LARGEST_OF_OTHERS):
            # The op may refuse a guessed call, and some sizes have a plan of their own.
            with _unless_refused():
                for size in sizes:
                    guessed = resizer.axes(-(-size // multiple))
                    if plan := self.teach(guessed, planner):
                        self._mark_swept(guessed, extent)
                        if len(plan.steps) > MOST_SWEPT_STEPS:
                            return

    def _select(self, axes: Axes) -> tuple[int, list[int]]:
        sizes = (c_int64 * max((each.extents for each in self._selectors), default=0))()
        number = self._library.tc_select(self.handle, c_array(c_int64, axes), sizes)
        return number, sizes[: self._selectors[number].extents] if number >= 0 else []

    def _assign(self, axes: Axes, answer: Hashable) -> int:
        tactic = self._tactics.setdefault(answer, len(self._tactics))
        self._library.tc_assign(self.handle, c_array(c_int64, axes), tactic)
        self.bytes += ENTRY_BYTES
        return tactic

    def _add_selector(self, trace: Trace) -> None:
        assert trace.question
        extents, tokens, answer = trace.question
        self._selectors.append(Selector(answer, len(extents), tokens))
        self._draft(tape := selector_tape(trace))
        outputs = c_array(c_int32, tape.outputs)
        self._library.tc_add_selector(self.handle, len(self._selectors) - 1, outputs, len(outputs))

    def _draft(self, tape: Tape) -> int:
        code, constants = c_array(c_int32, tape.code), c_array(c_double, tape.constants)
        self.bytes += sizeof(code) + sizeof(constants) + ENTRY_BYTES
        return int(
            self._library.tc_draft(self.handle, code, len(code) // 3, constants, len(constants))
        )

    def _mark_swept(self, axes: Axes, extent: int) -> None:
        number, sizes = self._select(axes)
        self._swept.add((number, _row(sizes, extent)))
        self.bytes += ENTRY_BYTES


class Place(NamedTuple):
    """Where the launcher looks for a table."""

    launcher: Launcher
    # The address of the op's ChoiceTables.
    tables: int
    form: tuple[int, ...]

    def put(self, table: Table | None) -> None:
        form = c_array(c_int64, self.form)
        self.launcher.library.tc_put_table(self.tables, form, len(form), table and table.handle)


class Teacher:
    def __init__(self) -> None:
        self._lock = Lock()
        self._tables: OrderedDict[Place, Table] = OrderedDict()
        # When the sweeps so far will have been paid for.
        self._paid_at = monotonic()

    def bind(
        self,
        place: Place,
        new_table: Callable[[], Table],
        axes: Axes,
        planner: Planner,
        program: int,
        is_published: bool,
    ) -> bool:
        """Whether it filled in the program. The launcher uses only a table that `is_published`."""
        # Another thread's call is planned by itself, with the same outcome.
        if not self._lock.acquire(blocking=False):
            return False
        try:
            if place not in self._tables:
                self._tables[place] = new_table()
            table = self._tables[place]
            self._tables.move_to_end(place)
            table.teach(axes, planner)
            if is_published:
                place.put(table)
                for extent in table.due_sweeps(axes):
                    self._sweep(table, axes, extent, planner)
            return table.bind(axes, program)
        except UntraceableError:
            return False
        finally:
            self._evict()
            self._lock.release()

    def _sweep(self, table: Table, axes: Axes, extent: int, planner: Planner) -> None:
        start = monotonic()
        if (self._paid_at - start) * SWEEP_SHARE < SWEEP_SECONDS:
            table.sweep(axes, extent, planner)
            self._paid_at = max(self._paid_at, start) + (monotonic() - start) / SWEEP_SHARE

    def _evict(self) -> None:
        while sum(table.bytes for table in self._tables.values()) > MAX_TABLE_BYTES:
            place, table = self._tables.popitem(last=False)
            place.put(None)
            place.launcher.library.tc_delete_table(table.handle)


TEACHER = Teacher()


def _row(sizes: Sequence[int], extent: int) -> Row:
    return extent, *sizes[:extent], *sizes[extent + 1 :]


def _traced(axes: Axes, planner: Planner) -> tuple[Trace, Plan]:
    trace = Trace(axes)
    with trace.recording():
        plan = planner(trace.axes)
    # Without a question the product is empty. A double holds no larger integers.
    if not trace.question or max(map(abs, trace.values)) >= 1 << 53:
        raise UntraceableError
    return trace, plan


@contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_refusal(error):
            raise


def _probes(ladder: Ladder, largest: int) -> Iterator[list[int]]:
    """For each size class, sizes at which planning may take different paths."""
    below = 0
    for top in ladder:
        step = max(PROBE_STEP, (top - below) // PROBES)
        yield list(dict.fromkeys((top, *range(below + 1, top, step), max(top - 16, below + 1))))
        if (below := top) >= largest:
            return
