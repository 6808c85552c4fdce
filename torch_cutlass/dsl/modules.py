"""Which module holds a kernel. A compile imports no other kernel, and its cache key has none."""

from ..catalog.epilogues.definitions.heads import HEADS_GEMM
from ..catalog.spec import KernelSpec


def module_of(spec: KernelSpec) -> str:
    if spec.is_blackwell:
        return f"{__package__}.sm100.block"
    if spec.op == HEADS_GEMM:
        return f"{__package__}.sm90.heads"
    return f"{__package__}.sm90.{spec.schedule if spec.swaps_operands else 'persistent'}"
