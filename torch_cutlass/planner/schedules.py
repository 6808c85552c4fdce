"""The ways in which one kernel can walk one product."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..catalog.geometry import geometry
from ..catalog.spec import KernelSpec
from .gpus import Gpu
from .problem import Options


@dataclass(frozen=True)
class Workload:
    """One launch, as far as its speed depends on it. Every size is positive."""

    batch: int
    m: int
    n: int
    k: int
    # Bytes that the epilogue reads and writes for each element of the result.
    epilogue_bytes: int
    activation: str | None = None
    tma_stores: bool = True


@dataclass(frozen=True)
class Schedule:
    """The fields of TcSchedule that are a choice, and the workspace that they need."""

    workers: int
    along_m: bool = False
    group: int = 1
    whole_tiles: int = 0
    sharers: int = 0
    partial_floats: int = 0
    # These must be zeroed before each launch.
    counter_words: int = 0


def schedules(spec: KernelSpec, work: Workload, gpu: Gpu, options: Options) -> Iterator[Schedule]:
    """None, if `options` rules the kernel out for this workload."""
    columns = geometry(spec).out_columns if spec.family == "dsl" else spec.tile[1]
    tiles_m = -(-work.m // (spec.tile[0] * spec.cluster[0]))
    tiles_n = -(-work.n // (columns * spec.cluster[1]))
    tiles = work.batch * tiles_m * tiles_n
    if spec.schedule == "decode":
        yield Schedule(tiles, sharers=1)
    else:
        workers = min(tiles, gpu.workers(spec.cluster_size, options.sm_margin))
        yield Schedule(workers, whole_tiles=tiles)
