"""The scales that a math thread multiplies its sums by."""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import TypeAlias

from cutlass import cute

from .. import ptx
from ..control_flow import Registers, Value

# From a column that is a multiple of 8, the scales of the two that this thread has next to it.
ColumnScales: TypeAlias = Callable[[int], Sequence[Value]]


def _load(address: Value) -> Value:
    return ptx.as_float(ptx.load("shared", address))


def single_columns(address: Value) -> ColumnScales:
    pair = address + 8 * (cute.arch.lane_idx() & 3)
    return cache(lambda column: ptx.load_floats("shared", pair + 4 * column, 2))


def column_runs(address: Value, length: int) -> ColumnScales:
    of_run = cache(lambda run: _load(address + 4 * run))
    return lambda column: [of_run(column // length)] * 2


def cached_columns(cached: Registers) -> ColumnScales:
    return cache(lambda column: cached.read(column // 4, 2))


class ScaleFactors:
    """Each is loaded and computed once. `rows` is the address of the scale of the first row.

    A sum is named by the first row and column of its subtile, and its index there.
    """

    def __init__(self, rows: Value, columns: ColumnScales) -> None:
        self._of_row, self._columns = cache(lambda row: _load(rows + 4 * row)), columns
        # By the identity of their factors.
        self._products: dict[tuple[int, ...], Value] = {}

    def preload(self, row: int, column: int, count: int) -> None:
        for index in range(count):
            self._scales(row, column, index)

    def product(self, row: int, column: int, index: int) -> Value:
        scales = self._scales(row, column, index)
        key = tuple(map(id, scales))
        if key not in self._products:
            self._products[key] = ptx.multiply(*scales)
        return self._products[key]

    def apply(self, value: Value, row: int, column: int, index: int) -> Value:
        first, second = self._columns(column + index // 4 * 8)
        if first is second:
            return ptx.multiply(value, self.product(row, column, index))
        # The assembler would compute all products of scales first, and spill them.
        return reduce(ptx.multiply, self._scales(row, column, index), value)

    def _scales(self, row: int, column: int, index: int) -> tuple[Value, Value]:
        of_columns = self._columns(column + index // 4 * 8)
        return self._of_row(row + index % 4 // 2 * 8), of_columns[index % 2]
