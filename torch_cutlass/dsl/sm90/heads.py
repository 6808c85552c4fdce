"""q, k and v in one launch: the persistent kernel, with a weight for each part of N.

Roles and barriers are those of persistent.py. The epilogue needs no shared memory, since TMA
shuffles each 32 rows of a weight on their way in. WGMMA gives lane l columns 8i + 2(l % 4) + e, for
i below 4 and e below 2. Row 8(l % 4) + 2i + e is put there, so the lane has eight in a run.
"""

from itertools import chain
from typing import Any

from cutlass import Int32, cute

from ...catalog import abi
from ...catalog.epilogues.graph import STRIP_ROWS
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record
from ..control_flow import Value, loop
from ..epilogue.heads import GROUP, PAUSES, HeadsEpilogue, of_part, parts_of
from ..groups import Origin
from ..operands import operands_of
from ..pipeline import Pipeline, TmaProducer
from ..scheduler import least
from ..tma import TensorMap
from .block import PersistentBlock
from .mainloop import Consumer, Pacer

ARGUMENTS = abi.HeadsGemmArgs


def tensor_maps(spec: KernelSpec, args: Record) -> Any:
    """On the host."""
    a, b = operands_of(spec)

    def shuffled(part: Record) -> TensorMap:
        sizes = Int32(args.k), 2, 4, 4, Int32(part.width // GROUP)
        strides = [rows * part.weight.column_stride for rows in (1, 8, 2, GROUP)]
        shape = b.box.width, 2, 4, 4, b.box.rows // GROUP
        return b.box.nested_map(part.weight.data, sizes, strides, shape)

    strides = args.a.row_stride, args.a.column_stride, args.a.batch_stride
    tokens = a.tensor_map(args.a.data, (args.m, args.k, args.batch), strides)
    return [[tokens], [shuffled(part) for part in parts_of(args)]]


class PartProducer(TmaProducer):
    def aim(self, origin: Origin) -> Origin:
        args, column = self._args, origin.column
        self._weight = ptx.uniform(of_part(args, column, self._addresses[1]))
        first = of_part(args, column, [Int32(part.first) for part in parts_of(args)])
        box = operands_of(self._spec)[1].box
        return origin._replace(column=(column - first + self._peers[1] * box.rows) // GROUP)

    def wait_for_previous_kernel(self, origin: Origin, first_step: Value, steps: Value) -> None:
        cute.arch.griddepcontrol_wait()

    def _fill(self, stage: Value, origin: Origin, step: Value, other_bytes: int = 0) -> None:
        (a, b), full = operands_of(self._spec), self._pipeline.full[stage]
        (of_a, of_b), k = self._pipeline.tiles(stage), step * a.depth
        full.arrive_and_expect(a.bytes + b.bytes)
        a.box.load(self._addresses[0][0], (k, origin.row, 0), of_a, full)
        own = of_b + self._peers[1] * b.box.rows * b.box.row_bytes
        at = k, 0, 0, 0, origin.column
        b.box.load(self._weight, at, own, full, self._receivers[1], self._policies[1])


class Block(PersistentBlock):
    def _make_pipeline(self, first_peer: Value) -> Pipeline:
        return Pipeline(self._spec, self._storage, first_peer)

    def _producer_class(self) -> type[TmaProducer]:
        return PartProducer

    def _multiply(self) -> None:
        first_row = (self._warp >> 2) * self._shape.mma_rows
        consumer = Consumer(self._pipeline, self._args, first_row)
        epilogue = HeadsEpilogue(self._spec, self._args, consumer.accumulators)
        lane_row = first_row + (self._warp & 3) * STRIP_ROWS + (cute.arch.lane_idx() >> 2)
        cute.arch.griddepcontrol_wait()
        with loop(0, self._scheduler.length) as index:
            work = self._work_tile(index)
            consumer.start()
            origin = self._origin(work.tile)
            paced = least(work.steps - 1, PAUSES)
            pacer = Pacer(consumer, paced, PAUSES)
            for _ in chain(epilogue.store(), epilogue.begin(origin.row + lane_row, origin.column)):
                pacer.pause()
            with loop(1 + paced, work.steps):
                consumer.step()
            consumer.finish()
            epilogue.end()
        for _ in epilogue.store():
            pass
