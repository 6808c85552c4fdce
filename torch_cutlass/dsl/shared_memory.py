"""Lays out a block's shared memory as a struct, whose fields are declared in order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..catalog.geometry import BARRIER_BYTES, MAX_STAGES, TILE_ALIGNMENT, Geometry
from . import ptx
from .barriers import MBARRIER_BYTES, Mbarrier, Mbarriers, Ring
from .control_flow import Value

T = TypeVar("T")


@dataclass(frozen=True)
class Array(Generic[T]):
    """`kind` makes an element from its address. The index may be a run-time value."""

    address: Value
    pitch: Value
    kind: Callable[[Value], T]

    def __getitem__(self, index: Value) -> T:
        return self.kind(self.address + index * self.pitch)


class SharedStorage:
    """The fields that every kernel has. Each declares its own barriers in `_declare`."""

    def __init__(self, shape: Geometry) -> None:
        self._start, self._size = ptx.shared_memory(), 0
        self.stages = self._buffers(shape.stages, shape.stage_bytes, TILE_ALIGNMENT)
        self._reserve(shape.slack_bytes, TILE_ALIGNMENT)
        self.staging = self._buffers(shape.math_warps, shape.staging_bytes, TILE_ALIGNMENT)
        self.pipeline = self._ring(
            shape.stages if shape.has_fixed_stages else MAX_STAGES, MAX_STAGES
        )
        self._declare(shape)
        self.scales = self._buffers(shape.stages, shape.scale_bytes, BARRIER_BYTES)
        self.scale_table = self._field(shape.table_bytes, alignment=4)
        assert self._size == shape.smem_bytes, "the fields do not add up to the geometry's size"

    def _declare(self, shape: Geometry) -> None:
        """A kernel's own barriers. With the pipeline's ring, they must fit in BARRIER_BYTES."""

    def _reserve(self, size: int, alignment: int) -> int:
        offset = self._size + -self._size % alignment
        self._size = offset + size
        return offset

    def _field(self, size: int, alignment: int) -> Value:
        return self._start + self._reserve(size, alignment)

    def _buffers(self, count: int, size: int, alignment: int) -> Array[Value]:
        return Array(self._field(count * size, alignment), size, lambda address: address)

    def _mbarrier(self) -> Mbarrier:
        return Mbarrier(self._field(MBARRIER_BYTES, MBARRIER_BYTES))

    def _mbarriers(self, count: int, capacity: int = 0) -> Mbarriers:
        size = max(count, capacity) * MBARRIER_BYTES
        return Mbarriers(self._start, self._reserve(size, MBARRIER_BYTES), count)

    def _ring(self, slots: int, capacity: int = 0) -> Ring:
        return Ring(self._mbarriers(slots, capacity), self._mbarriers(slots, capacity))

    def _mbarriers_by_warp(self, warps: int, count: int) -> Array[Mbarriers]:
        offset = self._mbarriers(warps * count).offset
        return Array(self._start, count * MBARRIER_BYTES, lambda at: Mbarriers(at, offset, count))
