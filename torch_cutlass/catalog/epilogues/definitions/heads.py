"""q, k and v of an attention layer.

A graph cannot relate the columns of a head, so this one stops at the bias. The norm and RoPE that
follow it are stated in csrc/kernels/heads_abi.h.
"""

from ..graph import RESULT, ROW, Epilogue, Input, Output
from ..nodes import PRODUCT
from ..operation import Operation

HEADS_GEMM = "heads_gemm"
# Those that divide a tile, and give a lane whole runs of eight columns in each half of a head.
HEAD_DIMS = (64, 128, 256)

_bias = Input("bias", ROW, RESULT, is_optional=True)
_biased = Epilogue((_bias,), (Output("out", PRODUCT + _bias.node, dtype=RESULT),))
OPERATIONS = {HEADS_GEMM: Operation(_biased, is_linear=True, is_derived=False)}
