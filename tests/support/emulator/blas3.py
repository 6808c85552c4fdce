"""The BLAS 3 kernels and `mirror`, run on the CPU from their launch arguments."""

import torch

from tests.support.blas3_cases import by_definition
from tests.support.cases import wide
from tests.support.emulator import steps as emulator
from tests.support.emulator.memory import check_layout
from tests.support.reference import square_of
from torch_cutlass.catalog import abi
from torch_cutlass.catalog.dtypes import DTYPES


def read(memory, matrix, shape):
    return wide(memory.matrix(matrix, shape)).clone()


def factors(memory, spec, args):
    shapes = ((args.batch, args.m, args.k), (args.batch, args.k, args.n))
    assert 0 < min(*shapes[0], args.n) <= max(*shapes[0], args.n) < 1 << 30
    for matrix, shape, major in zip((args.a, args.b), shapes, spec.layout, strict=True):
        assert matrix.dtype == DTYPES[spec.dtype_a].code
        check_layout(matrix, shape, major, tma=spec.uses_tma)
        yield read(memory, matrix, shape)


def run_mirror(memory, _, args):
    shape, form = (args.batch, args.m, args.n), args.form
    out = memory.matrix(args.out, shape)
    narrows = out.itemsize == 2 and args.source.dtype == emulator.F32
    assert not args.source.data or args.source.dtype == args.out.dtype or narrows
    whole = read(memory, args.source, shape) if args.source.data else wide(out.new_zeros(shape))
    whole = whole.conj() if args.conjugates else whole
    if form == abi.GENERAL:
        assert out.is_complex()
        assert not args.c.data
    else:
        assert args.m == args.n
        if form == abi.SYMMETRISED:
            whole = whole + (whole.mH if args.is_hermitian else whole.mT)
        op = "trmm" if form >= abi.TRIANGULAR else "symm"
        whole = square_of(op, whole, False, args.is_hermitian, form == abi.UNIT_TRIANGULAR)
    if args.c.data:
        assert args.c.dtype == args.out.dtype
        whole = whole + args.beta * read(memory, args.c, shape)
    out.copy_(whole)


def run_cutlass(memory, spec, args):
    assert not args.header.dependent_launch
    assert max(args.batch, -(-args.n // (8 * spec.tile[1]))) <= 65535
    shape, traits = (args.batch, args.m, args.n), spec.traits
    check_layout(args.out, shape)
    assert args.out.dtype == DTYPES[spec.dtype_out].code
    out, (a, b) = memory.matrix(args.out, shape), factors(memory, spec, args)
    flags = {"hermitian": "hermitian" in traits}
    if spec.op in ("symm", "trmm"):
        flags |= {"left": "left" in traits, "upper": "upper" in traits}
        pair = (a, b) if flags["left"] else (b, a)
        product = by_definition(spec.op, *pair, unit_diagonal="unit" in traits, **flags)
        out.copy_(args.alpha * product)
        return
    assert args.m == args.n
    pair = (a,) if spec.op == "syrk" else (a, b.mT)
    product = by_definition(spec.op, *pair, alpha=args.alpha, **flags)
    product = product.conj() if flags["hermitian"] and spec.layout == "cr" else product
    is_lower = torch.ones(shape, dtype=torch.bool).tril()
    out.copy_(torch.where(is_lower.mT if "upper" in traits else is_lower, product, out))


def check_schedule(memory, spec, args, tiles):
    schedule = args.schedule
    if schedule.cluster_split > 1:
        assert (schedule.workers, schedule.stream_k_workers) == (tiles, 0)
        return
    split = tiles - schedule.whole_tiles
    assert 0 <= split <= schedule.stream_k_workers <= schedule.workers
    assert bool(split) == bool(schedule.stream_k_workers) == bool(schedule.counters)
    if split:
        blocks = spec.cluster_size
        floats = (schedule.stream_k_workers + split) * blocks * spec.tile[0] * spec.tile[1]
        memory.tensor(schedule.partials, torch.float32, (floats,), (1,)).fill_(torch.nan)
        counters = memory.tensor(schedule.counters, torch.int32, (split * blocks,), (1,))
        assert not counters.any()
        counters.fill_(1)


def run_gemm(memory, spec, args):
    if spec.op != "triangular_gemm":
        emulator.run_gemm(memory, spec, args)
        return
    epilogue, shape = args.epilogue, (args.batch, args.m, args.n)
    assert args.m == args.n
    assert not any((epilogue.c.data, epilogue.bias.data, epilogue.activation))
    assert epilogue.out.dtype in (DTYPES[spec.dtype_out].code, emulator.F32)
    check_layout(epilogue.out, shape, tma=args.schedule.tma_stores)
    tile = torch.arange(args.n) // (spec.tile[0] * spec.cluster[0])
    side = int(tile[-1]) + 1
    check_schedule(memory, spec, args, args.batch * side * (side + 1) // 2)

    product = epilogue.alpha * torch.matmul(*factors(memory, spec, args))
    out = memory.matrix(epilogue.out, shape)
    if args.schedule.tma_stores:
        # A row that ends within 16 bytes is taken to spoil the rest of them.
        width = args.n + -args.n % (16 // out.itemsize)
        assert width <= epilogue.out.row_stride
        memory.matrix(epilogue.out, (*shape[:2], width))[..., args.n :] = torch.nan
    out.copy_(torch.where(tile[:, None] >= tile, product, out))
    if (mirror := spec.epilogue.field(epilogue, "mirror")).data:
        assert args.schedule.tma_stores
        assert (out.itemsize, bytes(mirror)) == (2, bytes(epilogue.out))
        out.copy_(torch.where(tile[:, None] < tile, product.mT, out))


STEPS = {abi.MirrorArgs: run_mirror, abi.Blas3Args: run_cutlass, abi.GemmArgs: run_gemm}
