"""The limits that our own kernels have on every architecture."""

from ..architectures import ARCHITECTURES
from ..geometry import MAX_STAGES, geometry
from ..rule import Rules
from ..spec import KernelSpec


def pipeline(spec: KernelSpec) -> Rules:
    shape, room = geometry(spec), ARCHITECTURES[spec.arch].smem_bytes
    yield 2 <= shape.stages <= MAX_STAGES, f"a pipeline has 2 to {MAX_STAGES} stages"
    yield shape.smem_bytes <= room, "the stages do not fit in shared memory"
    if spec.gathers:
        yield spec.cluster[1] == 1, "gathered rows cannot be multicast"
        yield spec.tile[2] * spec.operand.bytes == 128, "a K step gathers 128 bytes of each row"
