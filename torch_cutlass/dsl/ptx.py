"""Single instructions. Shared-memory addresses are Int32, global ones Int64."""

from collections.abc import Iterable, Sequence

import cutlass
from cutlass import Boolean, Float32, Int16, Int32, Int64, cute
from cutlass._mlir.dialects import llvm

from ..catalog.dtypes import DTYPES, HALF_TYPES
from .control_flow import Value

ELEMENT_TYPES = {name: getattr(cutlass, row.dsl) for name, row in DTYPES.items() if row.dsl}


def vector(kind: str, count: int, first: int = 0) -> str:
    return "{" + ", ".join(f"{{${kind}{first + index}}}" for index in range(count)) + "}"


def effect(code: str, *inputs: Value, outputs: Sequence[type] = (), only_if: Value = None) -> Value:
    if only_if is not None and only_if is not True:
        # A load that is skipped gives zeros: for floats -0.0, which changes no sum.
        zeros = "".join(
            f"mov.b32 {{$w{index}}}, {'0f80000000' if kind is Float32 else 0}; "
            for index, kind in enumerate(outputs)
        )
        code = f"{{ .reg .pred p; setp.ne.b32 p, {{$r{len(inputs)}}}, 0; {zeros}@p {code} }}"
        inputs = (*inputs, Int32(Boolean(only_if)))
    return cute.arch.inline_ptx(code, write_only_types=list(outputs), read_only_args=list(inputs))


def updated(code: str, values: Sequence[Value], *words: Value) -> list[Value]:
    """`code` changes the registers of `values`, from $0 on. `words` start at twice their count."""
    kind, count = type(values[0]), len(values)
    constraints = ["=f" if kind is Float32 else "=r"] * count + [*map(str, range(count))]
    results = llvm.inline_asm(
        llvm.StructType.get_literal([kind.mlir_type] * count),
        [x.ir_value() for x in (*values, *map(Int32, words))],
        code,
        ",".join(constraints + ["r"] * len(words)),
        has_side_effects=True,
    )
    return [kind(llvm.extractvalue(kind.mlir_type, results, [i])) for i in range(count)]


def _pure(code: str, output: type, *inputs: Value) -> Value:
    return cute.arch.inline_ptx(
        code, write_only_types=[output], read_only_args=list(inputs), has_side_effects=False
    )


def float_op(name: str, *inputs: Value) -> Value:
    operands = vector("r", len(inputs))[1:-1]
    return _pure(f"{name}.f32 {{$w0}}, {operands};", Float32, *map(Float32, inputs))


# Each rounding is spelled out, so that no compiler fuses differently in different kernels.
def add(x: Value, y: Value) -> Value:
    return float_op("add.rn", x, y)


def multiply(x: Value, y: Value) -> Value:
    return float_op("mul.rn", x, y)


def fma(x: Value, y: Value, addend: Value) -> Value:
    return float_op("fma.rn", x, y, addend)


def integer_fma(x: Value, factor: Value, addend: Value) -> Value:
    """For the bits of int32 values that lie in FP32 registers, with an Int32 factor. It wraps."""
    code = "{ .reg .b32 x, y; mov.b32 x, {$r0}; mov.b32 y, {$r2}; mad.lo.s32 x, x, {$r1}, y; "
    return _pure(code + "mov.b32 {$w0}, x; }", Float32, x, factor, addend)


def maximum(x: Value, y: Value) -> Value:
    """NaN if either is."""
    return float_op("max.NaN", x, y)


def minimum(x: Value, y: Value) -> Value:
    """Of 32-bit integers."""
    return _pure("min.s32 {$w0}, {$r0}, {$r1};", Int32, Int32(x), Int32(y))


def capped_magnitude(x: Value, cap: float) -> Value:
    return float_op("min.NaN", float_op("abs", x), cap)


def exp2(x: Value) -> Value:
    return float_op("ex2.approx.ftz", x)


def reciprocal(x: Value) -> Value:
    return float_op("rcp.approx.ftz", x)


def paired(name: str, dtype: str, *words: Value) -> Value:
    """Arithmetic on both 16-bit halves of each word."""
    operands = vector("r", len(words))[1:-1]
    return _pure(f"{name}.rn.{dtype}x2 {{$w0}}, {operands};", Int32, *map(Int32, words))


def masked_xor(word: Value, mask: int, bits: int) -> Value:
    """`word & mask ^ bits`, which the compiler would make two instructions of."""
    return _pure(f"lop3.b32 {{$w0}}, {{$r0}}, {mask}, {bits}, 0x6a;", Int32, word)


def pick_bytes(word: Value, selector: Value, other: Value = 0) -> Value:
    """Each hexadecimal digit of `selector` names the source of one byte: 4 to 7 are `other`'s."""
    return _pure("prmt.b32 {$w0}, {$r0}, {$r1}, {$r2};", Int32, word, Int32(other), Int32(selector))


def fp8_to_halves(dtype: str, word: Value) -> Value:
    """Its two low bytes, as FP16."""
    low = "{ .reg .b16 low, high; mov.b32 {low, high}, {$r0}; "
    return _pure(f"{low}cvt.rn.f16x2.{dtype}x2 {{$w0}}, low; }}", Int32, word)


def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    return type(if_true)(cutlass.select_(condition, if_true, type(if_true)(if_false)))


def pinned(value: Value) -> Value:
    """An integer that the compiler keeps in a register, where it would compute it again."""
    return cute.arch.shuffle_sync(value, cute.arch.lane_idx())


def uniform(value: Value) -> Value:
    """Likewise in a uniform register, for what a hot loop needs. All lanes must agree on it."""
    if isinstance(value, Int64):
        low, high = (Int64(uniform(Int32(value >> shift))) for shift in (0, 32))
        return (high << 32) | (low & 0xFFFFFFFF)
    return value if value is None or isinstance(value, int) else cute.arch.make_warp_uniform(value)


def as_float(word: Value) -> Value:
    return _pure("mov.b32 {$w0}, {$r0};", Float32, word)


def pack(dtype: str, values: Sequence[Value]) -> list[Value]:
    """Round to `dtype`: two to a word if it has 16 bits."""
    if dtype == "f32":
        return list(values)
    code = f"cvt.rn.{dtype}x2.f32 {{$w0}}, {{$r1}}, {{$r0}};"
    return [_pure(code, Int32, *values[i : i + 2]) for i in range(0, len(values), 2)]


def pack_bytes(dtype: str, low: Value, high: Value) -> Value:
    """Round two values to an 8-bit type, saturating, into the low half of a word."""
    if dtype == "s8":
        code = ".reg .s32 x, y; cvt.rni.s32.f32 x, {$r0}; cvt.rni.s32.f32 y, {$r1}; "
        code += "cvt.pack.sat.s8.s32.b32 {$w0}, y, x, 0;"
    else:
        code = f".reg .b16 pair; cvt.rn.satfinite.{dtype}x2.f32 pair, {{$r1}}, {{$r0}}; "
        code += "cvt.u32.u16 {$w0}, pair;"
    return _pure(f"{{ {code} }}", Int32, low, high)


def unpack(dtype: str, words: Sequence[Value]) -> list[Value]:
    if dtype == "f32":
        return list(words)
    if dtype == "bf16":
        return [as_float(half) for word in words for half in (word << 16, word & -0x10000)]
    split = "{ .reg .b16 low, high; mov.b32 {low, high}, {$r0}; cvt.f32.f16 {$w0}, "
    return [
        _pure(f"{split}{half}; }}", Float32, word) for word in words for half in ("low", "high")
    ]


def widen(dtype: str, word: Value, is_wide: Value) -> Value:
    """An element that was loaded alone, with 32 bits or, if that has 16, as `dtype`."""
    if dtype not in HALF_TYPES:
        return as_float(word)
    return select(is_wide, as_float(word), unpack(dtype, [word])[0])


def load(space: str, address: Value, bits: int = 32, only_if: Value = None) -> Value:
    code = f"ld.{space}.u{bits} {{$w0}}, [{{$r0}}];"
    return effect(code, address, outputs=[Int32], only_if=only_if)


def store(space: str, address: Value, word: Value, bits: int = 32, only_if: Value = None) -> None:
    effect(f"st.{space}.b{bits} [{{$r0}}], {{$r1}};", address, word, only_if=only_if)


def load_floats(space: str, address: Value, count: int, only_if: Value = None) -> list[Value]:
    code = f"ld.{space}.v{count}.f32 {vector('w', count)}, [{{$r0}}];"
    return list(effect(code, address, outputs=[Float32] * count, only_if=only_if))


def load_words(space: str, address: Value, only_if: Value = None) -> list[Value]:
    code = f"ld.{space}.v4.b32 {vector('w', 4)}, [{{$r0}}];"
    return list(effect(code, address, outputs=[Int32] * 4, only_if=only_if))


def step_address(address: Value, index: Value, stride_bytes: Value) -> Value:
    """One instruction, where 64-bit arithmetic would take six. Both factors are unsigned."""
    code = "mad.wide.u32 {$w0}, {$r0}, {$r1}, {$r2};"
    return _pure(code, Int64, Int32(index), Int32(stride_bytes), address)


def copy_word(target: Value, source: Value, only_if: Value = None) -> None:
    """From global to shared memory, in the background."""
    effect("cp.async.ca.shared.global [{$r0}], [{$r1}], 4;", target, source, only_if=only_if)


def copy_row_part(target: Value, first: Value, row: Value, stride: Value, rows: Value) -> None:
    """Likewise 16 bytes from `first + row * stride`, or zeros unless `row` is below `rows`."""
    effect(
        "{ .reg .pred p; .reg .b64 at; setp.ge.u32 p, {$r2}, {$r4}; "
        "mad.wide.u32 at, {$r2}, {$r3}, {$r1}; cp.async.cg.shared.global [{$r0}], [at], 16, p; }",
        *(target, first, row, stride, rows),
    )


def expect_copies(barrier: Value) -> None:
    """Keeps the barrier's phase open until this lane's words have landed."""
    effect("cp.async.mbarrier.arrive.shared.b64 [{$r0}];", barrier)


def wait_for_copies() -> None:
    effect("cp.async.wait_all;")


def copy_bytes(target: Value, source: Value, count: Value, barrier: Value) -> None:
    """Multiples of 16 bytes from global to shared memory, by TMA. A whole warp calls it."""
    expect = "mbarrier.expect_tx.shared.b64 [{$r3}], {$r2}; "
    copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
    with cute.arch.elect_one():
        effect(expect + copy + "[{$r0}], [{$r1}], {$r2}, [{$r3}];", target, source, count, barrier)


def copy_box(
    target: Value,
    tensor_map: Value,
    at: Sequence[Value],
    barrier: Value,
    receivers: Value = None,
    policy: Value = None,
) -> None:
    """By TMA, to this block or to a mask of `receivers`. A whole warp calls it."""
    name = f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = f"[{{$r0}}], [{{$r1}}, {vector('r', len(at), 3)}], [{{$r2}}]"
    inputs = [Int32(target), tensor_map, barrier, *map(Int32, at)]
    options = (".multicast::cluster", Int16, receivers), (".L2::cache_hint", Int64, policy)
    for word, kind, value in options:
        if value is not None:
            name, operands = name + word, f"{operands}, {{$r{len(inputs)}}}"
            inputs.append(kind(value))
    with cute.arch.elect_one():
        effect(f"{name} {operands};", *inputs)


def store_vector(
    space: str, address: Value, values: Sequence[Value], only_if: Value = None
) -> None:
    code = f"st.{space}.v{len(values)}.b32 [{{$r0}}], {vector('r', len(values), 1)};"
    effect(code, address, *values, only_if=only_if)


def send_floats(
    address: Value, values: Sequence[Value], barrier: Value, only_if: Value = None
) -> None:
    """Four, to another block of the cluster, whose barrier counts their bytes."""
    name = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
    code = f"{name} [{{$r0}}], {vector('r', 4, 2)}, [{{$r1}}];"
    effect(code, address, barrier, *values, only_if=only_if)


def wait_for_stores(pending: int, only_if: Value = None) -> None:
    """Until TMA has read all but this warp's last `pending` groups of stores."""
    effect(f"cp.async.bulk.wait_group.read {pending};", only_if=only_if)


def load_matrices(address: Value) -> list[Value]:
    code = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {vector('w', 4)}, [{{$r0}}];"
    return list(effect(code, address, outputs=[Int32] * 4))


def store_matrices(address: Value, words: Sequence[Value], turned: bool = False) -> None:
    name = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * turned}.shared.b16"
    code = f"{name} [{{$r0}}], {vector('r', 4, 1)};"
    effect(code, address, *words)


def pass_barrier(barrier: Value, threads: int, *, waits: bool) -> None:
    """One of the block's sixteen named barriers."""
    effect(f"bar.{'sync' if waits else 'arrive'} {{$r0}}, {threads};", Int32(barrier))


def in_block(address: Value, rank: Value) -> Value:
    """The same shared-memory address in another block of the cluster."""
    return _pure("mapa.shared::cluster.u32 {$w0}, {$r0}, {$r1};", Int32, address, Int32(rank))


def arrive(barrier: Value, only_if: Value, space: str = "shared") -> None:
    effect(f"mbarrier.arrive.{space}.b64 _, [{{$r0}}];", barrier, only_if=only_if)


def release_to_cluster(barrier: Value, only_if: Value) -> None:
    """An arrival in any block. It orders only this block's shared memory, and so is cheap."""
    effect("fence.release.sync_restrict::shared::cta.cluster;")
    effect(
        "mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [{$r0}];", barrier, only_if=only_if
    )


def send_word(address: Value, word: Value, barrier: Value, only_if: Value) -> None:
    """To any block of the cluster, with one arrival on a barrier there."""
    store("shared::cluster", address, word, only_if=only_if)
    effect(
        "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [{$r0}];", barrier, only_if=only_if
    )


def acquire_from_cluster(barrier: Value, parity: Value) -> None:
    """Like `wait`, for what other blocks did before they arrived."""
    effect(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 "
        "p, [{$r0}], {$r1}; @!p bra again; }",
        barrier,
        Int32(parity),
    )


def expect_bytes(barrier: Value, count: Value) -> None:
    """One arrival for the whole warp."""
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(barrier_pointer(barrier), count)


def wait(barrier: Value, parity: Value) -> None:
    cute.arch.mbarrier_wait(barrier_pointer(barrier), parity)


def init_barriers(barriers: Iterable[Value], arrivals: Value) -> None:
    """By a whole warp."""
    with cute.arch.elect_one():
        for barrier in barriers:
            cute.arch.mbarrier_init(barrier_pointer(barrier), arrivals)


def barrier_pointer(address: Value) -> cute.Pointer:
    return cute.make_ptr(cutlass.Int64, address, cutlass.AddressSpace.smem, assumed_align=8)


def shared_memory() -> Value:
    """The block's dynamic shared memory, aligned for the widest swizzle."""
    address = Int32(cute.arch.get_dyn_smem(cutlass.Int8, alignment=1024).toint())
    # Otherwise the compiler derives it from a slow special register again in every loop.
    return cute.arch.make_warp_uniform(address)


def hand_to_tma() -> None:
    """Order this warp's accesses to shared memory before its next TMA instruction."""
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.sync_warp()


def fetch_add(address: Value, amount: int, order: str, only_if: Value) -> Value:
    code = f"atom.{order}.gpu.global.add.u32 {{$w0}}, [{{$r0}}], {amount};"
    return effect(code, address, outputs=[Int32], only_if=only_if)


def spin_until(address: Value, expected: Value) -> None:
    effect(
        "{ .reg .pred p; .reg .b32 seen; again: ld.acquire.gpu.global.b32 seen, [{$r0}]; "
        "setp.ne.b32 p, seen, {$r1}; @p bra again; }",
        address,
        expected,
    )
