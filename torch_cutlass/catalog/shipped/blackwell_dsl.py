"""Our own Blackwell kernels that a default build compiles."""

from functools import partial
from itertools import product

from ..dtypes import FP8_TYPES, HALF_TYPES
from .rows import ALL_SCALED, E4M3, INT8, Row

EVERY_LAYOUT = "rc rr cr cc"
MXFP8 = tuple(product(FP8_TYPES, FP8_TYPES, HALF_TYPES))
FP4 = tuple(("e2m1", "e2m1", out) for out in HALF_TYPES)

_gemm = partial(Row, "dsl", "gemm")
_scaled = partial(Row, "dsl", "scaled_gemm")
_mx = partial(_scaled, scale_block=(1, 1, 32), scale_type="e8m0")
_nvfp4 = partial(_scaled, scale_block=(1, 1, 16), scale_type="e4m3")
_grouped = partial(Row, "dsl", "grouped_gemm")
_grouped_gate = partial(Row, "dsl", "grouped_gated_gemm")

# Nothing was timed, so these are few: the largest tile, and smaller ones for fewer rows or columns.
ROWS = (
    _gemm(EVERY_LAYOUT, "2sm", "256x256"),
    _gemm("rc rr cr", "1sm", "128x128"),
    _gemm("rc", "2sm", "256x192/2x2 128x128"),
    _gemm("rc rr", "1sm", "64x64"),
    _gemm("rc", "1sm", "64x32/1x4"),
    _gemm("rc rr cr", "2sm", "256x256", ("tf32",)),
    _gemm("rc rr", "2sm", "256x256", ("s8", "u8")),
    Row("dsl", "gated_gemm", "rc rr", "2sm", "256x256"),
    Row("dsl", "gated_gemm", "rc", "1sm", "64x128"),
    Row("dsl", "activation_grad", "rr", "2sm", "256x256"),
    Row("dsl", "gate_grad", "rr", "2sm", "256x256"),
    Row("dsl", "recomputing_gate_grad", "rr", "2sm", "256x256"),
    _scaled("rc", "2sm", "256x256", ALL_SCALED),
    _scaled("rc", "1sm", "64x64", E4M3 + INT8),
    _scaled("rr cr", "2sm", "256x256", E4M3[:1]),
    _scaled("rc", "2sm", "256x256", (("e4m3",) * 3, ("e4m3", "e4m3", "e5m2"), ("s8",) * 3)),
    _mx("rc", "2sm", "256x256", MXFP8 + FP4),
    _mx("rc", "1sm", "128x64", E4M3[:1] + FP4[:1]),
    _mx("rc", "2sm", "256x192", E4M3[:1]),
    _nvfp4("rc", "2sm", "256x256", FP4),
    _nvfp4("rc", "1sm", "128x128", FP4[:1]),
    _grouped("rc rr", "1sm", "128x256/1x2"),
    _grouped("cr", "2sm", "256x256"),
    _grouped("rc rr", "2sm", "128x256", gathers=True),
    _grouped_gate("rc rr", "2sm", "128x256", gathers=True),
    Row("dsl", "grouped_gate_grad", "rc rr", "1sm", "128x256/1x2"),
    Row("dsl", "grouped_scaled_gemm", "rc", "1sm", "128x256/1x2", E4M3),
)
