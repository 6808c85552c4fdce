"""The emulated `route`, `take`, `combine` and `gate`, and a grouped launch as plain ones."""

from itertools import groupby, pairwise

import torch

from tests.support import reference
from tests.support.emulator.memory import TORCH_DTYPES, check_layout, element_bytes
from torch_cutlass.catalog import abi
from torch_cutlass.catalog.epilogues.graph import COLUMN
from torch_cutlass.catalog.geometry import geometry


def tiles(size, tile):
    return -(-size // tile)


def table_room(groups, extent, tile_rows):
    return 1 + (min(extent, extent // tile_rows + groups) if tile_rows else groups)


def table_at(memory, address, room):
    assert address % 16 == 0
    return memory.tensor(address, torch.int32, (room, 4), (4, 1))


def run_route(memory, args):
    assert 0 < args.groups <= 1024
    assert 0 < args.extent < 1 << 30
    assert TORCH_DTYPES[args.offs.dtype] == torch.int32
    spans, start, parts = [], 0, max(args.parts, 1)
    assert args.groups % parts == 0
    for given in memory.matrix(args.offs, (1, 1, args.groups // parts)).flatten().tolist():
        end = min(max(start, given), args.extent)
        cuts = [start + (end - start) * part // parts for part in range(parts + 1)]
        for span in pairwise(cuts):
            spans.append((len(spans), *span))
        start = end
    entries = []
    if args.tile_rows:
        for span in spans:
            entries += [(*span, len(entries))] * tiles(span[2] - span[1], args.tile_rows)
    else:
        entries = sorted(((*s, 0) for s in spans if s[2] > s[1]), key=lambda e: e[1] - e[2])
    table = table_at(memory, args.table, table_room(args.groups, args.extent, args.tile_rows))
    table[: 1 + len(entries)] = torch.tensor([(len(entries), 0, 0, 0), *entries])

    for output in (matrix for matrix in args.zeroed if matrix.data):
        assert output.column_stride == 1
        if args.tile_rows:
            assert args.m == args.extent
            memory.matrix(output, (1, args.m, args.n))[:, start:] = 0
        else:
            empty = [group for group, first, end in spans if first == end]
            memory.matrix(output, (args.groups, args.m, args.n))[empty] = 0


def rows_at(memory, source, rows, n, index):
    """With zeros for an index that is out of range."""
    assert index.dtype in (torch.int32, torch.int64)
    dtype = TORCH_DTYPES[source.dtype]
    taken = torch.zeros(*index.shape, n * dtype.itemsize, dtype=torch.uint8)
    if rows and n:
        is_valid = (index >= 0) & (index < rows)
        packed = torch.empty(rows, n, dtype=dtype).copy_(memory.matrix(source, (1, rows, n))[0])
        taken[is_valid] = packed.view(torch.uint8)[index[is_valid]]
    return taken.view(dtype) if n else torch.zeros(*index.shape, 0, dtype=dtype)


def weighted(memory, args, rows, index, shape):
    """In FP64. The weight of a row that does not exist is not looked at."""
    if not args.weights.data:
        return rows.double()
    weights = memory.read(args.weights, shape).reshape(index.shape)
    return rows.double() * weights.where((index >= 0) & (index < args.source_rows), 0)[..., None]


def run_take(memory, args):
    assert args.out.dtype == args.source.dtype
    index = memory.matrix(args.index, (1, 1, args.m)).flatten()
    rows = rows_at(memory, args.source, args.source_rows, args.n, index)
    if args.dots.data:
        partners = memory.read(args.partners, (1, args.m, args.n))[0] if args.n else 0
        memory.write(args.dots, (rows.double() * partners).sum(1)[None, None])
    if args.weights.data:
        rows = weighted(memory, args, rows, index, (1, 1, args.m))
    if args.n:
        memory.matrix(args.out, (1, args.m, args.n)).copy_(rows)


def run_combine(memory, args):
    total = torch.zeros(1, args.m, args.n, dtype=torch.float64)
    if args.terms:
        shape = (1, 1 if args.bounds.data else args.m, args.terms)
        positions = memory.matrix(args.positions, shape)[0]
        rows = rows_at(memory, args.source, args.source_rows, args.n, positions)
        terms = weighted(memory, args, rows, positions, shape)
        if args.bounds.data:
            bounds = memory.matrix(args.bounds, (1, 1, args.m + 1)).flatten().tolist()
            for row in range(args.m):
                total[0, row] = terms[0, bounds[row] : bounds[row + 1]].sum(0)
        else:
            total[0] = terms.sum(1)
    memory.write(args.out, total)


def run_gate(memory, args):
    form = args.alpha, args.limit, args.offset, bool(args.is_interleaved)
    pre = memory.read(args.pre, (1, args.m, 2 * args.n))[0]
    results = {"hidden": reference.clamped_gate(pre, *form)}
    if args.dots.data:
        grad = memory.read(args.grad, (1, args.m, args.n))[0]
        weights = memory.read(args.weights, (1, 1, args.m)).flatten()
        grad_pre, dots, hidden = reference.clamped_gate_grad(grad, pre, weights, *form)
        results = {"grad_pre": grad_pre, "dots": dots[None], "hidden": hidden}
    for name, value in results.items():
        if value.numel():
            memory.write(getattr(args, name), value[None])


def check_schedule(memory, spec, args, room):
    schedule, workspace = args.schedule, args.groups.workspace
    assert schedule.workers > 0
    assert schedule.group > 0
    assert not any((schedule.stream_k_workers, schedule.partials, schedule.counters))
    if spec.schedule == "decode":
        assert schedule.workers == (room - 1) * tiles(args.n, geometry(spec).out_columns)
    else:
        assert schedule.cluster_split == 1
    if schedule.is_dynamic:
        down = 1 if spec.ragged == "m" else tiles(args.m, spec.block_rows * spec.cluster[0])
        across = tiles(args.n, spec.block_columns * spec.cluster[1])
        assert schedule.workers == (room - 1) * down * across
    if spec.family == "cutlass":
        assert not args.epilogue.c.data
        assert (args.epilogue.alpha, args.epilogue.activation) == (1, 0)
        size = 512 * schedule.workers * spec.cluster_size + 128 * args.batch
        memory.tensor(workspace, torch.uint8, (size,), (1,)).fill_(0xFF)


def spans_in_table(memory, spec, args):
    """Each group that is not empty, with its start and end."""
    tile_rows = spec.block_rows * spec.cluster[0] if spec.ragged == "m" else 0
    extent = args.m if tile_rows else args.k // 128 if spec.has_k_blocks else args.k
    room = table_room(args.batch, extent, tile_rows)
    check_schedule(memory, spec, args, room)
    (count, *_), *entries = table_at(memory, args.groups.table, room).tolist()
    assert 0 <= count < room, "no table was made"
    position = 0
    for (group, start, end, first), repeats in groupby(entries[:count]):
        assert 0 <= group < args.batch
        assert 0 <= start < end <= extent
        if tile_rows:
            assert (first, len(list(repeats))) == (position, tiles(end - start, tile_rows))
            position += tiles(end - start, tile_rows)
        yield group, start, end


def gathered(memory, args):
    """A stand-in for `a` that holds the indexed rows."""
    a, index, rows = args.a, args.groups.index, args.groups.source_rows
    check_layout(a, (1, rows, args.k), tma=True)
    assert args.k % 8 == 0
    assert 2 * a.row_stride < 1 << 32
    assert 0 < rows < 1 << 30
    assert index.data or rows == args.m
    index = memory.matrix(index, (1, 1, args.m)).flatten() if index.data else torch.arange(rows)
    return rows_at(memory, a, rows, args.k, index)


def outputs_of(spec, args):
    outputs = (x for x in spec.epilogue.outputs if not x.reduction)
    matrices = (spec.epilogue.field(args.epilogue, x.name) for x in outputs)
    return [matrix for matrix in matrices if matrix.data]


def narrowed(spec, args, group, start, end):
    """The arguments of one group's product."""
    part = abi.GemmArgs.from_buffer_copy(args)
    epilogue = part.epilogue
    like_out = [epilogue.c, epilogue.out, *epilogue.ports[: len(spec.epilogue.slots)]]
    if spec.ragged == "m":
        part.m = end - start
        cut = [(matrix, matrix.row_stride) for matrix in (part.a, part.scales.a, *like_out)]
        by_group = [part.b, part.b_up, part.scales.b, epilogue.bias]
    elif spec.has_k_blocks:
        of_a, of_b = part.scales.a, part.scales.b
        part.k = 128 * (end - start)
        for scale, stride in ((of_a, of_a.column_stride), (of_b, of_b.row_stride)):
            scale.data += 4 * start * stride
        cut, by_group = [(part.a, 128), (part.b, 128)], [*like_out, of_a, of_b]
    else:
        part.k = end - start
        cut = [(part.a, part.a.column_stride), (part.b, part.b.row_stride)]
        by_group = [*like_out, epilogue.bias]
    for matrix, stride in cut:
        assert matrix.batch_stride == 0
        if matrix.data:
            matrix.data += start * stride * element_bytes(matrix)
    for matrix in (matrix for matrix in by_group if matrix.data):
        matrix.data += group * matrix.batch_stride * element_bytes(matrix)
        matrix.batch_stride = 0
    part.batch, part.groups = 1, abi.Groups()
    part.schedule.tma_stores = part.schedule.is_dynamic = 0
    return part


def check_zero_fill(memory, spec, args):
    """TMA reads the first 128 KiB of a map that spans them, and these have a tile of rows more."""
    operands = ((args.a, args.m, args.a.column_stride), (args.b, args.n, args.b.row_stride))
    for matrix, width, stride in operands:
        if 2 * ((args.k + spec.tile[2] - 2) * stride + width) >= 1 << 17:
            memory.tensor(matrix.data, torch.uint8, (1 << 17,), (1,))


def plain_launches(memory, spec, args):
    """Each must be run before the next is asked for."""
    assert 0 < args.batch <= 1024
    assert 0 < min(args.m, args.n, args.k) <= max(args.m, 2 * args.n, args.k) < 1 << 30
    assert spec.gathers or not args.groups.index.data
    assert all(x.kind == COLUMN and spec.ragged == "m" for x in spec.epilogue.reductions)
    check_layout(args.b, (args.batch, args.k, args.n), spec.layout[1], tma=True)
    if spec.ragged == "k" and spec.family == "dsl" and not spec.has_k_blocks:
        check_zero_fill(memory, spec, args)
    is_persistent = spec.schedule != "decode"
    for output in outputs_of(spec, args) if is_persistent else ():
        check_layout(output, (args.batch, args.m, args.n), tma=True)

    args = abi.GemmArgs.from_buffer_copy(args)
    if spec.gathers:
        rows = gathered(memory, args)
        args.a.data, args.a.row_stride = rows.data_ptr(), args.k
        if memory.bounds is not None:
            memory.bounds = [*memory.bounds, (rows.data_ptr(), rows.data_ptr() + rows.nbytes)]
    for span in spans_in_table(memory, spec, args):
        yield (part := narrowed(spec, args, *span))
        for output in outputs_of(spec, part) if is_persistent else ():
            # A row that ends within 16 bytes is taken to spoil the rest of them.
            width = part.n + -part.n % (16 // element_bytes(output))
            memory.matrix(output, (1, part.m, width))[..., part.n :] = 12345
