"""TMA copies of one box between a batch of matrices and swizzled shared memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import cutlass
from cutlass import Int8, Int16, Int32, Int64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import cute_nvgpu
from cutlass.cute.nvgpu import cpasync

from . import ptx
from .barriers import Mbarrier
from .control_flow import Value

# What `createpolicy.fractional` gives for a fraction of 1.
EVICT_NORMAL = 0x1000000000000000
EVICT_FIRST = 0x12F0000000000000

# Along the contiguous axis, along the other one, and the batch.
Coordinates = tuple[Value, Value, Value]
TensorMap: TypeAlias = cpasync.TmaInfo
MULTICAST = cpasync.CopyBulkTensorTileG2SMulticastOp


def swizzled(offset: Value, row_bytes: int) -> Value:
    """Where a Box with the usual grain puts a byte offset."""
    return offset ^ ((offset >> 3) & (row_bytes - 16))


def address_of_map(source: TensorMap) -> Value:
    """Of one that loads. The DSL has it only in an atom that is ready to run."""
    extras = {"mcast_mask": Int16(0)} if isinstance(source.atom.op, MULTICAST) else {}
    atom = source.atom._unpack(tma_bar_ptr=ptx.barrier_pointer(Int32(0)), **extras)
    pointer = cute_nvgpu.get_tma_desc_addr(ir.Type.parse("!cute.ptr<i8, generic, align<64>>"), atom)
    return Int64(pointer.toint())


def shared_tensor(
    dtype: type, address: Value, swizzle: cute.Swizzle, layout: cute.Layout
) -> cute.Tensor:
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.smem, assumed_align=128)
    return cute.make_tensor(cute.recast_ptr(pointer, swizzle), layout)


@dataclass(frozen=True)
class Box:
    """`rows` rows of `width` units. What lies outside the matrix reads as zero."""

    width: int
    rows: int
    multicast: bool = False
    unit_bytes: int = 2
    # The bytes that its swizzle keeps together. A grain of a whole row is no swizzle.
    grain: int = 16

    @property
    def row_bytes(self) -> int:
        return self.unit_bytes * self.width

    @property
    def swizzle(self) -> cute.Swizzle:
        """The widest that rows of 32, 64 or 128 bytes allow."""
        bits, base = (self.row_bytes // self.grain).bit_length() - 1, self.grain.bit_length() - 1
        return cute.make_swizzle(bits, base, 7 - base) if bits else cute.make_swizzle(0, 4, 3)

    @property
    def _unit(self) -> Any:
        """TMA rounds to TF32 as it loads, where the tensor cores would only cut bits off."""
        return {1: Int8, 2: Int16, 4: cutlass.TFloat32}[self.unit_bytes]

    def tensor_map(
        self, data: Value, sizes: Coordinates, strides: tuple[Value, Value], store: bool = False
    ) -> TensorMap:
        """On the host. Sizes and strides count units."""
        shape = (self.width, self.rows)
        return self.nested_map(data, tuple(map(Int32, sizes)), strides, shape, store)

    def nested_map(
        self,
        data: Value,
        sizes: tuple[Value, ...],
        strides: Sequence[Value],
        shape: tuple[int, ...],
        store: bool = False,
    ) -> TensorMap:
        """Likewise with up to five axes. The box has `shape` along the first ones."""
        pointer = cute.make_ptr(self._unit, data, cutlass.AddressSpace.gmem, assumed_align=16)
        layout = cute.make_layout(sizes, stride=(1, *strides))
        if store:
            operation = cpasync.CopyBulkTensorTileS2GOp()
        elif self.multicast:
            operation = MULTICAST()
        else:
            operation = cpasync.CopyBulkTensorTileG2SOp()
        shared = cute.make_composed_layout(self.swizzle, 0, cute.make_layout(shape))
        return cpasync.make_tiled_tma_atom(
            operation, cute.make_tensor(pointer, layout), shared, shape
        )

    # A whole warp calls these, and one of its threads issues the instruction.
    def load(
        self,
        source: Value,
        at: Sequence[Value],
        address: Value,
        barrier: Mbarrier,
        receivers: Value = 0,
        policy: Value = None,
    ) -> None:
        """`source` is a map's address. `cute.copy` takes more instructions for the same."""
        receivers = receivers if self.multicast else None
        ptx.copy_box(address, source, at, barrier.address, receivers, policy)

    def prefetch(self, source: TensorMap, at: Coordinates) -> None:
        """Into L2 only, which stays coherent with later writes."""
        cute.prefetch(source.atom, self._partition(source, at, Int32(0))[1])

    def store(self, target: TensorMap, at: Coordinates, address: Value) -> None:
        cute.copy(target.atom, *self._partition(target, at, address))

    def _partition(self, tensor_map: TensorMap, at: Coordinates, address: Value) -> Any:
        shape = (self.width, self.rows)
        moved = cute.domain_offset(tuple(map(Int32, at)), tensor_map.tma_tensor)
        window = cute.local_tile(moved[None, None, 0], shape, (0, 0))
        shared = shared_tensor(self._unit, address, self.swizzle, cute.make_layout(shape))
        whole = [cute.group_modes(tensor, 0, 2) for tensor in (shared, window)]
        return cpasync.tma_partition(tensor_map.atom, 0, cute.make_layout(1), *whole)
