"""The queue through which one warp of a cluster tells all the others their next tile."""

from collections.abc import Iterator
from contextlib import contextmanager

from cutlass import Int32, cute

from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record
from ..control_flow import Value, Variable, branches, loop_while, when
from ..pipeline import Cursor
from . import instructions
from .signals import await_signals, signal

SLOTS = 4
QUEUE_BYTES = 128
NO_TILE = -1


class TileQueue:
    """Every block has the slots and their full barriers. The first block's has the rest."""

    def __init__(self, spec: KernelSpec, address: Value, rank: Value) -> None:
        self._spec, self._rank = spec, rank
        self._answer = address
        self._answered = self._answer + instructions.ANSWER_BYTES
        self._started = self._answered + 8
        self._full = self._started + 8
        self._empty = self._full + 8 * SLOTS
        self._slots = self._empty + 8 * SLOTS

    def init(self, readers: int) -> None:
        """By one warp. `readers` counts those of one block."""
        ptx.init_barriers(self._answered, 2 + SLOTS, arrivals=1)
        ptx.init_barriers(self._empty, SLOTS, readers * self._spec.cluster_size)

    @contextmanager
    def tiles(self) -> Iterator[Value]:
        """A reading warp's loop."""
        cursor, tile = Cursor(SLOTS, parity=0), Variable()

        def has_next() -> Value:
            slot = cursor.stage.value
            await_signals(self._spec, self._full + 8 * slot, cursor.parity.value)
            tile.value = cute.arch.make_warp_uniform(ptx.load("shared", self._slots + 4 * slot))
            signal(self._spec, self._empty + 8 * slot, 0)
            cursor.advance()
            return tile.value != NO_TILE

        with loop_while(has_next):
            yield tile.value

    def report_start(self) -> None:
        """By the warp that loads, for each tile."""
        ptx.arrive(self._started, only_if=(self._rank == 0) & (cute.arch.lane_idx() == 0))

    def deal(self, schedule: Record, tiles: Value) -> None:
        """By one warp of the first block. Its cluster's own index is the first tile.

        A static schedule goes round the clusters. A dynamic one has a cluster for each tile that
        there may be, and takes the tiles of those that it cancels.
        """
        cursor, tile = Cursor(SLOTS, parity=1), Variable(cute.arch.cluster_idx()[0])
        questions = Variable()
        with loop_while(lambda: tile.value != NO_TILE):
            with when(tile.value < tiles):
                parity = cursor.count.value & 1
                self._publish(cursor, tile.value)
                # Claiming further ahead would take work from clusters that have none.
                ptx.wait(self._started, parity)
            dynamic, static = branches(schedule.is_dynamic != 0)
            with dynamic:
                tile.value = self._cancel(questions.value & 1)
                questions.value += 1
            with static:
                has_more = tiles - tile.value > schedule.workers
                tile.value = ptx.select(has_more, tile.value + schedule.workers, NO_TILE)
        self._publish(cursor, Int32(NO_TILE))

    def _publish(self, cursor: Cursor, tile: Value) -> None:
        slot, lane, blocks = cursor.stage.value, cute.arch.lane_idx(), self._spec.cluster_size
        # A lane that fell behind could miss two flips of a barrier.
        cute.arch.sync_warp()
        await_signals(self._spec, self._empty + 8 * slot, cursor.parity.value)
        target, full = self._slots + 4 * slot, self._full + 8 * slot
        if blocks == 1:
            ptx.store("shared", target, tile, only_if=lane == 0)
            ptx.arrive(full, only_if=lane == 0)
        else:
            target, full = (ptx.in_block(at, lane & (blocks - 1)) for at in (target, full))
            ptx.send_word(target, tile, full, only_if=lane < blocks)
        cursor.advance()

    def _cancel(self, parity: Value) -> Value:
        """Must not be called again once it has found no tile."""
        ptx.expect_bytes(self._answered, instructions.ANSWER_BYTES)
        instructions.try_cancel(self._answer, self._answered)
        ptx.wait(self._answered, parity)
        block = instructions.cancelled_block(self._answer)
        # The next answer must not overtake this read.
        ptx.hand_to_tma()
        # The shift keeps the sign.
        return block >> (self._spec.cluster_size.bit_length() - 1)
