"""The entry's argument struct, read on the host and handed to the kernel field by field."""

import ctypes
from collections.abc import Iterator
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from ..catalog.dtypes import DTYPES
from .control_flow import Value

_FIELD_TYPES = {
    ctypes.c_int32: Int32,
    ctypes.c_uint32: Int32,
    ctypes.c_int64: Int64,
    ctypes.c_void_p: Int64,
    ctypes.c_double: cutlass.Float64,
}


class Record:
    """A struct of catalog.abi whose fields are run-time values.

    `arithmetic` is the epilogue's type, "f32" or "s32". Doubles become that.
    """

    def __init__(self, fields: dict[str, Any], arithmetic: str) -> None:
        self._fields, self.arithmetic = fields, arithmetic

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._fields[name]

    def __getitem__(self, index: int) -> Any:
        return self._fields[str(index)]

    @classmethod
    def read(cls, struct: Any, address: Value, arithmetic: str, ports: int) -> "Record":
        """Of TcEpilogue.ports, which is the only array, it takes the first `ports`."""
        fields, scalar = {}, Int32 if arithmetic == "s32" else Float32
        if issubclass(struct, ctypes.Array):
            kind: Any = struct._type_
            members = [(str(index), kind, index * ctypes.sizeof(kind)) for index in range(ports)]
        else:
            members = [(name, kind, getattr(struct, name).offset) for name, kind in struct._fields_]
        for name, kind, offset in members:
            at = address + offset
            if kind not in _FIELD_TYPES:
                fields[name] = cls.read(kind, at, arithmetic, ports)
            elif name not in ("id", "reserved", "is_conjugate"):
                pointer = cute.make_ptr(_FIELD_TYPES[kind], at, cutlass.AddressSpace.generic)
                value = cute.make_tensor(pointer, cute.make_layout(1))[0]
                fields[name] = scalar(value) if kind is ctypes.c_double else value
        return cls(fields, arithmetic)

    def _rebuilt(self, values: Iterator[Any]) -> "Record":
        return Record(
            {
                name: old._rebuilt(values) if isinstance(old, Record) else type(old)(next(values))
                for name, old in self._fields.items()
            },
            self.arithmetic,
        )

    # The DSL passes an object to a kernel through these two.
    def __extract_mlir_values__(self) -> list[Any]:
        return [v for field in self._fields.values() for v in field.__extract_mlir_values__()]

    def __new_from_mlir_values__(self, values: list[Any]) -> "Record":
        return self._rebuilt(iter(values))


def is_present(matrix: Record) -> Value:
    return matrix.data != 0


def is_wide(matrix: Record) -> Value:
    """Whether it holds the 32 bits of the epilogue's arithmetic, not the kernel's output type."""
    return matrix.dtype == DTYPES[matrix.arithmetic].code


def halves(matrix: Record) -> Value:
    """16-bit units in one element."""
    return Int32(is_wide(matrix)) + 1


def cluster_parts(args: Record) -> Value:
    return args.schedule.cluster_split + (args.schedule.cluster_split == 0)


def address_of(matrix: Record, batch: Value, row: Value, column: Value, bits: int) -> Value:
    offset = (
        Int64(batch) * matrix.batch_stride
        + Int64(row) * matrix.row_stride
        + Int64(column) * matrix.column_stride
    )
    return matrix.data + offset * (bits // 8)
