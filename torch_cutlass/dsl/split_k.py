"""Adds up the parts of a tile whose K is split, in the order of K.

Each math warp reduces with the warps that have the same rows in the other blocks. One of them ends
up with the whole sum, and goes on to the epilogue; both functions tell a warp if it is that one.
"""

from collections.abc import Callable
from typing import NamedTuple

from cutlass import Boolean, Int64, cute

from ..catalog.geometry import WARP_THREADS
from . import ptx
from .arguments import Record
from .barriers import Mbarrier
from .control_flow import Registers, Value, loop, when
from .scheduler import StreamKSplit

# A counter has the tickets taken in its low half, and the sums that are ready in its high half.
READY = 1 << 16


class Sums(NamedTuple):
    """A thread's accumulators. Of each of their strips, only the first `used` hold a sum."""

    registers: Registers
    strips: int
    used: Value

    @property
    def warp_bytes(self) -> int:
        return 4 * len(self.registers) * WARP_THREADS


class _Sum:
    """`slot(part)` is where that part lies in `space`."""

    def __init__(self, sums: Sums, space: str, slot: Callable[[Value], Value]) -> None:
        self._sums, self._accumulators, self._space, self._slot = sums, sums.registers, space, slot

    def quads(self, part: Value) -> list[tuple[int, Value, Value]]:
        """Each four accumulators' index, address and use. A warp's accesses are contiguous."""
        first, count = self._slot(part) + 16 * cute.arch.lane_idx(), len(self._accumulators)
        return [
            (i, first + 4 * i * WARP_THREADS, self._sums.used > i % (count // self._sums.strips))
            for i in range(0, count, 4)
        ]

    def set_aside(self, part: Value) -> None:
        for start, address, is_used in self.quads(part):
            ptx.store_vector(self._space, address, self._accumulators.read(start, 4), is_used)
        self._accumulators.write([-0.0] * len(self._accumulators))

    def add(self, first: Value, last: Value, skipped: Value) -> None:
        with loop(first, last + 1) as part, when(part != skipped):
            for start, address, is_used in self.quads(part):
                terms = ptx.load_floats(self._space, address, 4, is_used)
                pairs = zip(self._accumulators.read(start, 4), terms, strict=True)
                self._accumulators.write([ptx.add(*pair) for pair in pairs], start)


def _stays_in_registers(position: Value) -> Value:
    """Either of the first two terms may start the sum, since they commute."""
    return position < 2


def reduce_in_workspace(
    sums: Sums,
    schedule: Record,
    split: StreamKSplit,
    worker: Value,
    tile: Value,
    warp: Value,
    warps: int,
) -> Value:
    """All but the last to finish leave their sums in global memory and move on.

    The last waits only for warps that have already finished, so the workers need not be resident
    together. `warp` counts through the `warps` of the whole cluster.
    """
    lane, warp_bytes = cute.arch.lane_idx(), sums.warp_bytes
    first, last = split.contributors(tile)
    others = last - first
    counter = schedule.counters + 4 * Int64((tile - split.whole_tiles) * warps + warp)
    ticket = ptx.fetch_add(counter, 1, "relaxed", only_if=lane == 0)
    is_last = Boolean((cute.arch.shuffle_sync(ticket, 0) & (READY - 1)) == others)

    def slot(owner: Value) -> Value:
        return schedule.partials + Int64(split.slot(owner, tile) * warps + warp) * warp_bytes

    total = _Sum(sums, "global.cg", slot)
    stays = is_last & _stays_in_registers(worker - first)
    with when(~stays):
        total.set_aside(worker)
    with when(~is_last):
        cute.arch.sync_warp()
        ptx.fetch_add(counter, READY, "release", only_if=lane == 0)
    with when(is_last):
        ptx.spin_until(counter, others * READY + others + 1)
        total.add(first, last, skipped=ptx.select(stays, worker, -1))
    return is_last


def reduce_in_cluster(
    sums: Sums,
    parts: Value,
    part: Value,
    rank_of: Callable[[Value], Value],
    warp: Value,
    memory: Value,
    barrier: Mbarrier,
) -> Value:
    """Warp w's rows are finished by part `w % parts`, to which the others send their sums.

    These arrive in `memory`, the pipeline's stages, which every block has drained by then.
    """
    cute.arch.cluster_arrive_relaxed()
    first_slot = warp // parts * parts
    owner = warp - first_slot
    total = _Sum(sums, "shared", lambda each: memory + (first_slot + each) * sums.warp_bytes)
    cute.arch.cluster_wait()
    with when(owner != part):
        quads = total.quads(part)
        remote = barrier.in_block(rank_of(owner))
        shift = remote.address - barrier.address
        for start, address, is_used in quads:
            ptx.send_floats(address + shift, sums.registers.read(start, 4), remote.address, is_used)
    with when(owner == part):
        barrier.arrive_and_expect((parts - 1) * sums.used * (4 * sums.strips * WARP_THREADS))
        with when(~_stays_in_registers(part)):
            total.set_aside(part)
        barrier.wait(0)
        total.add(0, parts - 1, skipped=ptx.select(_stays_in_registers(part), part, -1))
    return owner == part
