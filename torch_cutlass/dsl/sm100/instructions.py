"""The instructions that Hopper lacks. A whole warp calls each, though one thread may issue it.

`blocks` is 2 if a pair of blocks multiplies together. An address in tensor memory has the lane in
its upper half and the column in its lower.
"""

from collections.abc import Sequence

from cutlass import Int32, cute

from .. import ptx
from ..barriers import Mbarrier
from ..control_flow import Value

LANE = 1 << 16
# What a cancellation leaves in shared memory.
ANSWER_BYTES = 16


def allocate(blocks: int, slot: Value, columns: int) -> None:
    """Leaves the address in shared memory. A block does this once."""
    suffix = f"cta_group::{blocks}.sync.aligned"
    ptx.effect(f"tcgen05.alloc.{suffix}.shared::cta.b32 [{{$r0}}], {columns};", slot)
    ptx.effect(f"tcgen05.relinquish_alloc_permit.{suffix};")


def deallocate(blocks: int, address: Value, columns: int) -> None:
    ptx.effect(f"tcgen05.dealloc.cta_group::{blocks}.sync.aligned.b32 {{$r0}}, {columns};", address)


def fence_before_sync() -> None:
    ptx.effect("tcgen05.fence::before_thread_sync;")


def fence_after_sync() -> None:
    ptx.effect("tcgen05.fence::after_thread_sync;")


def multiply(
    blocks: int,
    kind: str,
    accumulator: Value,
    matrices: Sequence[Value],
    shape: Value,
    accumulates: Value,
    scales: Sequence[Value] = (),
) -> None:
    """Takes the descriptors of `a`, `b` and the instruction, and the addresses of any scales."""
    scaled = "[{$r5}], [{$r6}], " if scales else ""
    code = f"tcgen05.mma.cta_group::{blocks}.kind::{kind} [{{$r0}}], {{$r1}}, {{$r2}}, {{$r3}}, "
    code = f"{{ .reg .pred p; setp.ne.b32 p, {{$r4}}, 0; {code}{scaled}p; }}"
    inputs = (accumulator, *matrices, Int32(shape), Int32(accumulates), *scales)
    with cute.arch.elect_one():
        ptx.effect(code, *inputs)


def copy_atom(blocks: int, target: Value, matrix: Value) -> None:
    """Of scales, from each block's shared memory to all four quarters of its tensor memory."""
    code = f"tcgen05.cp.cta_group::{blocks}.32x128b.warpx4 [{{$r0}}], {{$r1}};"
    with cute.arch.elect_one():
        ptx.effect(code, target, matrix)


def commit(blocks: int, barrier: Mbarrier, receivers: Value = None) -> None:
    """One arrival when this warp's MMAs so far are done: here, or in each block of a mask."""
    name = f"tcgen05.commit.cta_group::{blocks}.mbarrier::arrive::one.shared::cluster"
    with cute.arch.elect_one():
        if receivers is None:
            ptx.effect(f"{name}.b64 [{{$r0}}];", barrier.address)
        else:
            # A 16-bit operand with its top bit set would be printed as a negative number.
            code = f"{name}.multicast::cluster.b64 [{{$r0}}], mask;"
            code = f"{{ .reg .b16 mask; cvt.u16.u32 mask, {{$r1}}; {code} }}"
            ptx.effect(code, barrier.address, Int32(receivers))


def load_strip(address: Value, columns: int) -> list[Value]:
    """The words of 16 lanes, held as staging.py describes. `columns` is 8 times a power of two."""
    count = columns // 2
    code = (
        f"tcgen05.ld.sync.aligned.16x256b.x{columns // 8}.b32 {ptx.vector('w', count)}, [{{$r0}}];"
    )
    # In one statement, so that no use of the words can move ahead of the wait.
    code += " tcgen05.wait::ld.sync.aligned;"
    return list(ptx.effect(code, address, outputs=[Int32] * count))


def try_cancel(answer: Value, barrier: Mbarrier) -> None:
    """Asks for a cluster of this grid that has yet to start. The barrier counts the answer."""
    name = "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128"
    with cute.arch.elect_one():
        ptx.effect(f"{name} [{{$r0}}], [{{$r1}}];", answer, barrier.address)


def cancelled_block(answer: Value) -> Value:
    """The index of that cluster's first block, or -1 if there was none."""
    query = "clusterlaunchcontrol.query_cancel"
    return ptx.effect(
        "{ .reg .pred p; .reg .b128 answer; ld.shared.b128 answer, [{$r0}]; "
        f"{query}.is_canceled.pred.b128 p, answer; mov.b32 {{$w0}}, -1; "
        f"@p {query}.get_first_ctaid::x.b32.b128 {{$w0}}, answer; }}",
        answer,
        outputs=[Int32],
    )
