"""The launcher repeats a trace's arithmetic exactly, or else finds that the trace does not hold."""

from ctypes import c_int32, c_int64
from math import floor

import pytest

from tests.support.emulator.launcher import launcher_fixture  # noqa: F401
from torch_cutlass.planner.tapes import selector_tape
from torch_cutlass.planner.tracing import Extent, Question, Trace, ask, ceiling, gcd, least, most
from torch_cutlass.runtime.choice_tables import Table
from torch_cutlass.runtime.libraries import c_array

PAIRS = [(x, y) for x in (-9, -1, 0, 1, 7, 12, 4097, (1 << 26) + 1) for y in (-5, 1, 3, 7, 1 << 20)]


def taped(launcher, function, *example):
    """`function` as the launcher runs it, which gives None where a guard fails."""
    trace, table = Trace(example), Table(launcher, [], [])
    with trace.recording():
        ask(Question([Extent(function(*trace.axes), ())], None, lambda _: None))
    tape = selector_tape(trace)
    table._draft(tape)
    launcher.library.tc_add_selector(table.handle, 0, c_array(c_int32, tape.outputs), 1)

    def run(*axes):
        result = (c_int64 * 1)()
        found = launcher.library.tc_select(table.handle, c_array(c_int64, axes), result)
        return result[0] if found == 0 else None

    return run


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: 3 - x * y + -x,
        lambda x, y: x // y + 100 // y,
        lambda x, y: x % y - 100 % y,
        lambda x, y: floor(1.4 * (x * x) ** 0.5 / y),
        lambda x, y: least(x, y, 8) * most(2, x, y) + gcd(8, x),
        lambda x, y: ((x < y) | (x == 7)) + 2 * ((x >= y) & (y != 1)) + 4 * (x <= 3) + 8 * (x > y),
        lambda x, y: ceiling(x, (1, 8, 4096)),
    ],
)
def test_arithmetic_is_pythons(launcher, function):
    run = taped(launcher, function, 5, 2)
    assert [run(*pair) for pair in PAIRS] == [function(*pair) for pair in PAIRS]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x if x > y else 2 * y,
        max,
        lambda x, y: y + len(range(x)),
        lambda x, y: y + (x in {7, 12}),
        lambda x, y: y + (x in (7, 12)),
        lambda x, y: y + int(float(x)),
        lambda x, y: y + (x | 2),
        lambda x, y: y + c_int64(x).value,
    ],
)
def test_whatever_is_not_recorded_is_guarded(launcher, function):
    run = taped(launcher, function, 7, 3)
    assert run(7, 1) == function(7, 1)
    assert all(run(*pair) in (None, function(*pair)) for pair in PAIRS)


def test_a_trace_ends_where_a_double_would_round(launcher):
    assert taped(launcher, lambda x, y: x * y + 1, 2, 3)(1 << 30, 1 << 30) is None
    assert taped(launcher, lambda x, y: x // y, 2, 3)(1, 0) is None
    assert taped(launcher, lambda x, y: x % y, 2, 3)(1, 0) is None
