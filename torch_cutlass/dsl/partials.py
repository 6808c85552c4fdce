"""Adds up the parts of a tile that several workers share, in a fixed order.

Each math warp settles with the warps that have the same rows in the other workers. All but the
last to finish leave their sums in the workspace and move on; the last adds them up. It waits only
for warps that have already finished, so the workers need not be resident together.
"""

from cutlass import Boolean, Int64, cute

from ..catalog.geometry import WARP_THREADS
from . import ptx
from .arguments import Record
from .flow import Registers, Value, loop, when
from .scheduler import Division

# A counter has the tickets taken in its low half, and the sums that are ready in its high half.
READY = 1 << 16


def gather_partials(
    accumulators: Registers,
    schedule: Record,
    division: Division,
    worker: Value,
    tile: Value,
    warp: Value,
    warps: int,
) -> Value:
    """Whether `accumulators` now hold the whole sum. `warp` counts through the cluster's."""
    lane = cute.arch.lane_idx()
    first, last = division.contributors(tile)
    others = last - first
    counter = schedule.counters + 4 * Int64((tile - division.whole_tiles) * warps + warp)
    ticket = ptx.fetch_add(counter, 1, "relaxed", only_if=lane == 0)
    is_last = Boolean((cute.arch.shuffle_sync(ticket, 0) & (READY - 1)) == others)

    def addresses(owner: Value) -> list[tuple[int, Value]]:
        share = Int64(division.slot(owner, tile) * warps + warp) * len(accumulators) * WARP_THREADS
        base = schedule.partials + 4 * (share + Int64(4 * lane))
        return [(i, base + 4 * i * WARP_THREADS) for i in range(0, len(accumulators), 4)]

    # The first two terms commute, so either may stay in its registers.
    leads = is_last & (worker - first < 2)
    with when(~leads):
        for start, address in addresses(worker):
            ptx.store_vector("global.cg", address, accumulators.read(start, 4))
        accumulators.write([-0.0] * len(accumulators))
    with when(~is_last):
        cute.arch.sync_warp()
        ptx.fetch_add(counter, READY, "release", only_if=lane == 0)
    with when(is_last):
        ptx.spin_until(counter, others * READY + others + 1)
        with loop(first, last + 1) as owner, when(~leads | (owner != worker)):
            for start, address in addresses(owner):
                terms = zip(accumulators.read(start, 4), ptx.load_floats("global.cg", address, 4), strict=True)
                accumulators.write([ptx.add(*pair) for pair in terms], start)
    return is_last
