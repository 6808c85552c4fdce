"""Runs a plan's steps on CPU memory, from their launch arguments alone.

It knows what each kernel needs and which fields it ignores, and shares no code with the planner.
"""

import ctypes
import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from tests.support.emulator.epilogues import check_dsl_epilogue, run_epilogue
from tests.support.emulator.groups import plain_launches, run_combine, run_gate, run_route, run_take
from tests.support.emulator.heads import run_heads_gemm
from tests.support.emulator.memory import (
    TORCH_DTYPES,
    Memory,
    check_layout,
    element_bytes,
    extent,
    wide_dtype,
)
from tests.support.emulator.quantized import (
    microscaled_product,
    mixed_product,
    run_expand,
    scaled_product,
)
from torch_cutlass.catalog import abi
from torch_cutlass.catalog.dtypes import BY_TORCH_NAME, DTYPES
from torch_cutlass.catalog.epilogues.graph import Epilogue
from torch_cutlass.catalog.geometry import geometry, tile_tokens
from torch_cutlass.catalog.variants import stores_directly
from torch_cutlass.planner.views import View

WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
F32 = DTYPES["f32"].code
GUARD_BYTES = 256
# A NaN in every floating-point type.
POISON = 0xFF
# By argument struct. The emulators of the other kinds of operation add themselves.
OTHER_STEPS = {abi.HeadsGemmArgs: run_heads_gemm}


def add_addends(memory, epilogue, total, *, has_bias=True):
    if has_bias and epilogue.bias.data:
        assert epilogue.bias.row_stride == 0
        total = total + memory.read(epilogue.bias, total.shape)
    if epilogue.c.data:
        total = total + epilogue.beta * memory.read(epilogue.c, total.shape)
    return total


def run_dsl(memory, spec, args, products):
    epilogue, shape = args.epilogue, products[0].shape
    check_dsl_epilogue(memory, spec, args, shape)
    assert bool(args.schedule.partials) == bool(args.schedule.counters)
    if args.schedule.counters:
        counter = memory.tensor(args.schedule.counters, torch.int32, (1,), (1,))
        assert counter.item() == 0
        counter.fill_(1)
        memory.tensor(args.schedule.partials, torch.float32, (1,), (1,)).fill_(torch.nan)
    assert spec.op in ("gemm", "limited_gemm") or epilogue.alpha == 1
    block = (1, 4) if spec.swaps_operands else (16, geometry(spec).out_columns)
    run_epilogue(memory, spec.epilogue, epilogue, products, block)


def check_sm80_style(spec, args):
    """Its grid, and that each vector which it loads or stores is aligned and whole."""
    assert args.batch <= 65535
    assert -(-args.n // (8 * spec.tile[1])) <= 65535
    out, c = args.epilogue.out, args.epilogue.c
    stored = min(spec.alignment, 16 // element_bytes(out)) if spec.schedule == "tensorop" else 1
    for matrix, major, rows, columns, step in (
        (args.a, spec.layout[0], args.m, args.k, spec.alignment),
        (args.b, spec.layout[1], args.k, args.n, spec.alignment),
        *((matrix, "r", args.m, args.n, stored) for matrix in (out, c) if matrix.data),
    ):
        line = (columns, matrix.row_stride) if major == "r" else (rows, matrix.column_stride)
        assert matrix.data % (step * element_bytes(matrix)) == 0
        assert not any(count % step for count in (*line, matrix.batch_stride))


def run_cutlass(memory, spec, args, product):
    epilogue, shape = args.epilogue, product.shape
    assert spec.is_memory_bound or not args.header.dependent_launch
    assert spec.op == "gemm" or not epilogue.activation
    code = DTYPES[spec.dtype_out].code
    assert epilogue.out.dtype == code
    has_tma = spec.uses_tma and not stores_directly(spec)
    addend = spec.operand.code if "c16" in spec.traits else code
    if element_bytes(epilogue.out) == 1:
        addend = DTYPES["f32"].code
    if not spec.is_memory_bound:
        check_layout(epilogue.out, shape, tma=has_tma)
    if spec.scheduler == "streamk":
        blocks = 2 * args.schedule.workers * spec.cluster_size
        size = 4 * blocks * (spec.block_rows * spec.tile[1] + 2) + 256
        memory.tensor(args.schedule.partials, torch.uint8, (size,), (1,)).fill_(POISON)
    if epilogue.c.data:
        assert not spec.no_source
        assert epilogue.c.dtype == addend
        if not spec.is_memory_bound:
            check_layout(epilogue.c, shape, tma=has_tma, rows_may_repeat=True)
    if not spec.uses_tma:
        assert not epilogue.bias.data
        if not spec.is_memory_bound:
            check_sm80_style(spec, args)
    elif epilogue.bias.data:
        assert has_tma
        assert (epilogue.bias.dtype, epilogue.bias.column_stride) == (addend, 1)
    out = add_addends(memory, epilogue, epilogue.alpha * product, has_bias=has_tma)
    if has_tma:
        # A row that ends within 16 bytes is taken to spoil the rest of them.
        spilled = -args.n % (16 // element_bytes(epilogue.out))
        out = F.pad(out, (0, spilled), value=12345)
    memory.write(epilogue.out, out)


def run_gemm(memory, spec, args):
    if not spec.ragged:
        run_plain(memory, spec, args)
        return
    plain = replace(spec, op=spec.dense_op, gathers=False)
    for part in plain_launches(memory, spec, args):
        run_plain(memory, plain if plain.epilogue == spec.epilogue else spec, part)


def run_plain(memory, spec, args):
    if spec.limited_axis and args.groups.index.data:
        limit = memory.tensor(args.groups.index.data, torch.int32, (1,), (1,)).item()
        args = type(args).from_buffer_copy(args)
        args.groups = type(args.groups)()
        setattr(args, spec.limited_axis, min(limit, getattr(args, spec.limited_axis)))
        if limit <= 0:
            return
    assert not any(bytes(args.groups))
    assert args.epilogue.bias.batch_stride == 0
    assert 0 < min(args.batch, args.m, args.n) <= max(args.batch, args.m, args.n) <= 1 << 30
    assert 0 < args.k < 1 << 31
    assert args.schedule.workers > 0
    if spec.is_blackwell:
        assert (args.schedule.cluster_split, args.schedule.stream_k_workers) == (1, 0)
    if args.schedule.is_dynamic:
        assert (spec.family, spec.is_blackwell) == ("dsl", True)
        down = -(-args.m // (spec.block_rows * spec.cluster[0]))
        across = -(-args.n // (spec.block_columns * spec.cluster[1]))
        assert args.schedule.workers == args.batch * down * across
    if spec.schedule == "swapped":
        tokens = tile_tokens(spec, args.m, args.schedule.group)
        assert not args.schedule.along_m
        assert tokens <= spec.tile[0]
        assert (args.schedule.group - 1) * tokens * spec.cluster[0] < args.m
    products = products_of(memory, spec, args)
    if spec.family == "dsl":
        run_dsl(memory, spec, args, products)
    else:
        run_cutlass(memory, spec, args, *products)


def products_of(memory, spec, args):
    if spec.scale_type:
        return [microscaled_product(memory, spec, args)]
    assert not args.global_scale.data

    def operand(matrix, dtype, shape, major):
        assert matrix.dtype == DTYPES[dtype].code
        if spec.schedule != "small":
            check_layout(matrix, shape, major, tma=spec.uses_tma and not spec.alignment)
        if spec.uses_tma and spec.alignment:
            leading = matrix.row_stride if major == "r" else matrix.column_stride
            starts = (matrix.data // element_bytes(matrix), leading, matrix.batch_stride)
            assert not any(x % spec.alignment for x in (*starts, shape[2 if major == "r" else 1]))
        assert matrix.is_conjugate in ((0, 1) if spec.op == "complex_gemm" else (0,))
        values = memory.read(matrix, shape)
        return values.conj_physical() if matrix.is_conjugate else values

    def weight(b, k=args.k):
        return operand(b, spec.dtype_b, (args.batch, k, args.n), spec.layout[1])

    assert spec.is_extended or not any(bytes(args.extension))
    a = operand(args.a, spec.dtype_a, (args.batch, args.m, args.k), spec.layout[0])
    if spec.op == "mixed_gemm":
        return [mixed_product(memory, spec, args, a)]
    if spec.dense_op == "scaled_gemm":
        return [scaled_product(memory, spec, args, a, weight(args.b))]
    assert not any(bytes(args.scales))
    weights = (args.b, args.b_up) if spec.epilogue.products > 1 else (args.b,)
    products = [a @ weight(b) for b in weights]
    if not spec.is_extended:
        return products
    further = args.extension
    assert 0 < further.k < 1 << 31
    a = operand(further.a, spec.dtype_a, (args.batch, args.m, further.k), spec.layout[0])
    weights = (further.b, further.b_up)
    return [x + a @ weight(b, further.k) for x, b in zip(products, weights, strict=False)]


def run_finish(memory, args):
    shape, graph = (args.batch, args.m, args.n), Epilogue.with_id(args.epilogue.id)
    assert args.epilogue.alpha == 1
    assert args.epilogue.c.data or math.isfinite(args.epilogue.beta)
    assert args.terms or not args.takes_maximum

    def total(first):
        if args.terms == 0:
            return torch.zeros(shape, dtype=torch.float64)
        strides = (args.term_stride, first.batch_stride, first.row_stride, first.column_stride)
        terms = memory.tensor(first.data, TORCH_DTYPES[first.dtype], (args.terms, *shape), strides)
        terms = terms.to(wide_dtype(terms.dtype))
        return terms.amax(0) if args.takes_maximum else terms.sum(0)

    products = [total(x) for x in (args.product, args.product_up)[: max(1, graph.products)]]
    block = (args.strip_rows, 4 if TORCH_DTYPES[args.product.dtype] == torch.float64 else 8)
    run_epilogue(memory, graph, args.epilogue, products, block)


def run_copy(memory, args):
    assert 2 <= args.rank <= abi.MAX_COPY_RANK
    word, shape = WORDS[args.element_bytes], args.sizes[: args.rank]
    source = memory.tensor(args.source, word, shape, args.source_strides[: args.rank])
    memory.tensor(args.target, word, shape, args.target_strides[: args.rank]).copy_(source)


def run_clear(memory, args):
    memory.tensor(args.words, torch.int32, (args.count,), (1,)).zero_()


def run_step(entry, spec, arguments, bounds=None):
    """`arguments` are relocated. `spec` matters only if `entry` is a kernel's name."""
    if run := OTHER_STEPS.get(type(arguments)):
        assert arguments.header.size == ctypes.sizeof(arguments)
        run(Memory(bounds), spec, arguments)
        return
    kind, run = {
        "copy": (abi.CopyArgs, run_copy),
        "finish": (abi.FinishArgs, run_finish),
        "clear": (abi.ClearArgs, run_clear),
        "expand": (abi.ExpandArgs, run_expand),
        "route": (abi.RouteArgs, run_route),
        "take": (abi.TakeArgs, run_take),
        "combine": (abi.CombineArgs, run_combine),
        "gate": (abi.GateArgs, run_gate),
    }.get(entry, (abi.GemmArgs, lambda memory, args: run_gemm(memory, spec, args)))
    header = arguments.header
    assert (header.version, header.kind) == (abi.VERSION, kind.KIND)
    assert header.size == ctypes.sizeof(kind)
    assert kind is not abi.GemmArgs or entry == spec.name
    run(Memory(bounds), arguments)


def relocated(step, addresses, scalars):
    arguments = type(step.arguments).from_buffer_copy(step.arguments)
    for relocation in step.relocations:
        position, source = relocation.position, relocation.source
        if source in addresses:
            ctypes.c_uint64.from_buffer(arguments, position).value += addresses[source]
        else:
            ctypes.c_double.from_buffer(arguments, position).value = scalars[source]
    return arguments


def run_plan(plan, tensors, scalars=None):
    """Returns the results. All that the plan allocates starts as NaN, between guard bands."""
    tensors, blocks = dict(tensors), []
    for buffer in plan.results + plan.workspace:
        assert buffer.name not in tensors
        size = extent(buffer.shape, buffer.strides) * buffer.dtype.bytes
        blocks.append(torch.full((size + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8))
        flat = blocks[-1][GUARD_BYTES:-GUARD_BYTES].view(TORCH_DTYPES[buffer.dtype.code])
        tensors[buffer.name] = flat.as_strided(buffer.shape, buffer.strides)
    addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    bounds = [
        (
            tensor.data_ptr(),
            tensor.data_ptr() + extent(tensor.shape, tensor.stride()) * tensor.itemsize,
        )
        for tensor in tensors.values()
    ]
    for step in plan.steps:
        run_step(step.entry, plan.spec, relocated(step, addresses, scalars or {}), bounds)
    for block in blocks:
        assert block[:GUARD_BYTES].eq(POISON).all()
        assert block[-GUARD_BYTES:].eq(POISON).all()
    return [tensors[buffer.name] for buffer in plan.results]


def dtype_of(dtype):
    return BY_TORCH_NAME[str(dtype).removeprefix("torch.")]


def view_of(name, tensor):
    """A meta tensor counts as lying at its storage offset from an aligned address."""
    misalignment = tensor.data_ptr() % 16
    return View(name, dtype_of(tensor.dtype), tuple(tensor.shape), tensor.stride(), 0, misalignment)
