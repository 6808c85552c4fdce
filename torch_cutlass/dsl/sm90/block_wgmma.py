"""The WGMMAs over one 128-byte block of K, for 8-bit operands, which start a new sum.

A promoting warp group idles the tensor cores until it issues these, so each instruction counts.
The DSL steps through a descriptor in 64 bits. Only the address changes, which is in the low word.
"""

from cutlass.cute.nvgpu import warpgroup

from ...catalog.dtypes import DTYPES
from ...catalog.geometry import WGMMA_ROWS
from .. import ptx
from ..control_flow import Registers, Value
from ..operands import MMA_K_BYTES, SWIZZLE_BYTES, Operand

# A descriptor counts 16 bytes. Its low word has the address, and a leading offset that a swizzled
# K-major operand does not use. Its high word has the 128-byte swizzle, and the pitch of 8 rows.
UNIT_BYTES, ADDRESS_MASK, LEADING = 16, (1 << 14) - 1, 1 << 16
HIGH_WORD = 1 << 30 | 8 * SWIZZLE_BYTES // UNIT_BYTES


def descriptor(tile: Value, first: Value) -> Value:
    """The low word for an operand's tile, from its row or column `first` on."""
    return ptx.uniform(((tile + first * SWIZZLE_BYTES) >> 4) & ADDRESS_MASK | LEADING)


def offset(operand: Operand, first: int, block: int) -> int:
    """From that to a later row or column, in one of the tile's blocks of K."""
    return (block * operand.extent + first) * SWIZZLE_BYTES // UNIT_BYTES


def multiply(left: Operand, right: Operand, sums: Registers, rows: Value, columns: Value) -> None:
    """Of 64 rows by as many columns as `sums` holds, given their low words."""
    count, is_integer = len(sums), DTYPES[left.dtype].is_integer
    types = f"{'s32' if is_integer else 'f32'}.{left.dtype}.{right.dtype}"
    name = f"wgmma.mma_async.sync.aligned.m{WGMMA_ROWS}n{2 * count}k{MMA_K_BYTES}.{types}"
    registers, signs = ", ".join(f"${i}" for i in range(count)), "" if is_integer else ", 1, 1"
    lines = [".reg .b32 low; .reg .b64 a, b;"]
    for k in range(0, SWIZZLE_BYTES, MMA_K_BYTES):
        for index, register in enumerate("ab", 2 * count):
            lines.append(f"add.s32 low, ${index}, {k // UNIT_BYTES};")
            lines.append(f"mov.b64 {register}, {{low, {HIGH_WORD}}};")
        lines.append(f"{name} {{{registers}}}, a, b, {int(k > 0)}{signs};")
    warpgroup.fence()
    # As mere outputs the sums get new registers, with which the assembler overlaps two subtiles.
    sums.write(ptx.updated(f"{{ {' '.join(lines)} }}", sums.read(), rows, columns))
    warpgroup.commit_group()
