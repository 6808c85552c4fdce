"""Runs the Blackwell kernel's warps on the CPU, in a model of a cluster, from a launch's arguments.

All of the kernel but the epilogue's arithmetic is its own source. What comes out is, for each strip
that an epilogue got, the parts of the operands that went into its sums.
"""

import ctypes
from collections import namedtuple
from functools import partial, partialmethod
from random import Random
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np

from tests.support.blackwell.cluster_model import GRAIN, IN_FLIGHT, Barrier, Cluster, Warp
from tests.support.blackwell.interpreter import DSL, Interpreter
from torch_cutlass.catalog.geometry import geometry
from torch_cutlass.catalog.tensor_memory import tensor_memory

LANES = np.arange(32)
# An address in another block has its rank, plus one, from this bit on.
RANK_SHIFT = 24

# The first row or column, K and batch of an operand's tile. Gathered rows have only a K.
Tile = namedtuple("Tile", ["index", "k", "batch"])
# One instruction, as one block sees it: its own `a`, and the `b` of each block of the pair.
Term = namedtuple("Term", ["a", "b", "k_slice"])
Strip = namedtuple("Strip", ["corner", "terms"])


def _cluster():
    return Warp.current.cluster


def _places(address, only_if=True):
    """The block and the offset, for each lane that takes part."""
    addresses = np.broadcast_to(address, 32)[np.broadcast_to(only_if, 32)].tolist()
    ranks = [(at >> RANK_SHIFT or Warp.current.rank + 1) - 1 for at in addresses]
    return [(rank, at % (1 << RANK_SHIFT)) for rank, at in zip(ranks, addresses, strict=True)]


def _record(value):
    """With 0 for a null pointer."""
    if isinstance(value, ctypes.Array):
        return list(map(_record, value))
    if not isinstance(value, ctypes.Structure):
        return value or 0
    return SimpleNamespace(**{name: _record(getattr(value, name)) for name, _ in value._fields_})


def _read(address):
    return np.int64(ctypes.c_int32.from_address(int(address)).value)


def _stage_range(block, address, size):
    assert (address + size) // GRAIN <= len(block.origins)
    return block.origins[address // GRAIN : (address + size) // GRAIN]


class Ptx:
    select = staticmethod(lambda condition, x, y: np.where(condition, x, y)[()])
    minimum = staticmethod(np.minimum)
    in_block = staticmethod(lambda address, rank: address + ((rank + 1) << RANK_SHIFT))
    step_address = staticmethod(lambda address, index, stride: address + index * stride)
    shared_memory = staticmethod(lambda: np.int64(0))
    as_float = staticmethod(lambda word: word)

    def hand_to_tma(self):
        pass

    def init_barriers(self, barriers, arrivals):
        block = _cluster().block(Warp.current.rank)
        for address in barriers:
            assert address not in block.barriers
            assert address + 8 <= block.smem_bytes
            block.barriers[address] = Barrier(int(arrivals), int(arrivals))

    def arrive(self, barrier, only_if, space):
        Warp.current.pause()
        for place in _places(barrier, only_if):
            _cluster().barrier(*place).update(arrivals=1)

    def release_to_cluster(self, barrier, only_if):
        """The cluster's barrier orders it, but nothing else does."""
        cluster, queue = _cluster(), ("remote", Warp.current)
        for place in _places(barrier, only_if):
            cluster.later(lambda place=place: cluster.barrier(*place).update(arrivals=1), queue)

    def send_word(self, address, word, barrier, only_if):
        self.store("shared", address, word, only_if)
        self.release_to_cluster(barrier, only_if)

    def expect_bytes(self, barrier, count):
        _cluster().barrier(Warp.current.rank, barrier).update(arrivals=1, bytes_due=count)

    def wait(self, barrier, parity):
        found = _cluster().barrier(Warp.current.rank, barrier)
        Warp.current.pause(lambda: found.phase % 2 != parity)

    acquire_from_cluster = wait

    def pass_barrier(self, name, threads, waits):
        Warp.current.pause(_cluster().meet((Warp.current.rank, name), threads // 32))

    def store(self, space, address, word, only_if=True):
        for rank, offset in _places(address, only_if):
            block = _cluster().block(rank)
            assert offset & -8 not in block.barriers
            block.words[offset] = word

    def load(self, space, address, only_if=True):
        if space == "shared":
            return np.int64(_cluster().block(Warp.current.rank).words[address])
        return np.vectorize(lambda at, reads: _read(at) if reads else 0)(address, only_if)[()]

    def load_words(self, space, address, only_if=None):
        return [_read(address + 4 * index) for index in range(4)]


class Gpu(Ptx):
    """Also the instructions that only Blackwell has, and the rest of what the kernel imports."""

    LANE, ANSWER_BYTES = 1 << 16, 16

    def __init__(self, spec, edits=()):
        self.spec, self.shape, self.strips = spec, geometry(spec), []
        numbers = {"Int32": np.int64, "Int64": np.int64, "Boolean": np.bool_}
        cutlass = MagicMock(**numbers, Float32=lambda word: word, cute=MagicMock(arch=self._arch()))
        epilogue = MagicMock(StagedEpilogue=self._epilogue)
        modules = {"ptx": self, "sm100.instructions": self, "epilogue.staged": epilogue}
        modules |= dict.fromkeys(("scales", "sm100.factors"), MagicMock())
        stand_ins = {f"{DSL}.{name}": module for name, module in modules.items()}
        stand_ins |= {"cutlass": cutlass, "cutlass.cute.nvgpu": MagicMock()}
        stand_ins |= dict.fromkeys(("cutlass._mlir", "cutlass._mlir.dialects"), MagicMock())
        interpreter = Interpreter(stand_ins, edits)
        interpreter.load(f"{DSL}.tma").address_of_map = lambda source: None
        self._kernel = interpreter.load(f"{DSL}.sm100.block")
        if interpreter.unused_edits:
            raise ValueError(f"the source has no {list(interpreter.unused_edits)}")
        self._operands = interpreter.load(f"{DSL}.operands").operands_of(spec)
        box = interpreter.load(f"{DSL}.tma").Box
        box.tensor_map = lambda *arguments: SimpleNamespace(atom=None)
        box.load = partialmethod(partial(self._load_box))

    def run(self, args, seed):
        self.args = args = _record(args)
        self.strips, random = [], Random(seed)
        maps = self._kernel.tensor_maps(self.spec, args)
        self._waiting = list(range(args.schedule.workers))
        while self._waiting:
            random.shuffle(self._waiting)
            sizes = (self.spec.cluster_size, self.shape.threads // 32, self.shape.smem_bytes)
            cluster = Cluster(self._waiting.pop(), *sizes, random)
            cluster.was_refused = False
            cluster.run(lambda: self._kernel.Block(self.spec, args, maps).run())
        return self.strips

    def uniform(self, value):
        return value

    def _arch(self):
        def arrive_in_cluster(is_relaxed=False):
            warp, cluster = Warp.current, _cluster()
            warp.pause(lambda: is_relaxed or cluster.is_idle(("remote", warp)))
            warp.has_met = cluster.meet(
                "cluster", self.spec.cluster_size * self.shape.threads // 32
            )

        def nothing(*arguments, **keywords):
            pass

        idle = ("sync_warp", "mbarrier_init_fence", "fence_proxy", "griddepcontrol_wait")
        idle += ("griddepcontrol_launch_dependents", "setmaxregister_increase")
        return SimpleNamespace(
            **dict.fromkeys((*idle, "setmaxregister_decrease"), nothing),
            lane_idx=lambda: LANES,
            thread_idx=lambda: [32 * Warp.current.index + LANES],
            block_idx_in_cluster=lambda: np.int64(Warp.current.rank),
            cluster_idx=lambda: [np.int64(_cluster().index)],
            make_warp_uniform=lambda value: np.ravel(value)[0],
            shuffle_sync=lambda value, lane: value[lane],
            sync_threads=lambda: self.pass_barrier(0, self.shape.threads, waits=True),
            cluster_arrive=arrive_in_cluster,
            cluster_arrive_relaxed=lambda: arrive_in_cluster(is_relaxed=True),
            cluster_wait=lambda: Warp.current.pause(Warp.current.has_met),
        )

    def _epilogue(self, spec, args, maps, accumulators, staging, barriers):
        corners = []
        return SimpleNamespace(
            begin=lambda corner, first_row: corners.append(corner),
            request_inputs=lambda: None,
            end=lambda **_: self.strips.append(Strip(corners[-1], accumulators.values[0])),
            close=lambda: None,
        )

    def _copy(self, rank, address, size, at, then=lambda: None, queue=None):
        cluster = _cluster()
        cluster.boxes.append(tuple(at))
        origin = len(cluster.boxes) - 1
        _stage_range(cluster.block(rank), address, size)[:] = IN_FLIGHT

        def land():
            _stage_range(cluster.block(rank), address, size)[:] = origin
            then()

        cluster.later(land, queue)

    def _load_box(self, box, source, at, address, barrier, receivers=0, policy=None):
        Warp.current.pause()
        cluster, size = _cluster(), box.rows * box.row_bytes
        assert address % (128 if box.grain == box.row_bytes else 8 * box.row_bytes) == 0
        mask = int(receivers) if box.multicast else 1 << Warp.current.rank
        for rank in (rank for rank in range(mask.bit_length()) if mask >> rank & 1):

            def count(rank=rank):
                cluster.barrier(rank, barrier.address).update(bytes_due=-size)

            self._copy(rank, address, size, at, count)

    def copy_row_part(self, target, column, row, stride, rows):
        k = (column[0] - self.args.a.data) // 2
        warp = Warp.current
        assert target.max() - target.min() == 31 * GRAIN
        self._copy(warp.rank, target.min(), 32 * GRAIN, (k, -1, -1), queue=("gather", warp))

    def expect_copies(self, barrier):
        found = _cluster().barrier(Warp.current.rank, barrier)
        found.update(arrivals=-1)
        _cluster().later(lambda: found.update(arrivals=1), ("gather", Warp.current))

    def wait_for_copies(self):
        warp = Warp.current
        warp.pause(lambda: warp.cluster.is_idle(("gather", warp)))

    def fence_before_sync(self):
        pass

    fence_after_sync = fence_before_sync

    def allocate(self, blocks, slot, columns):
        Warp.current.pause()
        _cluster().block(Warp.current.rank).allocation = {}
        self.store("shared", slot, 512 - columns)

    def deallocate(self, blocks, address, columns):
        assert address == 512 - columns
        _cluster().block(Warp.current.rank).allocation = None

    def _on_tensor_cores(self, blocks, event):
        """Calls it with the blocks of the pair, after all that this warp issued before."""
        cluster, first = _cluster(), Warp.current.rank
        assert first % blocks == 0
        pair = range(first, first + blocks)
        cluster.later(lambda: event([cluster.block(rank) for rank in pair]), ("mma", first))

    def _boxes_in(self, cluster, block, address, size):
        origins = np.unique(_stage_range(block, address, size))
        assert IN_FLIGHT not in origins, "a stage is read while it is being filled"
        return [cluster.boxes[origin] for origin in origins]

    def _tile(self, cluster, block, side, descriptor):
        """All its boxes must belong together."""
        operand, stage = self._operands[side], (descriptor & 0x3FFF) * 16 // self.shape.stage_bytes
        start = stage * self.shape.stage_bytes + side * self._operands[0].bytes
        boxes = self._boxes_in(cluster, block, start, operand.bytes)
        inner, outer, batches = zip(*boxes, strict=True)
        ks, indices = (inner, outer) if operand.is_k_major else (outer, inner)
        assert max(ks) - min(ks) < operand.depth
        assert max(indices) - min(indices) < operand.extent
        assert len(set(batches)) == 1
        return Tile(min(indices), min(ks), batches[0])

    def multiply(self, blocks, kind, sums, matrices, shape, accumulates, scales=()):
        cluster, k_slice = _cluster(), int(matrices[0] & 0x3FFF) * 16 % self.shape.stage_bytes
        assert sums + tensor_memory(self.spec).buffer_columns <= 512

        def run(pair):
            of_b = tuple(self._tile(cluster, block, 1, matrices[1]) for block in pair)
            for block in pair:
                a, memory = self._tile(cluster, block, 0, matrices[0]), block.tensor_memory
                steps = {
                    memory[column & -4][1] // tensor_memory(self.spec).k_atoms for column in scales
                }
                assert steps <= {a.k // self.spec.stored_k}, "the scales are those of another step"
                memory[sums] = (*(memory[sums] if accumulates else ()), Term(a, of_b, k_slice))

        self._on_tensor_cores(blocks, run)

    def copy_atom(self, blocks, target, matrix):
        cluster = _cluster()
        assert target + 4 <= 512

        def run(pair):
            for block in pair:
                (box,) = self._boxes_in(cluster, block, (matrix & 0x3FFF) * 16, 512)
                block.tensor_memory[target] = box

        self._on_tensor_cores(blocks, run)

    def commit(self, blocks, mbarrier, receivers=None):
        barrier = mbarrier.address
        cluster, mask = _cluster(), int(receivers or 1 << Warp.current.rank)

        def run(pair):
            for rank in (rank for rank in range(mask.bit_length()) if mask >> rank & 1):
                arrive = lambda rank=rank: cluster.barrier(rank, barrier).update(arrivals=1)  # noqa: E731
                cluster.later(arrive, ("commit", rank, barrier))

        self._on_tensor_cores(blocks, run)

    def load_strip(self, address, columns):
        Warp.current.pause()
        assert address >> 21 == Warp.current.index % 4
        memory, width = tensor_memory(self.spec), tensor_memory(self.spec).buffer_columns
        column = address & 0xFFFF
        first = column - (column - (512 - memory.allocated_columns)) % width
        return [_cluster().block(Warp.current.rank).tensor_memory[first]]

    def try_cancel(self, answer, barrier):
        cluster = _cluster()
        assert not cluster.was_refused
        assert answer % 16 == 0

        def reply():
            # A grant is likely, so that the queue's slots go round.
            cluster.was_refused = not self._waiting or cluster.random.random() < 0.1
            first = -1 if cluster.was_refused else self._waiting.pop() * self.spec.cluster_size
            cluster.block(0).words[answer] = first
            cluster.barrier(0, barrier.address).update(bytes_due=-16)

        cluster.later(reply)

    def cancelled_block(self, answer):
        return self.load("shared", answer)
