"""The Hopper kernels that a default build compiles."""

from functools import partial

from ..dtypes import HALF_TYPES, WEIGHT_TYPES
from ..quantized import BLOCKWISE, GROUPWISE
from ..spec import EXTENDED, K_BLOCKS
from .rows import ALL_SCALED, E4M3, FP8, INT8, Row

INTEGERS_AND_TF32 = ("tf32", "s8", "u8")
ALL_MIXED = tuple((half, weight, half) for weight in WEIGHT_TYPES for half in HALF_TYPES)
INT4 = tuple((half, "u4", half) for half in HALF_TYPES)

_scaled = partial(Row, "dsl", "scaled_gemm", "rc")
_packed = partial(Row, "dsl", "mixed_gemm", "rc")
_mixed = partial(_packed, "decode")
_cutlass = partial(Row, "cutlass", "scaled_gemm", "rc")
_extended = partial(Row, "dsl", traits=(EXTENDED,))
_softmax = partial(Row, "dsl", dtypes=("bf16",))
_grouped = partial(Row, "dsl", "grouped_gemm")
_grouped_gate = partial(Row, "dsl", "grouped_gated_gemm")
_grouped_scaled = partial(Row, "dsl", "grouped_scaled_gemm", "rc")

ROWS = (
    Row("cutlass", "gemm", "rc rr cr cc", "cooperative", "128x256/2x1"),
    Row("cutlass", "gemm", "rc rr cr cc", "pingpong", "128x128/2x1"),
    Row("cutlass", "gemm", "rc", "cooperative", "128x256/2x1", INTEGERS_AND_TF32),
    Row("cutlass", "gemm", "rc", "pingpong", "128x128/2x1", INTEGERS_AND_TF32),
    Row("cutlass", "gemm", "rc", "pingpong", "128x32 64x64", ("tf32",)),
    # Many widths, so that some tile fills the last wave. A tile without a cluster can be split
    # along K in pairs on every SM, and 1x2 serves odd counts of rows.
    Row("dsl", "gemm", "rc rr cr cc", "cooperative", "128x256/2x1 128x128"),
    Row("dsl", "gemm", "rc rr cr", "cooperative", "128x192/2x1 128x160/2x1 64x128/2x1 64x64"),
    Row("dsl", "gemm", "rc rr cr", "cooperative", "128x256/1x2 128x128/1x2 192x128/1x2 64x64/2x2"),
    Row("dsl", "gemm", "rc rr cr", "pingpong", "128x192/2x1 128x128/2x1"),
    Row("dsl", "gemm", "rc cr", "cooperative", "192x192/2x1 128x64/2x2"),
    Row("dsl", "gemm", "rr cr", "cooperative", "128x64/2x1 64x128"),
    Row("dsl", "gemm", "rc", "cooperative", "128x224/2x1 128x176/2x1 128x128/2x1 128x112/2x1"),
    Row("dsl", "gemm", "rc", "cooperative", "128x96/2x1 128x96/2x2 128x160/1x2 128x80/1x2"),
    Row("dsl", "gemm", "rc", "cooperative", "64x224/2x1 64x96/2x1 64x64/2x1 64x48/1x2 128x160"),
    Row("dsl", "gemm", "cr", "cooperative", "64x256"),
    # For a thin N.
    Row("dsl", "gemm", "rc rr", "cooperative", "256x16 256x32 256x64"),
    Row("dsl", "gemm", "rc cr", "cooperative", "64x16 64x32 128x16"),
    # A swapped tile's M is the most tokens that it takes. These compile five times as long.
    Row("dsl", "gemm", "rc rr", "swapped", "256x128 256x128/1x2 256x128/2x1 184x192/2x1"),
    Row("dsl", "gemm", "rc rr", "swapped", "128x64 128x64/2x1 128x64/1x4 128x128/2x2"),
    Row("dsl", "gemm", "rc", "swapped", "128x128/4x1 128x64x128/1x4"),
    Row("dsl", "gated_gemm", "rc", "swapped", "144x256 144x256/2x1 128x128/1x2"),
    _scaled("swapped", "192x128/1x2 192x128/2x1", E4M3),
    _scaled("swapped", "256x128/1x2", E4M3, fast_accum=True),
    _packed("swapped", "256x128x128 256x128x128/1x2 160x192x128", INT4, (1, 1, 128)),
    _packed("swapped", "224x128x128", INT4, (1, 1, 32)),
    # Without a count of stages, two decode blocks fit on an SM.
    Row("dsl", "gemm", "rc rr", "decode", "8x64 32x64 32x64x128:9"),
    Row("dsl", "gemm", "rc", "decode", "8x64x128 8x128 16x64x128:10 16x128 32x128"),
    Row("dsl", "gated_gemm", "rc rr", "cooperative", "128x256/2x1 128x128"),
    Row("dsl", "gated_gemm", "rc", "cooperative", "128x224/2x1 128x256/1x2 64x256"),
    Row("dsl", "gated_gemm", "rc", "pingpong", "128x192/2x1"),
    Row("dsl", "gated_gemm", "rc rr", "decode", "8x128 32x128"),
    Row("dsl", "gated_gemm", "rc", "decode", "8x64x128 16x128 32x64x128:9"),
    Row("dsl", "activation_grad", "rc rr", "cooperative", "128x256/2x1"),
    Row("dsl", "activation_grad", "rr", "cooperative", "128x128"),
    Row("dsl", "gate_grad", "rr", "cooperative", "128x256/2x1 128x128"),
    # With this epilogue, cooperative tiles take up to a fifth longer, and the widest tiles spill.
    Row("dsl", "recomputing_gate_grad", "rr", "pingpong", "128x128/2x1"),
    Row("dsl", "heads_gemm", "rc", "cooperative", "128x256/2x1"),
    # For LoRA. Any other kernel takes copies of the operands that hold their extension too.
    _extended("gemm", "rc rr", "cooperative", "128x256/2x1 128x192/2x1 128x128"),
    _extended("gated_gemm", "rc", "cooperative", "128x256/2x1 128x128"),
    _extended("activation_grad", "rc rr", "cooperative", "128x256/2x1"),
    _extended("gate_grad", "rr", "cooperative", "128x256/2x1 128x128"),
    # The terms of a softmax need bf16's range. Their FP32 epilogue cannot be deferred.
    _softmax("softmax_gemm", "rc", "cooperative", "128x256/2x1"),
    _softmax("softmax_gemm", "rc", "pingpong", "128x160/2x1 128x128/2x1 64x256/2x1"),
    _softmax("biased_softmax_gemm", "rc", "pingpong", "128x128/2x1"),
    _softmax("capped_softmax_gemm", "rc", "pingpong", "128x128/2x1"),
    Row("dsl", "limited_gemm", "rc rr cr", "cooperative", "128x256/2x1 128x128"),
    Row("dsl", "limited_gemm", "rr cr", "cooperative", "128x192/2x1 128x256/1x2", ("bf16",)),
    Row("dsl", "limited_gemm", "cr", "pingpong", "128x192/2x1", ("bf16",)),
    # Groupwise kernels serve every recipe. The rarest types have few other kernels.
    _scaled("cooperative", "128x128", ALL_SCALED, GROUPWISE),
    _scaled("cooperative", "256x128/1x2:3", E4M3, GROUPWISE),
    _scaled("decode", "8x64 32x64", ALL_SCALED, GROUPWISE),
    _scaled("decode", "8x128 16x64 16x128", E4M3 + INT8, GROUPWISE),
    # With a stage less, a whole tile of results fits in shared memory on its way out.
    _scaled("cooperative", "256x128/1x2:3", FP8, BLOCKWISE),
    _scaled("cooperative", "128x192/2x1:4 128x128 128x112 128x64/1x2 64x128", E4M3, BLOCKWISE),
    _scaled("cooperative", "128x256/2x1 128x128", ALL_SCALED),
    _scaled("cooperative", "128x96 128x64/1x2 64x128 64x64", E4M3 + INT8),
    _scaled("cooperative", "128x112", E4M3),
    _scaled("pingpong", "128x192/2x1", INT8),
    _scaled("cooperative", "128x256/2x1 128x128 128x64/1x2", E4M3, fast_accum=True),
    _scaled("pingpong", "128x192/2x1", E4M3, fast_accum=True),
    _mixed("16x64x128 16x128x128 64x128x128 128x128x128:4", ALL_MIXED, (1, 1, 32)),
    _mixed("8x128x256", INT4, (1, 1, 32)),
    _mixed("8x64x256 8x128x256 16x64x256 16x128x256 32x128x256", INT4, (1, 1, 128)),
    _mixed("32x64x128 64x128x128 64x256x128:6 128x128x128:5", INT4, (1, 1, 128)),
    # CUTLASS's are slow to compile. FP32 results serve every other type, and every type of bias.
    _cutlass("cooperative", "128x128/2x1", E4M3[:1]),
    _cutlass("cooperative", "128x256/2x1", E4M3[:1], fast_accum=True),
    _cutlass("cooperative", "128x128/1x2", E4M3[:1], BLOCKWISE),
    _cutlass("pingpong", "128x128/2x1", INT8[:1]),
    _cutlass("cooperative", "128x128/2x1", (("e4m3", "e4m3", "f32"), ("s8", "s8", "f32"))),
    _cutlass("cooperative", "128x128/1x2", (("e4m3", "e4m3", "f32"),), BLOCKWISE),
    Row("cutlass", "mixed_gemm", "rc", "cooperative", "64x128x128", INT4[:1], (1, 1, 128)),
    # Clusters lie along N, since a taller tile would waste more of each group's last rows.
    _grouped("rc rr cr", "cooperative", "128x256/1x2 128x128"),
    _grouped("rc rr", "pingpong", "128x192/1x2"),
    _grouped("cr", "pingpong", "128x192/2x1"),
    _grouped("rc rr", "cooperative", "128x256", gathers=True),
    _grouped("rc rr", "decode", "8x128 32x128", gathers=True),
    _grouped_gate("rc rr", "cooperative", "128x256/1x2"),
    _grouped_gate("rc rr", "cooperative", "128x256", gathers=True),
    _grouped_gate("rc rr", "decode", "8x128 32x128", gathers=True),
    Row("dsl", "grouped_gate_grad", "rc rr", "cooperative", "128x256/1x2 128x192/1x2"),
    _grouped_scaled("cooperative", "128x128", FP8, GROUPWISE),
    _grouped_scaled("cooperative", "128x256/1x2:3", E4M3, BLOCKWISE),
    _grouped_scaled("cooperative", "128x256/1x2", E4M3),
    _grouped_scaled("decode", "8x128 32x128", E4M3, GROUPWISE),
    # For the weights' gradients of FP8 experts.
    _grouped_scaled("cooperative", "128x256/2x1", E4M3, traits=(K_BLOCKS,)),
    _grouped_scaled("cooperative", "256x128/1x2:3", E4M3, GROUPWISE, traits=(K_BLOCKS,)),
    Row("cutlass", "grouped_gemm", "rc rr cr", "cooperative", "128x256/1x2", ("bf16",)),
    Row("dsl", "triangular_gemm", "rc cr", "cooperative", "128x256/2x1 128x128 64x64"),
    Row("dsl", "triangular_gemm", "rc", "cooperative", "192x192"),
)
