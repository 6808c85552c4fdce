"""The queue through which one warp of a cluster tells all the others their next tile."""

from collections.abc import Iterator
from contextlib import contextmanager

from cutlass import Int32, cute

from ...catalog.spec import KernelSpec
from .. import barriers, ptx
from ..arguments import Record
from ..control_flow import Value, Variable, branches, loop_while, when
from ..pipeline import PipelineState
from . import instructions
from .storage import TILE_SLOTS, Storage

NO_TILE = -1


class TileQueue:
    """Every block has the slots and their full barriers. The first block's has the rest."""

    def __init__(self, spec: KernelSpec, storage: Storage, rank: Value) -> None:
        self._spec, self._storage, self._rank = spec, storage, rank
        (self._full, self._empty), self._in_cluster = storage.tile_ring, spec.cluster_size > 1

    def init(self, readers: int) -> None:
        """By one warp. `readers` counts those of one block."""
        barriers.init([self._storage.answered, self._storage.started, *self._full], arrivals=1)
        barriers.init(self._empty, arrivals=readers * self._spec.cluster_size)

    @contextmanager
    def tiles(self) -> Iterator[Value]:
        """A reading warp's loop."""
        state, tile = PipelineState(TILE_SLOTS, parity=0), Variable()

        def has_next() -> Value:
            slot = state.stage.value
            self._full[slot].wait(state.parity.value, self._in_cluster)
            tile.value = cute.arch.make_warp_uniform(ptx.load("shared", self._storage.tiles[slot]))
            self._empty[slot].signal(0, self._in_cluster)
            state.advance()
            return tile.value != NO_TILE

        with loop_while(has_next):
            yield tile.value

    def report_start(self) -> None:
        """By the warp that loads, for each tile."""
        self._storage.started.arrive(only_if=(self._rank == 0) & (cute.arch.lane_idx() == 0))

    def schedule(self, schedule: Record, tiles: Value) -> None:
        """By one warp of the first block. Its cluster's own index is the first tile.

        A static schedule goes round the clusters. A dynamic one has a cluster for each tile that
        there may be, and takes the tiles of those that it cancels.
        """
        state, tile = PipelineState(TILE_SLOTS, parity=1), Variable(cute.arch.cluster_idx()[0])
        questions = Variable()
        with loop_while(lambda: tile.value != NO_TILE):
            with when(tile.value < tiles):
                parity = state.count.value & 1
                self._publish(state, tile.value)
                # Claiming further ahead would take work from clusters that have none.
                self._storage.started.wait(parity)
            dynamic, static = branches(schedule.is_dynamic != 0)
            with dynamic:
                tile.value = self._cancel(questions.value & 1)
                questions.value += 1
            with static:
                has_more = tiles - tile.value > schedule.workers
                tile.value = ptx.select(has_more, tile.value + schedule.workers, NO_TILE)
        self._publish(state, Int32(NO_TILE))

    def _publish(self, state: PipelineState, tile: Value) -> None:
        slot, lane, blocks = state.stage.value, cute.arch.lane_idx(), self._spec.cluster_size
        # A lane that fell behind could miss two flips of a barrier.
        cute.arch.sync_warp()
        self._empty[slot].wait(state.parity.value, self._in_cluster)
        target, full = self._storage.tiles[slot], self._full[slot]
        if blocks == 1:
            ptx.store("shared", target, tile, only_if=lane == 0)
            full.arrive(only_if=lane == 0)
        else:
            rank = lane & (blocks - 1)
            target, full = ptx.in_block(target, rank), full.in_block(rank)
            ptx.send_word(target, tile, full.address, only_if=lane < blocks)
        state.advance()

    def _cancel(self, parity: Value) -> Value:
        """Must not be called again once it has found no tile."""
        answer, answered = self._storage.answer, self._storage.answered
        answered.arrive_and_expect(instructions.ANSWER_BYTES)
        instructions.try_cancel(answer, answered)
        answered.wait(parity)
        block = instructions.cancelled_block(answer)
        # The next answer must not overtake this read.
        ptx.hand_to_tma()
        # The shift keeps the sign.
        return block >> (self._spec.cluster_size.bit_length() - 1)
