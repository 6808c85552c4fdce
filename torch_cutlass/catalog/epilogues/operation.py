"""What a kernel computes: a kind of product, and an epilogue."""

from dataclasses import dataclass

from .graph import Epilogue


@dataclass(frozen=True)
class Operation:
    epilogue: Epilogue
    pack: str = "gemm"
    # Whether the operands are 8 or 4 bits wide, and come with scales.
    is_quantized: bool = False
    # Whether its epilogue is LINEAR or a part of that, which CUTLASS's kernels fuse too.
    is_linear: bool = False
    # Whether "grouped_" and its name is an operation too, and whether this is that one.
    has_groups: bool = False
    is_grouped: bool = False
    # Whether its op and that op's gradients are derived from the epilogue, or written in ops/.
    is_derived: bool = True
    # Whether its kernels skip the rows, or the part of K, past a count that lies in device memory.
    has_limit: bool = False
