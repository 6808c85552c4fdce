"""The DSL's numbers and control flow, for threads in lockstep. A value has one element for each."""

import operator
from functools import partial
from types import SimpleNamespace

import numpy as np


class Numeric:
    def __init__(self, x):
        self.lanes = np.asarray(x.lanes if isinstance(x, Numeric) else x).astype(self.dtype)

    def __mod__(self, divisor):
        return self - self // divisor * divisor

    def __bool__(self):
        raise TypeError("Python's `if` cannot look at a run-time value")

    def __neg__(self):
        return type(self)(-self.lanes)

    def __invert__(self):
        return type(self)(~self.lanes)


# In the order in which they are promoted.
TYPES = Boolean, Int32, Uint32, Int64, Float32, Float64 = [
    type(dtype.__name__, (Numeric,), {"dtype": dtype, "rank": rank})
    for rank, dtype in enumerate((np.bool_, np.int32, np.uint32, np.int64, np.float32, np.float64))
]
_CONSTANTS = {bool: Boolean, int: Int32, float: Float32}


def _define(name, result=None, least=Boolean):
    function = getattr(operator, f"__{name}__")

    def method(x, y):
        x, y = (v if isinstance(v, Numeric) else _CONSTANTS[type(v)](v) for v in (x, y))
        common = TYPES[max(x.rank, y.rank, least.rank)]
        return (result or common)(function(x.lanes, y.lanes))

    setattr(Numeric, f"__{name}__", method)
    if not result:
        setattr(Numeric, f"__r{name}__", lambda x, y: method(y, x))


for _name in ("add", "sub", "mul", "floordiv", "lshift", "rshift"):
    _define(_name, least=Int32)
for _name in ("and", "or", "xor"):
    _define(_name)
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _define(_name, result=Boolean)


def uniform(value):
    """A value that all threads must agree on."""
    lanes = Int64(value).lanes
    assert (lanes == lanes.flat[0]).all()
    return int(lanes.flat[0])


class Registers:
    def __init__(self, threads, dtype, count):
        self._threads, self._dtype, self._values = threads, dtype, [None] * count

    def __len__(self):
        return len(self._values)

    def read(self, start=0, count=None):
        stop = len(self) if count is None else start + count
        return [self._values[index] for index in range(start, stop)]

    def write(self, values, start=0):
        is_masked = not self._threads.active.all()
        for index, value in enumerate(map(self._dtype, values), start):
            if is_masked and (old := self._values[index]) is not None:
                value.lanes = np.where(self._threads.active, value.lanes, old.lanes)
            self._values[index] = value


class Variable(Registers):
    value = property(lambda self: self.read()[0], lambda self, x: self.write([x]))

    def __init__(self, threads, initial=0, dtype=Int32):
        super().__init__(threads, dtype, 1)
        self.value = initial


def control_flow(threads):
    """Stands in for dsl/control_flow.py. `threads.active` masks those that a branch leaves out."""

    def when(condition):
        outer = threads.active
        if (inner := outer & Boolean(condition).lanes).any():
            threads.active = inner
            yield
            threads.active = outer

    def cases(selector, arms):
        arms = list(arms)
        yield dict(arms).get(uniform(selector), arms[-1][1])

    return SimpleNamespace(
        Value=object,
        Registers=partial(Registers, threads),
        Variable=partial(Variable, threads),
        when=when,
        branches=lambda condition: (when(condition), when(~Boolean(condition))),
        cases=cases,
        loop=lambda *limits: map(Int32, range(*map(uniform, limits))),
    )
