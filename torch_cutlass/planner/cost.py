"""How long a launch takes."""

from ..catalog.spec import KernelSpec
from .gpus import Gpu
from .schedules import Schedule, Workload


def gemm_seconds(spec: KernelSpec, work: Workload, schedule: Schedule, gpu: Gpu) -> float:
    tile_m, tile_n, _ = spec.tile
    tiles = work.batch * -(-work.m // tile_m) * -(-work.n // tile_n)
    rate = 5e12 if spec.uses_tma else 1e12
    return 3e-6 + -(-tiles // gpu.sms) * 2 * tile_m * tile_n * work.k / rate


def elementwise_seconds(bytes_moved: int, gpu: Gpu) -> float:
    """Of a copy, a finish or a clear."""
    return 2e-6 + bytes_moved / (0.8 * gpu.bandwidth)
