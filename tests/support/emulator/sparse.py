"""The sparse kernel, from its launch arguments. Importing this adds it to the emulator.

It decodes `meta` by the formulas of docs/sparse.md, and shares no code with the ops.
"""

import torch

from tests.support.emulator.memory import TORCH_DTYPES, check_layout
from tests.support.emulator.steps import OTHER_STEPS
from torch_cutlass.catalog.abi import SparseArgs
from torch_cutlass.catalog.dtypes import DTYPES

# By the bytes of an element: the columns of a group, and the groups in a row of a block.
GROUPS = {1: (4, 32), 2: (4, 16), 4: (2, 16)}


def nibble_in_block(element_bytes, row, group):
    if element_bytes == 1:
        return 32 * row + group
    return (
        256 * (row // 16)
        + 128 * (group // 4 % 2)
        + 16 * (row % 8)
        + 8 * (group // 8)
        + 4 * (row // 8 % 2)
        + group % 4
    )


def decoded(values, meta, k):
    """In FP64. `meta` has a row for each block of K."""
    width, per_block = GROUPS[values.itemsize]
    m, groups = values.shape[0], -(-k // width)
    row, group = torch.arange(m)[:, None], torch.arange(groups)
    nibble = nibble_in_block(values.itemsize, row % 64, group % per_block)
    nibble = nibble + row // 64 * 64 * per_block
    codes = meta[group // per_block, nibble // 2].long() >> nibble % 2 * 4 & 0xF
    places = torch.stack((codes & 3, codes >> 2), -1)
    assert (places[..., 0] < places[..., 1]).all(), "WGMMA takes rising places only"
    if width == 2:
        assert ((codes == 0b0100) | (codes == 0b1110)).all()
        places = places[..., :1] // 2
    dense = torch.zeros(m, groups, width, dtype=torch.float64)
    return dense.scatter(2, places, values.double().reshape(places.shape)).flatten(1)[:, :k]


def check_schedule(spec, args):
    sizes = zip((args.m, args.n), spec.tile, spec.cluster, strict=False)
    tiles_m, tiles_n = (-(-size // (tile * blocks)) for size, tile, blocks in sizes)
    schedule = args.schedule
    assert 1 <= schedule.workers <= tiles_m * tiles_n
    assert schedule.group.bit_count() == 1
    assert (tiles_n if schedule.along_m else tiles_m) % schedule.group == 0


def run_sparse(memory, spec, args):
    m, n, k, size = args.m, args.n, args.k, spec.operand.bytes
    assert args.header.kind == SparseArgs.KIND
    assert not args.header.dependent_launch
    assert max(m, n, k) < 1 << 30
    check_schedule(spec, args)
    width, per_block = GROUPS[size]
    groups = -(-k // width)
    tensors = []
    for matrix, shape, major, dtype in (
        (args.values, (m, groups * width // 2), spec.layout[0], spec.dtype_a),
        (args.meta, (-(-groups // per_block), -(-m // 64) * 32 * per_block), "r", "u8"),
        (args.b, (k, n), spec.layout[1], spec.dtype_b),
        (args.out, (m, n), "r", spec.dtype_out),
    ):
        assert matrix.dtype == DTYPES[dtype].code
        assert matrix.batch_stride == 0
        check_layout(matrix, (1, *shape), major, tma=True)
        tensors.append(memory.matrix(matrix, (1, *shape))[0])
    values, meta, b, out = tensors

    a, b = decoded(values, meta, k), b.double()
    product = a @ b
    if not b.isfinite().all():  # A zero that was dropped multiplies nothing.
        is_kept = decoded(torch.ones_like(values), meta, k) != 0
        product = (a[..., None] * b).where(is_kept[..., None], 0).sum(1)
    if args.bias.data:
        product += memory.tensor(args.bias.data, TORCH_DTYPES[args.out.dtype], (m, 1), (1, 1))
    # A row that ends within 16 bytes is taken to spoil the rest of them.
    memory.matrix(args.out, (1, m, n + -n % (16 // out.itemsize))).fill_(99)
    memory.write(args.out, product[None])


OTHER_STEPS[SparseArgs] = run_sparse
