"""The instructions that an epilogue uses, as the PTX manual describes them, for warps in lockstep.

TMA is as awkward as it may be: a load lands at once, and a store reads shared memory only when
the warp waits for it. Every access is checked for its bounds and its alignment.
"""

import ctypes
from collections import Counter, defaultdict
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from tests.support.epilogues.lanes import Boolean, Float32, Int32, Int64, Numeric, uniform
from tests.support.epilogues.reference import stored
from torch_cutlass.catalog.dtypes import DTYPES

SHARED_BYTES = 1 << 17
# In float64, which holds each product exactly.
FLOAT_OPS = {
    "add.rn": np.add,
    "mul.rn": np.multiply,
    "fma.rn": lambda x, y, z: x * y + z,
    "div.rn": np.divide,
    "abs": np.abs,
    "max.NaN": np.maximum,
    "min.NaN": np.minimum,
    "cvt.rmi.f32": np.floor,
    "cvt.rni.f32": np.rint,
    "sqrt.rn": np.sqrt,
    "rsqrt.approx": lambda x: x**-0.5,
    "ex2.approx.ftz": np.exp2,
    "rcp.approx.ftz": np.reciprocal,
}


def _wide(x):
    return Float32(x).lanes.astype(np.float64)


def _bits(x):
    return (x if isinstance(x, Numeric) else Int32(x)).lanes.view(np.uint32)


def _torch_dtype(name):
    return getattr(torch, DTYPES[name].torch_name)


def float_op(name, *args):
    return Float32(FLOAT_OPS[name](*map(_wide, args)))


def library(name, *args):
    return Float32(getattr(torch, name)(*(torch.tensor(_wide(x)) for x in args)).numpy())


def as_float(word):
    return Float32(_bits(word).view(np.float32))


def integer_fma(x, factor, addend):
    return as_float(Int32(_bits(x)) * factor + Int32(_bits(addend)))


def minimum(x, y):
    return Int32(np.minimum(Int32(x).lanes, Int32(y).lanes))


def pick_bytes(word, selector, other=0):
    source = _bits(other).astype(np.uint64) << np.uint64(32) | _bits(word)
    digits = [(_bits(selector) >> 4 * index & 7).astype(np.uint64) for index in range(4)]
    picked = sum((source >> 8 * digit & 255) << 8 * i for i, digit in enumerate(digits))
    return Int32(picked.astype(np.uint32).view(np.int32))


def _joined(dtype, low, high):
    """Both, rounded, side by side in the low bits of a word."""
    pair = torch.from_numpy(np.stack(np.broadcast_arrays(_wide(low), _wide(high)), -1))
    if dtype.itemsize == 1:
        return Int32(stored(pair, dtype).to(dtype).view(torch.uint16).numpy()[..., 0])
    return Int32(pair.to(dtype).view(torch.int32).numpy()[..., 0])


def pack(dtype, values):
    if dtype == "f32":
        return list(values)
    return list(map(partial(_joined, _torch_dtype(dtype)), values[::2], values[1::2]))


def pack_bytes(dtype, low, high):
    return _joined(_torch_dtype(dtype), low, high)


def unpack(dtype, words):
    if dtype == "f32":
        return list(words)
    halves = [half.astype(np.uint16) for x in map(_bits, words) for half in (x, x >> 16)]
    if dtype == "f16":
        return [Float32(half.view(np.float16)) for half in halves]
    return [as_float(Int32(half) << 16) for half in halves]


class Machine:
    def __init__(self):
        # How often each kind of transfer was made, so that a test can tell which path it took.
        self.counts = Counter()

    def start(self, threads, buffers):
        """`buffers` has the first and the last address of each one in global memory."""
        self.thread, self.active = np.arange(threads), np.ones(threads, bool)
        self._buffers, self._shared = buffers, np.full(SHARED_BYTES, 0xFF, np.uint8)
        # By barrier.
        self._expected, self._phases, self._unawaited = {}, Counter(), set()
        # By warp: its groups of stores. The last is still open.
        self._groups = defaultdict(lambda: [[]])
        self._is_fenced = True

    def finish(self):
        assert not self._unawaited, "a load was never waited for"
        assert all(groups == [[]] for groups in self._groups.values()), "a store is unfinished"

    def _memory(self, space, addresses, size):
        """The bytes of the buffer that they lie in, and the indices of `size` bytes at each."""
        assert not (addresses % size).any(), "a misaligned access"
        start, memory = 0, self._shared
        if space == "global" and addresses.size:
            found = [x for x in self._buffers if x[0] <= addresses.flat[0] < x[1]]
            assert found, "an access outside every buffer"
            start, end = found[0]
            memory = np.frombuffer((ctypes.c_char * (end - start)).from_address(start), np.uint8)
        indices = addresses[..., None] - start + np.arange(size)
        assert ((indices >= 0) & (indices < len(memory))).all(), "an access out of bounds"
        return memory, indices

    def _each(self, value):
        return np.broadcast_to(value, self.thread.shape)

    def _access(self, space, address, size, only_if):
        mask = self.active if only_if is None else self.active & Boolean(only_if).lanes
        return mask, *self._memory(space, self._each(Int64(address).lanes)[mask], size)

    def _load(self, space, address, size, only_if=None):
        mask, memory, indices = self._access(space, address, size, only_if)
        found = np.zeros((len(mask), max(4, size)), np.uint8)
        found[mask, :size] = memory[indices]
        return found.view(np.int32)

    def _store(self, space, address, words, size, only_if=None):
        mask, memory, indices = self._access(space, address, size, only_if)
        memory[indices] = np.ascontiguousarray(words).view(np.uint8)[mask, :size]
        self._is_fenced &= space != "shared"
        self.counts[f"{space} stores"] += bool(mask.any())

    def _stacked(self, values):
        return np.stack([self._each(_bits(x)) for x in values], -1)

    def load(self, space, address, bits=32, only_if=None):
        return Int32(self._load(space, address, bits // 8, only_if)[:, 0])

    def load_floats(self, space, address, count):
        return list(map(Float32, self._load(space, address, 4 * count).view(np.float32).T))

    def store(self, space, address, word, bits=32, only_if=None):
        self._store(space, address, self._stacked([word]), bits // 8, only_if)

    def store_vector(self, space, address, values, only_if=None):
        self._store(space, address, self._stacked(values), 4 * len(values), only_if)

    # Lane 8 * i + r has the address of row r of matrix i. Lane 4 * r + w has word w of that row.
    def load_matrices(self, address):
        rows = self._load("shared", address, 16).reshape(-1, 4, 32)
        return [Int32(rows[:, index].ravel()) for index in range(4)]

    def store_matrices(self, address, words, turned=False):
        rows = np.stack([self._each(_bits(x)).reshape(-1, 32) for x in words], 1)
        if turned:
            rows = rows.view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1)
        self._store("shared", address, rows.reshape(len(self.thread), -1), 16)

    def lane_idx(self):
        return Int32(self.thread % 32)

    def shuffle_sync(self, value, lane):
        self._warps()
        return type(value)(self._each(value.lanes)[self.thread & ~31 | Int32(lane).lanes & 31])

    def shuffle_sync_bfly(self, value, mask):
        return self.shuffle_sync(value, self.lane_idx() ^ mask)

    def _warps(self, *values):
        """The number of each active warp, which must be whole, and its `values`."""
        columns = [self.active, self.thread // 32, *(Int64(x).lanes for x in values)]
        table = np.stack(list(map(self._each, columns)), -1).reshape(-1, 32, len(columns))
        assert (table == table[:, :1]).all(), "the lanes of a warp disagree"
        return [row[1:] for row in table[:, 0].tolist() if row[0]]

    def pass_barrier(self, barrier, threads, waits):
        """The warps are in lockstep already."""
        assert self.active.all()

    def hand_to_tma(self):
        self._is_fenced = True

    def mbarrier_arrive_and_expect_tx(self, barrier, count):
        for _, address in self._warps(barrier.address):
            assert address not in self._unawaited, "a barrier is used again before its wait"
            self._expected[address] = uniform(count)

    def mbarrier_wait(self, barrier, parity):
        for _, address, bit in self._warps(barrier.address, parity):
            assert address in self._unawaited, "a wait that would never end"
            assert (self._phases[address] - 1) % 2 == bit, "a wait for the wrong phase"
            self._unawaited.remove(address)

    def tensor_map(self, box, data, sizes, strides, store=False):
        sizes, strides = list(map(uniform, sizes)), list(map(uniform, strides))
        return SimpleNamespace(box=box, data=uniform(data), sizes=sizes, strides=strides, out=store)

    def _box(self, box, tensor_map, at, address):
        """For the bytes of a box: which exist, their global addresses, and their shared ones."""
        assert tensor_map.box == box
        (width, height, batches), unit = tensor_map.sizes, box.unit_bytes
        row_stride, batch_stride = (stride * unit for stride in tensor_map.strides)
        (column, row, batch), (bits, base, shift) = at, box.swizzle
        starts = (tensor_map.data, row_stride, batch_stride, column * unit, box.row_bytes)
        assert not any(x % 16 for x in starts), "TMA takes multiples of 16 bytes"
        assert address % 128 == 0
        rows, bytes_ = np.indices((box.rows, box.row_bytes))
        shared = address + rows * box.row_bytes + bytes_
        shared ^= shared >> shift & ((1 << bits) - 1) << base
        rows, bytes_ = rows + row, bytes_ + column * unit
        # A store is taken to spoil the rest of the 16 bytes in which a row ends.
        end = width * unit + tensor_map.out * (-width * unit % 16)
        exists = (rows >= 0) & (rows < height) & (bytes_ < end) & (0 <= batch < batches)
        addresses = tensor_map.data + batch * batch_stride + rows * row_stride + bytes_
        return exists, addresses, shared

    def tma_load(self, box, source, at, address, barrier):
        for _, target, signal, *place in self._warps(address, barrier.address, *at):
            assert not source.out
            exists, addresses, shared = self._box(box, source, place, target)
            memory, indices = self._memory("global", addresses[exists], 1)
            self._shared[shared] = 0
            self._shared[shared[exists]] = memory[indices[:, 0]]
            assert self._expected.pop(signal) == shared.size
            self._phases[signal] += 1
            self._unawaited.add(signal)

    def tma_store(self, box, target, at, address):
        assert target.out
        assert self._is_fenced, "TMA may not see these stores to shared memory"
        self.counts[f"boxes of {box.row_bytes} bytes"] += 1
        for warp, source, *place in self._warps(address, *at):
            assert min(place) >= 0
            self._groups[warp][-1].append(self._box(box, target, place, source))

    def cp_async_bulk_commit_group(self):
        for (warp,) in self._warps():
            self._groups[warp].append([])

    def wait_for_stores(self, pending, only_if=True):
        for warp, waits in self._warps(only_if):
            while waits and len(self._groups[warp]) > pending + 1:
                for exists, addresses, shared in self._groups[warp].pop(0):
                    memory, indices = self._memory("global", addresses[exists], 1)
                    memory[indices[:, 0]] = self._shared[shared[exists]]
