"""Typed barriers. They exist only while a kernel is traced, and leave nothing but its addresses.

An mbarrier completes a phase when all its arrivals and all expected bytes have come. `wait(parity)`
returns once the last completed phase has that parity, and a fresh barrier passes for parity 1.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import cute

from . import ptx
from .control_flow import Value

MBARRIER_BYTES = 8


@dataclass(frozen=True)
class Mbarrier:
    """A whole warp calls each method."""

    address: Value
    space: str = "shared"

    def in_block(self, rank: Value) -> "Mbarrier":
        """Its twin in another block of the cluster, which can be arrived on but not waited for."""
        return Mbarrier(ptx.in_block(self.address, rank), "shared::cluster")

    def wait(self, parity: Value, in_cluster: bool = False) -> None:
        """`in_cluster` also acquires what other blocks did before they arrived."""
        (ptx.acquire_from_cluster if in_cluster else ptx.wait)(self.address, parity)

    def arrive(self, only_if: Value) -> None:
        """Once for each lane in which the condition holds."""
        ptx.arrive(self.address, only_if, self.space)

    def arrive_and_expect(self, count: Value) -> None:
        """One arrival. The phase also waits for `count` bytes."""
        ptx.expect_bytes(self.address, count)

    def expect_copies(self) -> None:
        """The phase also waits for each lane's `cp.async` copies so far."""
        ptx.expect_copies(self.address)

    def signal(self, rank: Value, in_cluster: bool) -> None:
        """One arrival in block `rank`, after all this warp's accesses to its own shared memory."""
        cute.arch.sync_warp()
        is_first = cute.arch.lane_idx() == 0
        if in_cluster:
            ptx.release_to_cluster(self.in_block(rank).address, is_first)
        else:
            self.arrive(is_first)


@dataclass(frozen=True)
class Mbarriers:
    """An array, whose index may be a run-time value."""

    base: Value
    # Added last, so that it becomes an instruction's immediate.
    offset: int
    count: int
    space: str = "shared"

    def __getitem__(self, index: Value) -> Mbarrier:
        return Mbarrier(self.base + MBARRIER_BYTES * index + self.offset, self.space)

    def in_block(self, rank: Value) -> "Mbarriers":
        """Their twins, as in `Mbarrier.in_block`. The rank may differ from lane to lane."""
        base = ptx.pinned(ptx.in_block(self.base, rank))
        return Mbarriers(base, self.offset, self.count, "shared::cluster")

    def __iter__(self) -> Iterator[Mbarrier]:
        return map(self.__getitem__, range(self.count))


def init(barriers: Iterable[Mbarrier], arrivals: Value) -> None:
    """By one warp, before the fence and the sync that publish them."""
    ptx.init_barriers((barrier.address for barrier in barriers), arrivals)


class Ring(NamedTuple):
    """A producer waits for `empty[slot]` and arrives on `full[slot]`, a consumer the reverse."""

    full: Mbarriers
    empty: Mbarriers

    def init(self, producers: Value, consumers: Value) -> None:
        init(self.full, producers)
        init(self.empty, consumers)


class NamedBarrier(NamedTuple):
    """One of a block's sixteen hardware barriers. Number 0 is that of `sync_threads`."""

    number: Value
    threads: int

    def arrive(self) -> None:
        ptx.pass_barrier(self.number, self.threads, waits=False)

    def sync(self) -> None:
        ptx.pass_barrier(self.number, self.threads, waits=True)
