"""Barriers that other blocks of a cluster arrive on. A whole warp calls each function."""

from cutlass import cute

from ...catalog.spec import KernelSpec
from .. import ptx
from ..control_flow import Value


def signal(spec: KernelSpec, barrier: Value, rank: Value) -> None:
    """One arrival in that block, after all that this warp did with its own shared memory."""
    cute.arch.sync_warp()
    is_first = cute.arch.lane_idx() == 0
    if spec.cluster_size == 1:
        ptx.arrive(barrier, is_first)
    else:
        ptx.release_to_cluster(ptx.in_block(barrier, rank), is_first)


def await_signals(spec: KernelSpec, barrier: Value, parity: Value) -> None:
    (ptx.wait if spec.cluster_size == 1 else ptx.acquire_from_cluster)(barrier, parity)
