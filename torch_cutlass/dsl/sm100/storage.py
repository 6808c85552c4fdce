"""The fields of shared memory that only Blackwell's kernel has. block.py has the protocol."""

from ...catalog.geometry import Geometry, geometry
from ...catalog.spec import KernelSpec
from ...catalog.tensor_memory import MAX_BUFFERS, tensor_memory
from ..epilogue.staging import MAX_INPUT_SLOTS
from ..shared_memory import SharedStorage
from .instructions import ANSWER_BYTES

TILE_SLOTS = 4


class Storage(SharedStorage):
    def __init__(self, spec: KernelSpec) -> None:
        self._spec = spec
        super().__init__(geometry(spec))

    def _declare(self, shape: Geometry) -> None:
        # Of cluster launch control.
        self.answer = self._field(ANSWER_BYTES, alignment=16)
        self.answered = self._mbarrier()
        self.started = self._mbarrier()
        self.tile_ring = self._ring(TILE_SLOTS)
        self.tiles = self._buffers(TILE_SLOTS, size=4, alignment=4)
        self._reserve(0, alignment=64)
        self.accumulators = self._ring(tensor_memory(self._spec).buffers, capacity=MAX_BUFFERS)
        self.tmem_address = self._field(4, alignment=4)
        self.inputs = self._mbarriers_by_warp(shape.math_warps, MAX_INPUT_SLOTS)
