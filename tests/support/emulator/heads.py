"""The kernel for q, k and v, from its launch arguments."""

import torch
import torch.nn.functional as F

from tests.support.emulator.memory import TORCH_DTYPES, check_layout


def run_heads_gemm(memory, spec, args):
    m, k, dim, tokens = args.m, args.k, args.head_dim, args.tokens
    assert dim in (64, 128, 256)
    assert m % tokens == 0
    parts, batch, width = (args.query, args.key, args.value), m // tokens, spec.tile[1]
    schedule, rows = args.schedule, spec.tile[0] * spec.cluster[0]
    assert (args.batch, schedule.cluster_split, schedule.stream_k_workers) == (1, 1, 0)
    assert 0 < schedule.workers <= schedule.whole_tiles == -(-m // rows) * (args.n // width)
    ends = [part.first + part.width + -part.width % width for part in parts]
    assert [part.first for part in parts] + [args.n] == [0, *ends]

    def read(matrix, *shape, major="r", rows_may_repeat=False):
        assert matrix.dtype == spec.operand.code
        check_layout(matrix, shape, major, tma=True, rows_may_repeat=rows_may_repeat)
        return memory.read(matrix, shape)

    def store(address, part, values):
        strides = (part.out.batch_stride, part.out.row_stride, part.head_stride, 1)
        assert address % 16 == 0
        assert not any(stride % 8 for stride in strides[:3])
        memory.tensor(address, TORCH_DTYPES[part.out.dtype], values.shape, strides).copy_(values)

    a = read(args.a, 1, m, k)
    for part in parts:
        x = a @ read(part.weight, 1, k, part.width, major="c")
        if part.bias.data:
            x += read(part.bias, 1, 1, part.width)
        x = x.view(batch, tokens, -1, dim)
        if part.saved:
            store(part.saved, part, x)
        if part.has_norm:
            x = F.rms_norm(x, (dim,), eps=part.eps)
            if part.norm_weight.data:
                x *= read(part.norm_weight, 1, 1, dim) + part.offset
        if part.turns:
            half, far = dim // 2, args.table_half
            cos, sin = (
                read(table, batch, tokens, far + half, rows_may_repeat=True)[:, :, None]
                for table in (args.cos, args.sin)
            )
            first, second = x.chunk(2, -1)
            near = first * cos[..., :half] - second * sin[..., :half]
            x = torch.cat([near, second * cos[..., far:] + first * sin[..., far:]], -1)
        store(part.out.data, part, x)
