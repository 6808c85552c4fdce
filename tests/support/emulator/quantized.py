"""What the emulated kernels make of scales and packed weights, and what they ask of them."""

import torch

from tests.support.emulator.memory import TORCH_DTYPES, check_layout
from tests.support.microscaled_cases import Recipe
from torch_cutlass.catalog.dtypes import DTYPES

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
BLOCK_BYTES = 64


def blocks(size, shift):
    return ((size - 1) >> shift) + 1


def per_element(memory, matrix, shape, row_shift, column_shift):
    """The scale of each element of a batch of matrices."""
    batch, rows, columns = shape
    stored = memory.read(matrix, (batch, blocks(rows, row_shift), blocks(columns, column_shift)))
    return stored[:, torch.arange(rows) >> row_shift][..., torch.arange(columns) >> column_shift]


def check_epilogue(args):
    epilogue = args.epilogue
    assert epilogue.alpha == 1
    assert not any(matrix.data for matrix in (*epilogue.ports, args.b_up))


def scaled_product(memory, spec, args, a, b):
    check_epilogue(args)
    scales = args.scales
    assert TORCH_DTYPES[scales.a.dtype] == TORCH_DTYPES[scales.b.dtype] == torch.float32
    assert not scales.zeros.data
    is_one_column = scales.b.column_stride == 0 or args.n <= 1 << scales.n_shift
    if spec.scale_block:
        assert scales.k_shift == 7
        if spec.scale_block[1] > 1:
            assert scales.n_shift == 7 or scales.b.column_stride == 0
        elif spec.family == "cutlass":
            assert scales.n_shift == 0 or is_one_column
    else:
        assert scales.a.column_stride == scales.b.row_stride == 0
        assert spec.dtype_a != "s8" or args.k * 128 * 128 < 1 << 31
        if spec.family == "cutlass":
            assert scales.a.row_stride in (0, 1)
            assert is_one_column or (scales.b.column_stride, scales.n_shift) == (1, 0)
    a = a * per_element(memory, scales.a, a.shape, 0, scales.k_shift)
    return a @ (b * per_element(memory, scales.b, b.shape, scales.k_shift, scales.n_shift))


def microscaled_product(memory, spec, args):
    check_epilogue(args)
    assert args.batch == 1
    assert spec.scale_type == "e4m3" or not args.global_scale.data

    def meaning(matrix, dtype, major, scales, shape):
        """With a row for each row of `a`, or each column of `b`."""
        assert (matrix.dtype, scales.dtype) == (DTYPES[dtype].code, DTYPES[spec.scale_type].code)
        check_layout(matrix, shape, major, tma=True)
        stored = memory.matrix(matrix, shape)[0]
        stored = stored if matrix is a else stored.T
        recipe = Recipe("", stored.dtype, TORCH_DTYPES[scales.dtype], spec.scale_block[2])
        k = args.k * 8 // DTYPES[dtype].bits
        size = 512 * blocks(len(stored), 7) * blocks(-(-k // recipe.block), 2)
        assert scales.data % 16 == 0
        flat = memory.tensor(scales.data, recipe.scale_dtype, (size,), (1,))
        # The scales past K multiply zeros, up to the end of their atom.
        whole = recipe.scales(flat, len(stored), k + -k % (4 * recipe.block))
        return recipe.meaning(stored, flat) + 0 * whole.sum(1, keepdim=True)

    a = args.a
    left = meaning(a, spec.dtype_a, spec.layout[0], args.scales.a, (1, args.m, args.k))
    right = meaning(args.b, spec.dtype_b, spec.layout[1], args.scales.b, (1, args.k, args.n))
    factor = memory.read(args.global_scale, (1, 1, 1)) if args.global_scale.data else 1
    return (left @ right.T)[None] * factor


def unpacked(memory, weight, k, n, *, in_memory_order=False):
    """The `(1, k, n)` values of a packed weight."""
    dtype = TORCH_DTYPES[weight.dtype]
    assert dtype.itemsize == 1
    bits = 4 if dtype == torch.uint8 else 8
    block_k, per_half = BLOCK_BYTES * 8 // bits, 16 // bits
    shape = (1, -(-k // block_k) * BLOCK_BYTES, n)
    check_layout(weight, shape, "c", tma=True)
    index = torch.arange(k)
    if in_memory_order:
        bit = index * bits
    else:
        block, eighth, lane, half = (
            index // block_k,
            index % block_k // 8,
            index // 2 % 4,
            index % 2,
        )
        word = 4 * lane + eighth // per_half
        bit = 8 * BLOCK_BYTES * block + 32 * word + 16 * half + bits * (eighth % per_half)
    held = memory.matrix(weight, shape).view(torch.uint8)[:, bit // 8]
    return ((held >> (bit % 8)[:, None]) & 15 if bits == 4 else held.view(dtype)).double()


def expanded(memory, scales, weight, q, dtype):
    def rounded(values):
        return values.to(dtype).double()

    def read(matrix):
        assert TORCH_DTYPES[matrix.dtype] in FLOATS
        return per_element(memory, matrix, q.shape, scales.k_shift, 0).double()

    assert scales.n_shift == 0
    assert not scales.a.data
    default = torch.tensor(8.0 if TORCH_DTYPES[weight.dtype] == torch.uint8 else 0.0)
    scale, zero = read(scales.b), rounded(read(scales.zeros)) if scales.zeros.data else default
    if dtype != torch.float16 or TORCH_DTYPES[weight.dtype] == torch.uint8:
        scale = rounded(scale)
    return rounded((q - zero.round()) * scale + rounded((zero.round() - zero) * scale))


def mixed_product(memory, spec, args, a):
    check_epilogue(args)
    scales, is_cutlass = args.scales, spec.family == "cutlass"
    assert (args.batch, args.epilogue.activation) == (1, 0)
    assert args.b.dtype == DTYPES[spec.dtype_b].code
    for matrix in (scales.b, scales.zeros)[: 1 + bool(scales.zeros.data)]:
        assert (matrix.dtype, matrix.column_stride) == (spec.operand.code, 1)
        alignment = 16 if is_cutlass else 4
        assert matrix.data % alignment == 2 * matrix.row_stride % alignment == 0
        assert matrix.row_stride == 0 or (1 << scales.k_shift) % spec.scale_block[2] == 0
        if not is_cutlass:
            # They are read in pairs.
            memory.matrix(matrix, (1, blocks(args.k, scales.k_shift), args.n + args.n % 2))
    if is_cutlass:
        assert not scales.zeros.data
        assert args.k * DTYPES[spec.dtype_b].bits % (8 * BLOCK_BYTES) == 0
    q = unpacked(memory, args.b, args.k, args.n, in_memory_order=is_cutlass)
    return a @ expanded(memory, scales, args.b, q, TORCH_DTYPES[spec.operand.code])


def run_expand(memory, args):
    dtype = TORCH_DTYPES[args.out.dtype]
    assert dtype in FLOATS[:2]
    q = unpacked(memory, args.weight, args.k, args.n)
    values = expanded(memory, args.scales, args.weight, q, dtype)
    # It writes whole 16 bytes.
    values = torch.nn.functional.pad(values, (0, 0, 0, -args.k % 8), value=torch.nan)
    check_layout(args.out, values.shape, "c", tma=True)
    memory.write(args.out, values)
