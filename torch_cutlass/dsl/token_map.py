"""The tensor map of a row-major `a` whose box has as many rows as a launch chooses."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int64, Uint8, Uint16
from cutlass._mlir import ir
from cutlass.experimental.cuda import tensor_map as cuda

from . import ptx
from .arguments import Record
from .control_flow import Value
from .operands import SWIZZLE_BYTES

# The driver takes strides in bytes, and the DSL in units of this many.
STRIDE_BYTES = 16


@dataclass(frozen=True)
class TokenMap:
    value: ir.Value

    @classmethod
    def of(cls, args: Record, element_bytes: int, rows: Value) -> "TokenMap":
        """On the host."""
        unit = STRIDE_BYTES // element_bytes
        strides = [stride // unit for stride in (args.a.row_stride, args.a.batch_stride)]
        encoded = cuda.create_tensor_map_tiled(
            args.a.data,
            {1: Uint8, 2: Uint16}[element_bytes],
            (args.k, args.m, args.batch),
            strides,
            (SWIZZLE_BYTES // element_bytes, rows, 1),
            swizzle=cuda.TensorMapSwizzle.s128b,
            l2_promotion=cuda.TensorMapL2Promotion.l2_128b,
        )
        return cls(encoded.value)

    @property
    def address(self) -> Value:
        return Int64(cuda.TensorMap(self.value).get_ptr().toint())

    def prefetch(self) -> None:
        ptx.effect("prefetch.tensormap [{$r0}];", self.address)

    # The DSL passes an object to a kernel through these three.
    def __extract_mlir_values__(self) -> list[Any]:
        return [self.value]

    def __extract_mlir_attributes__(self) -> list[Any]:
        return [ir.DictAttr.get({"cuda.grid_constant": ir.UnitAttr.get()})]

    def __new_from_mlir_values__(self, values: list[Any]) -> "TokenMap":
        return TokenMap(values[0])
