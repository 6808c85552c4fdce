"""The descriptors that tell tcgen05 what to multiply. Integer arithmetic, as in scheduler.py."""

from ...catalog.spec import KernelSpec
from ..operands import Operand, operands_of
from ..scheduler import Integer

# By operand type: the kind of instruction, and the type's code there.
KINDS = {
    "f16": ("f16", 0),
    "bf16": ("f16", 1),
    "tf32": ("tf32", 2),
    "e4m3": ("f8f6f4", 0),
    "e5m2": ("f8f6f4", 1),
    "u8": ("i8", 0),
    "s8": ("i8", 1),
    "e2m1": ("mxf4", 1),
}
# By that kind and the scales' type: the kind that applies them.
SCALED_KINDS = {
    ("f8f6f4", "e8m0"): "mxf8f6f4.block_scale.scale_vec::1X",
    ("mxf4", "e8m0"): "mxf4.block_scale.scale_vec::2X",
    ("mxf4", "e4m3"): "mxf4nvf4.block_scale.scale_vec::4X",
}
# By the bytes of a row and of its grain.
SWIZZLES = {(16, 16): 0, (128, 32): 1, (128, 16): 2, (64, 16): 4, (32, 16): 6}
# Within a cluster, the bits of a shared-memory address above these name its block.
ADDRESS_MASK = (1 << 18) - 1


def kind_of(spec: KernelSpec) -> str:
    kind = KINDS[spec.dtype_a][0]
    return SCALED_KINDS[kind, spec.scale_type] if spec.scale_type else kind


def instruction_descriptor(spec: KernelSpec, scale_byte: int = 0) -> int:
    """`scale_byte` is where the instruction's scales start in their words of tensor memory."""
    a, b = operands_of(spec)
    # By the position of their lowest bit.
    fields = {
        7: KINDS[a.dtype][1],
        10: KINDS[b.dtype][1],
        15: not a.is_k_major,
        16: not b.is_k_major,
        17: spec.tile[1] >> 3,
        24: spec.tile[0] >> 4,
    }
    if spec.scale_type:
        fields |= {4: scale_byte, 23: spec.scale_type == "e8m0", 29: scale_byte}
    else:
        fields[4] = 2 if spec.operand.is_integer else 1
    return sum(value << position for position, value in fields.items())


def _matrix(leading_bytes: int, stride_bytes: int, swizzle: int) -> int:
    """As a signed 64-bit number. Bit 46 is the format's version."""
    bits = leading_bytes >> 4 << 16 | stride_bytes >> 4 << 32 | 1 << 46 | swizzle << 61
    return bits - (bits >> 63 << 64)


def operand_descriptor(operand: Operand, k_slice: int) -> int:
    """Of one instruction's part of a tile at address 0."""
    box, k = operand.box, k_slice * operand.mma_k
    swizzle = SWIZZLES[box.row_bytes, box.grain]
    # The rows after which the swizzle repeats: the stride goes from one such period to the next.
    stride = 128 // box.grain * box.row_bytes
    if operand.is_k_major:
        block, column = divmod(k, box.width)
        start = block * operand.extent * box.row_bytes + column * operand.element_bytes
        return _matrix(16, stride, swizzle) + (start >> 4)
    return _matrix(operand.depth * box.row_bytes, stride, swizzle) + (k * box.row_bytes >> 4)


def atom_descriptor() -> int:
    """An atom of scales is 32 rows of 16 bytes, with no swizzle."""
    return _matrix(0, 8 * 16, SWIZZLES[16, 16])


def address_field(address: Integer) -> Integer:
    """To add to a descriptor for address 0."""
    return (address & ADDRESS_MASK) >> 4
