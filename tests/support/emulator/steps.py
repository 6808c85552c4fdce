"""Runs a plan's steps on CPU memory, from their launch arguments alone.

It knows what each kernel needs and which fields it ignores, and shares no code with the planner.
"""

import ctypes
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from tests.support.emulator.groups import plain_launches, run_combine, run_route, run_take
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
from torch_cutlass.catalog import abi, support_abi
from torch_cutlass.catalog.dtypes import BY_TORCH_NAME, DTYPES
from torch_cutlass.catalog.operations import OPERATIONS, STRIP_ROWS
from torch_cutlass.catalog.variants import stores_directly
from torch_cutlass.planner.views import View

WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
OPERATION_NAMES = {op.code: name for name, op in OPERATIONS.items() if op.pack == "gemm"}
ACTIVATIONS = (torch.clone, F.relu, F.gelu, partial(F.gelu, approximate="tanh"), F.silu)
F32 = DTYPES["f32"].code
GUARD_BYTES = 256
# A NaN in every floating-point type.
POISON = 0xFF
# By argument struct. The emulators of the other kinds of operation add themselves.
OTHER_STEPS = {}


def derivative(activation, x):
    return torch.func.vjp(activation, x)[1](torch.ones_like(x))[0]


def run_epilogue(memory, epilogue, operation, product, product_up):
    """`product` has alpha applied. Returns `out` before it is rounded."""
    shape, activation = product.shape, ACTIVATIONS[epilogue.activation]
    if operation == "gemm":
        pre = add_addends(memory, epilogue, product)
        written = {"out": activation(pre), "pre": pre}
    elif operation == "gated_gemm":
        written = {"out": activation(product) * product_up, "pre": product, "pre_up": product_up}
    else:
        pre = memory.read(epilogue.pre, shape)
        written = {"out": product * derivative(activation, pre)}
        if operation == "gate_grad":
            written["out"] = written["out"] * memory.read(epilogue.pre_up, shape)
            written["out_up"] = product * activation(pre)
    for role, values in written.items():
        if role.startswith("out") or getattr(epilogue, role).data:
            memory.write(getattr(epilogue, role), values)
    return written["out"]


def add_addends(memory, epilogue, total, *, has_bias=True):
    if has_bias and epilogue.bias.data:
        assert epilogue.bias.row_stride == 0
        total = total + memory.read(epilogue.bias, total.shape)
    if epilogue.c.data:
        total = total + epilogue.beta * memory.read(epilogue.c, total.shape)
    return total


def check_dsl_epilogue(memory, spec, args, shape):
    epilogue = args.epilogue
    assert epilogue.operation == OPERATIONS[spec.op].code
    narrow, operation = DTYPES[spec.dtype_out].code, OPERATION_NAMES[epilogue.operation]
    dtypes = (narrow, F32) if operation == "gemm" and spec.dtype_out != "s32" else (narrow,)
    inputs, outputs = {
        "gemm": (["c"], ["out", "pre"]),
        "gated_gemm": ([], ["out", "pre", "pre_up"]),
        "activation_grad": (["pre"], ["out"]),
        "gate_grad": (["pre", "pre_up"], ["out", "out_up"]),
    }[operation]
    inputs, outputs = (
        [getattr(epilogue, role) for role in roles if getattr(epilogue, role).data]
        for roles in (inputs, outputs)
    )
    assert all(matrix.dtype in dtypes for matrix in inputs + outputs)
    assert all(matrix.dtype == epilogue.out.dtype for matrix in outputs)
    assert not epilogue.bias.data or epilogue.bias.dtype in dtypes
    assert not epilogue.bias.data or element_bytes(epilogue.bias) > 1
    if spec.schedule == "decode":
        return
    for matrix in inputs:
        check_layout(matrix, shape, tma=True, rows_may_repeat=spec.op == "gemm")
    for matrix in outputs:
        is_byte = element_bytes(matrix) == 1
        check_layout(matrix, shape, tma=args.schedule.tma_stores or is_byte)
        if args.schedule.tma_stores or is_byte:
            # A row that ends within 16 bytes is taken to spoil the rest of them.
            width = args.n + -args.n % (16 // element_bytes(matrix))
            spoilt = memory.matrix(matrix, (*shape[:2], width))[..., args.n :]
            assert not spoilt.numel() or DTYPES[spec.dtype_out].bits == 8
            spoilt.copy_(torch.tensor(99))


def run_dsl(memory, spec, args, products):
    epilogue, shape = args.epilogue, products[0].shape
    check_dsl_epilogue(memory, spec, args, shape)
    assert bool(args.schedule.partials) == bool(args.schedule.counters)
    if args.schedule.counters:
        counter = memory.tensor(args.schedule.counters, torch.int32, (1,), (1,))
        assert counter.item() == 0
        counter.fill_(1)
        memory.tensor(args.schedule.partials, torch.float32, (1,), (1,)).fill_(torch.nan)
    alpha = epilogue.alpha if spec.op == "gemm" else 1
    operation = OPERATION_NAMES[epilogue.operation]
    out = run_epilogue(memory, epilogue, operation, alpha * products[0], products[-1])
    if spec.op == "activation_grad" and epilogue.strip_sums.data:
        assert epilogue.strip_sums.dtype == F32
        assert epilogue.strip_sums.column_stride == 1
        sums = [strip.sum(1) for strip in out.split(STRIP_ROWS, dim=1)]
        memory.write(epilogue.strip_sums, torch.stack(sums, dim=1))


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
    is_gemv = spec.schedule == "gemv"
    assert is_gemv or not args.header.dependent_launch
    assert spec.op == "gemm" or not epilogue.activation
    code = DTYPES[spec.dtype_out].code
    assert epilogue.out.dtype == code
    has_tma = spec.uses_tma and not stores_directly(spec)
    addend = spec.operand.code if "c16" in spec.traits else code
    if element_bytes(epilogue.out) == 1:
        addend = DTYPES["f32"].code
    if not is_gemv:
        check_layout(epilogue.out, shape, tma=has_tma)
    if spec.scheduler == "streamk":
        blocks = 2 * args.schedule.workers * spec.cluster_size
        size = 4 * blocks * (spec.block_rows * spec.tile[1] + 2) + 256
        memory.tensor(args.schedule.partials, torch.uint8, (size,), (1,)).fill_(POISON)
    if epilogue.c.data:
        assert not spec.no_source
        assert epilogue.c.dtype == addend
        if not is_gemv:
            check_layout(epilogue.c, shape, tma=has_tma, rows_may_repeat=True)
    if not spec.uses_tma:
        assert not epilogue.bias.data
        if not is_gemv:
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
    if spec.ragged:
        plain = replace(spec, op=spec.dense_op, gathers=False)
        for part in plain_launches(memory, spec, args):
            run_gemm(memory, plain, part)
        return
    assert not any(bytes(args.groups))
    assert args.epilogue.bias.batch_stride == 0
    assert 0 < min(args.batch, args.m, args.n) <= max(args.batch, args.m, args.n) <= 1 << 30
    assert 0 < args.k < 1 << 31
    assert args.schedule.workers > 0
    if spec.is_blackwell:
        assert (args.schedule.cluster_split, args.schedule.sharers) == (1, 0)
    if args.schedule.is_dynamic:
        assert (spec.family, spec.is_blackwell) == ("dsl", True)
        down = -(-args.m // (spec.block_rows * spec.cluster[0]))
        across = -(-args.n // (spec.block_columns * spec.cluster[1]))
        assert args.schedule.workers == args.batch * down * across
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
        check_layout(matrix, shape, major, tma=spec.uses_tma and not spec.alignment)
        if spec.uses_tma and spec.alignment:
            leading = matrix.row_stride if major == "r" else matrix.column_stride
            starts = (matrix.data // element_bytes(matrix), leading, matrix.batch_stride)
            assert not any(x % spec.alignment for x in (*starts, shape[2 if major == "r" else 1]))
        assert matrix.is_conjugate in ((0, 1) if spec.op == "complex_gemm" else (0,))
        values = memory.read(matrix, shape)
        return values.conj_physical() if matrix.is_conjugate else values

    def weight(b):
        return operand(b, spec.dtype_b, (args.batch, args.k, args.n), spec.layout[1])

    a = operand(args.a, spec.dtype_a, (args.batch, args.m, args.k), spec.layout[0])
    if spec.op == "mixed_gemm":
        return [mixed_product(memory, spec, args, a)]
    if spec.op == "scaled_gemm":
        return [scaled_product(memory, spec, args, a, weight(args.b))]
    assert not any(bytes(args.scales))
    weights = (args.b, args.b_up) if spec.op == "gated_gemm" else (args.b,)
    return [a @ weight(b) for b in weights]


def run_finish(memory, args):
    shape, operation = (args.batch, args.m, args.n), OPERATION_NAMES[args.epilogue.operation]
    assert args.product.dtype in TORCH_DTYPES
    assert not args.epilogue.strip_sums.data

    def total(first):
        if args.terms == 0:
            return torch.zeros(shape, dtype=torch.float64)
        strides = (args.term_stride, first.batch_stride, first.row_stride, first.column_stride)
        terms = memory.tensor(first.data, TORCH_DTYPES[first.dtype], (args.terms, *shape), strides)
        return terms.to(wide_dtype(terms.dtype)).sum(0)

    product_up = total(args.product_up) if operation == "gated_gemm" else None
    run_epilogue(memory, args.epilogue, operation, total(args.product), product_up)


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
        "expand": (support_abi.ExpandArgs, run_expand),
        "route": (support_abi.RouteArgs, run_route),
        "take": (support_abi.TakeArgs, run_take),
        "combine": (support_abi.CombineArgs, run_combine),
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
