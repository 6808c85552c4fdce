"""One cluster of a Blackwell GPU, as far as its barriers and asynchronous units go.

Warps are threads that run one at a time. They and the units' events come in a random order. Memory
holds no values, only where each byte came from, so a stage that is read early or late shows.
"""

import threading
from collections import deque
from dataclasses import dataclass, field

import numpy as np

GRAIN = 16
IN_FLIGHT = -1


class AbandonedError(Exception):
    """Ends the other warps once one has failed."""


@dataclass
class Barrier:
    arrivals: int
    pending: int
    bytes_due: int = 0
    phase: int = 0

    def update(self, arrivals=0, bytes_due=0):
        self.pending -= arrivals
        self.bytes_due += bytes_due
        assert self.pending >= 0, "more arrivals than the barrier counts"
        if self.pending == self.bytes_due == 0:
            self.pending, self.phase = self.arrivals, self.phase + 1


@dataclass
class Block:
    smem_bytes: int
    warps_left: int
    barriers: dict = field(default_factory=dict)
    words: dict = field(default_factory=dict)
    # Of tensor memory, by column.
    allocation: dict | None = None

    @property
    def tensor_memory(self):
        assert self.allocation is not None, "tensor memory is not allocated"
        return self.allocation

    def __post_init__(self):
        # For each 16 bytes, an index into the cluster's `boxes`.
        self.origins = np.full(self.smem_bytes // GRAIN, IN_FLIGHT)


class Cluster:
    def __init__(self, index, blocks, warps, smem_bytes, random):
        self.index, self.random, self.boxes = index, random, []
        self.blocks = [Block(smem_bytes, warps) for _ in range(blocks)]
        self._warps = [Warp(self, rank, warp) for rank in range(blocks) for warp in range(warps)]
        self._queues, self._meetings = {}, {}
        self.turn, self.failure = threading.Semaphore(0), None
        # Some parts lag far behind in one run, and others in the next.
        self._speeds = {}

    def block(self, rank):
        assert self.blocks[rank].warps_left, f"block {rank} has left"
        return self.blocks[rank]

    def barrier(self, rank, address):
        assert address in self.block(rank).barriers, f"no barrier at {address} of block {rank}"
        return self.blocks[rank].barriers[address]

    def later(self, event, queue=None):
        """Events of one queue keep their order."""
        self._queues.setdefault(queue or ("any", object()), deque()).append(event)

    def is_idle(self, queue):
        return queue not in self._queues

    def meet(self, name, warps):
        """Arrives. Returns the test of whether all have."""
        count = self._meetings[name] = self._meetings.get(name, 0) + 1
        return lambda: self._meetings[name] >= -(-count // warps) * warps

    def run(self, program):
        for warp in self._warps:
            warp.start(program)
        try:
            while self._step():
                if self.failure:
                    raise self.failure
            assert not self._warps, f"a deadlock, of {[(w.rank, w.index) for w in self._warps]}"
        finally:
            self.failure = self.failure or AbandonedError()
            for warp in self._warps.copy():
                warp.resume()
        for block in self.blocks:
            assert block.allocation is None, "tensor memory is still allocated"
            for barrier in block.barriers.values():
                assert (barrier.pending, barrier.bytes_due) == (barrier.arrivals, 0), "half a phase"

    def _step(self):
        ready = [*(warp for warp in self._warps if warp.is_ready()), *self._queues]
        if not ready:
            return False
        kinds = [each[0] if isinstance(each, tuple) else each for each in ready]
        speeds = [self._speed(kind) for kind in kinds]
        (chosen,) = self.random.choices(ready, speeds)
        if isinstance(chosen, Warp):
            chosen.resume()
            return True
        event = self._queues[chosen].popleft()
        if not self._queues[chosen]:
            del self._queues[chosen]
        event()
        return True

    def _speed(self, kind):
        if kind not in self._speeds:
            self._speeds[kind] = 10 ** self.random.uniform(0, 3)
        return self._speeds[kind]

    def retire(self, warp):
        self._warps.remove(warp)
        self.blocks[warp.rank].warps_left -= 1


class Warp:
    current = None

    def __init__(self, cluster, rank, index):
        self.cluster, self.rank, self.index = cluster, rank, index
        self.is_ready, self._turn = lambda: True, threading.Semaphore(0)

    def start(self, program):
        threading.Thread(target=self._run, args=(program,), daemon=True).start()

    def resume(self):
        Warp.current = self
        self._turn.release()
        self.cluster.turn.acquire()

    def pause(self, until=lambda: True):
        self.is_ready = until
        self.cluster.turn.release()
        self._await_turn()

    def _await_turn(self):
        self._turn.acquire()
        if self.cluster.failure:
            raise AbandonedError

    def _run(self, program):
        try:
            self._await_turn()
            program()
        except Exception as error:
            self.cluster.failure = self.cluster.failure or error
        self.cluster.retire(self)
        self.cluster.turn.release()
