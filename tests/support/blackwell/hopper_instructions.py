"""Stand-ins that let Hopper run the Blackwell kernel, written from the PTX manual.

They decode the real descriptors, and keep tensor memory in global memory. Each is done when it
returns, so they check values and addresses; warp_model.py checks what is asynchronous.
"""

from contextlib import contextmanager
from types import SimpleNamespace

from cutlass import Float32, Int32, Int64, cute
from cutlass._mlir.dialects import nvvm

from torch_cutlass.dsl import ptx
from torch_cutlass.dsl.control_flow import Variable, branches, loop, when

MOST_SMS = 144
SM_BYTES = 128 * 512 * 4
# Of a dynamic schedule, one cluster in this many runs. It takes the others' tiles, backwards.
TEAM = 5
TYPES = {
    "f16": ("f16", "bf16"),
    "tf32": (None, None, "tf32"),
    "f8f6f4": ("e4m3", "e5m2"),
    "mxf8f6f4": ("e4m3", "e5m2"),
    "i8": ("u8", "s8"),
    "mxf4": (None, "e2m1"),
    "mxf4nvf4": (None, "e2m1"),
}
BITS = {"f16": 16, "bf16": 16, "tf32": 32, "e2m1": 4}

kernel = SimpleNamespace()


@contextmanager
def running(spec, args):
    """Round all that a block does."""
    kernel.blocks, kernel.workers = spec.cluster_size, args.schedule.workers
    kernel.rank, kernel.cluster = cute.arch.block_idx_in_cluster(), cute.arch.cluster_idx()[0]
    kernel.lane = cute.arch.lane_idx()
    declaration = f".global .align 16 .b8 lanes[{MOST_SMS * SM_BYTES}];"
    kernel.memory = ptx.effect(f"{{ {declaration} mov.u64 {{$w0}}, lanes; }}", outputs=[Int64])
    kernel.sm = Int32(nvvm.read_ptx_sreg_smid(Int32.mlir_type))
    kernel.left = Variable(ptx.minimum(TEAM, kernel.workers - kernel.cluster))
    with when((args.schedule.is_dynamic == 0) | (kernel.cluster % TEAM == 0)):
        yield


def _require(condition):
    ptx.effect("trap;", only_if=~condition)


def _fence():
    ptx.effect("fence.acq_rel.gpu;")
    cute.arch.sync_warp()


def _shared(address, block, bits=32):
    """In this block, or in the one after it."""
    if kernel.blocks == 1:
        return ptx.load("shared", address, bits)
    return ptx.load("shared::cluster", ptx.in_block(address, kernel.rank + block), bits)


def _lanes(block):
    sm = _shared(kernel.slot + 4, block) if block else kernel.sm
    return kernel.memory + Int64(sm) * SM_BYTES


def _cell(lanes, address, lane=0, column=0):
    return lanes + Int64(4 * (((address >> 16) + lane) * 512 + (address & 0xFFFF) + column))


def allocate(blocks, slot, columns):
    """The last columns, so that neither their start nor their end can be taken for granted."""
    assert columns in (32, 64, 128, 256, 512)
    kernel.slot = slot
    with loop(16 * kernel.lane, SM_BYTES, 16 * 32) as offset:
        ptx.store_vector("global.cg", _lanes(0) + Int64(offset), [Int32(-1)] * 4)
    ptx.store_vector("shared", slot, [Int32(512 - columns), kernel.sm])
    _fence()


def deallocate(blocks, address, columns):
    _require(address == 512 - columns)


fence_before_sync = fence_after_sync = _fence


def _field(descriptor, position):
    return (Int32(descriptor >> position) & 0x3FFF) << 4


def _decoded(dtype, word):
    if dtype in ("f16", "bf16"):
        return ptx.unpack(dtype, [word])[0]
    if dtype in ("e4m3", "e5m2"):
        return ptx.unpack("f16", [ptx.fp8_to_halves(dtype, word)])[0]
    if dtype == "e2m1":
        half = (word & 8) << 12 | (word & 7) << 9
        return ptx.unpack("f16", [half])[0] * 2.0**14
    if dtype in ("s8", "u8"):
        return Float32(word << 24 >> 24 if dtype == "s8" else word)
    return ptx.as_float(word << 23 if dtype == "e8m0" else word & -(1 << 13))


class _Matrix:
    def __init__(self, descriptor, dtype, is_transposed):
        self.dtype, self.bits, self.is_transposed = dtype, BITS.get(dtype, 8), is_transposed
        self.start, self.leading, self.stride = (_field(descriptor, at) for at in (0, 16, 32))
        _require((Int32(descriptor >> 46) & 0x7FFF) == 1)
        self.row_shift = 8 - ((Int32(descriptor >> 61) & 7) >> 1)

    def element(self, block, index, k):
        shift = self.row_shift
        if self.is_transposed:
            byte = index * (self.bits // 8)
            offset = (byte & ((Int32(1) << shift) - 1)) + (byte >> shift) * self.leading
            offset += ((k & 7) << shift) + (k >> 3) * self.stride
        else:
            offset = ((index & 7) << shift) + (index >> 3) * self.stride + (k * self.bits >> 3)
        address = self.start + offset
        address ^= (address >> 3) & ((Int32(1) << shift) - 16)
        word = _shared(address, block, max(8, self.bits))
        return _decoded(self.dtype, word >> (k & 1) * 4 if self.bits == 4 else word)


def _product(a, b, c):
    """Every operand type, times its scale, is exact in TF32."""
    name = "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
    moves = "".join(f"mov.b32 x{index}, {{$r{index}}}; " for index in range(6))
    operands = f"{ptx.vector('w', 4)}, {{x0, x1, x2, x3}}, {{x4, x5}}, {ptx.vector('r', 4, 6)}"
    code = f"{{ .reg .b32 x<6>; {moves}{name} {operands}; }}"
    return ptx.effect(code, *a, *b, *c, outputs=[Float32] * 4)


def multiply(blocks, kind, sums, matrices, shape, accumulates, scales=()):
    def bits(position, count):
        return shape >> position & ((1 << count) - 1)

    family, m, n = kind.split(".")[0], bits(24, 5) << 4, bits(17, 6) << 3
    a, b = (
        _Matrix(matrix, TYPES[family][bits(7 + 3 * side, 3)], bits(15 + side, 1))
        for side, matrix in enumerate(matrices)
    )
    assert scales or bits(4, 2) == (2 if family == "i8" else 1)
    depth, rows, quad, pair = 256 // a.bits, m // blocks, kernel.lane >> 2, kernel.lane & 3

    def scale(side, lanes, index, row, k):
        """A quarter of the lanes takes the scales from its own copy."""
        if not scales:
            return 1.0
        byte = bits((29, 4)[side], 2) + k // (depth // int(kind[-2]))
        cell = _cell(lanes, scales[side], (row & -32) + (index & 31), index >> 5)
        return _decoded("e8m0" if bits(23, 1) else "e4m3", ptx.load("global.cg", cell + byte, 8))

    with loop(0, blocks) as block, loop(0, rows, 16) as top:
        lanes = ptx.select(block == 0, _lanes(0), _lanes(blocks - 1))
        of_a = {
            k: [
                a.element(block, top + quad + down, k + pair + ahead)
                * scale(0, lanes, top + quad + down, top, k)
                for ahead in (0, 4)
                for down in (0, 8)
            ]
            for k in range(0, depth, 8)
        }
        with loop(0, n, 8) as left:
            holder, total = left // (n // blocks), [Float32(0)] * 4
            index = left - holder * (n // blocks) + quad
            for k, fragment in of_a.items():
                factor = scale(1, lanes, left + quad, top, k)
                of_b = [b.element(holder, index, k + pair + ahead) * factor for ahead in (0, 4)]
                total = _product(fragment, of_b, total)
            lane, column = top, left
            if rows == 64:
                lane, column = (top + 64 * holder, index - quad) if blocks > 1 else (2 * top, left)
            cells = [
                _cell(lanes, sums, lane + quad + down, column + 2 * pair + odd)
                for down in (0, 8)
                for odd in (0, 1)
            ]
            _update(cells, total, family == "i8", accumulates)
    cute.arch.sync_warp()


def _update(cells, values, is_integer, accumulates):
    values = [Int32(value) for value in values] if is_integer else values
    adds, stores = branches(accumulates)
    with adds:
        for cell, value in zip(cells, values, strict=True):
            kind = "s32" if is_integer else "f32"
            ptx.effect(f"red.global.add.{kind} [{{$r0}}], {{$r1}};", cell, value)
    with stores:
        for cell, value in zip(cells, values, strict=True):
            ptx.store("global.cg", cell, value)


def copy_atom(blocks, target, matrix):
    _require(Int32(matrix >> 46) == 1)
    source = _field(matrix, 0) + (kernel.lane >> 3) * _field(matrix, 32) + (kernel.lane & 7) * 16
    for block in range(blocks):
        words, lanes = [_shared(source + 4 * index, block) for index in range(4)], _lanes(block)
        for quarter in range(0, 128, 32):
            ptx.store_vector("global.cg", _cell(lanes, target, quarter + kernel.lane), words)
    _fence()


def commit(blocks, barrier, receivers=None):
    _fence()
    if receivers is None:
        barrier.arrive(kernel.lane == 0)
        return
    remote = barrier.in_block(kernel.lane & (kernel.blocks - 1))
    remote.arrive(((Int32(receivers) >> kernel.lane) & 1) != 0)


def load_strip(address, columns):
    _require(address >> 21 == (cute.arch.thread_idx()[0] >> 5) & 3)
    first = _cell(_lanes(0), address, kernel.lane >> 2, 2 * (kernel.lane & 3))
    return [
        ptx.load("global.cg", first + 4 * (512 * down + left + odd))
        for left in range(0, columns, 8)
        for down in (0, 8)
        for odd in (0, 1)
    ]


def try_cancel(answer, barrier):
    _require(kernel.left.value > 0)
    kernel.left.value -= 1
    block = (kernel.cluster + kernel.left.value) * kernel.blocks
    ptx.store("shared", answer, ptx.select(kernel.left.value > 0, block, -1))
    _fence()
    code = "mbarrier.complete_tx.relaxed.cta.shared::cta.b64 [{$r0}], 16;"
    ptx.effect(code, barrier.address, only_if=kernel.lane == 0)


def cancelled_block(answer):
    return ptx.load("shared", answer)
