"""CUTLASS's Blackwell kernels that a default build compiles. They are compiled, never run."""

from functools import partial
from itertools import product

from ..dtypes import FP8_TYPES, HALF_TYPES, SCALED_PAIRS
from ..quantized import BLOCKWISE, GROUPWISE
from .rows import Row

# A kernel with an FP32 result serves the rarer results too, through the finish kernel.
HALVES_TO_F32 = tuple((half, half, "f32") for half in HALF_TYPES)
SCALED_TO_F32 = tuple((*pair, "f32") for pair in SCALED_PAIRS)
FP8_TO_F32 = tuple((*pair, "f32") for pair in product(FP8_TYPES, repeat=2))
E4M3_TO_BF16 = (("e4m3", "e4m3", "bf16"),)
FP4_TO_BF16, FP4_TO_F32 = ((("e2m1", "e2m1", out),) for out in ("bf16", "f32"))

_gemm = partial(Row, "cutlass", "gemm")
_scaled = partial(Row, "cutlass", "scaled_gemm", "rc", no_source=True)
_mx = partial(_scaled, scale_block=(1, 1, 32), scale_type="e8m0")
_nvfp4 = partial(_scaled, scale_block=(1, 1, 16), scale_type="e4m3")
_grouped = partial(Row, "cutlass", "grouped_gemm", no_source=True)
_grouped_scaled = partial(Row, "cutlass", "grouped_scaled_gemm", "rc", no_source=True)

# Only the static scheduler can leave SMs free for `sm_margin`, so most kernels have it.
ROWS = (
    _gemm("rc rr cr cc", "2sm", "256x256"),
    _gemm("rc rr cr cc", "2sm", "256x256", HALVES_TO_F32),
    _gemm("rc", "2sm", "256x256", ("tf32", "s8", "u8")),
    # For few rows, where the large tile would leave most SMs idle.
    _gemm("rc", "1sm", "64x64", ("bf16",), scheduler="dynamic"),
    _scaled("2sm", "256x256", E4M3_TO_BF16),
    _scaled("2sm", "256x128", SCALED_TO_F32),
    # Beside this main loop, the static scheduler spills.
    _scaled("2sm", "256x128", E4M3_TO_BF16 + FP8_TO_F32, BLOCKWISE, scheduler="dynamic"),
    _scaled("1sm", "128x64", FP8_TO_F32, GROUPWISE, scheduler="dynamic"),
    _mx("1sm", "128x128", E4M3_TO_BF16),
    _mx("2sm", "256x128", FP8_TO_F32 + FP4_TO_F32),
    _nvfp4("2sm", "256x256", FP4_TO_BF16),
    _nvfp4("2sm", "256x128", FP4_TO_F32),
    # Clusters lie along N, since a taller tile would waste more of each group's last rows.
    _grouped("rc rr", "1sm", "128x256/1x2", HALF_TYPES + HALVES_TO_F32),
    _grouped("cr", "2sm", "256x256", HALF_TYPES + HALVES_TO_F32),
    _grouped_scaled("1sm", "128x128", E4M3_TO_BF16, BLOCKWISE),
    _grouped_scaled("1sm", "128x64", E4M3_TO_BF16, GROUPWISE),
)
