"""Blackwell kernels of ours that between them take every path of the code."""

from dataclasses import replace

from torch_cutlass.catalog.shipped import shipped_tma
from torch_cutlass.catalog.shipped.rows import Row, expand

BF16 = ("bf16",)
E4M3 = (("e4m3", "e4m3", "bf16"),)
FP4 = (("e2m1", "e2m1", "bf16"),)

# What the rules allow and no default build has.
UNSHIPPED = [
    spec
    for row in (
        Row("dsl", "gemm", "rc", "2sm", "256x128/4x4 128x96/4x2", BF16),
        Row("dsl", "gemm", "cr", "2sm", "256x96/4x1", BF16),
        Row("dsl", "gemm", "cc", "1sm", "128x80x128/2x2 64x256/2x1", BF16),
        Row("dsl", "gemm", "cr", "1sm", "128x96", ("s8",)),
        Row("dsl", "gated_gemm", "rc", "2sm", "256x192/4x1", BF16),
        Row("dsl", "scaled_gemm", "cr", "1sm", "128x192/2x2", E4M3, (1, 1, 32), scale_type="e8m0"),
        Row("dsl", "scaled_gemm", "rc", "2sm", "256x192/4x2", FP4, (1, 1, 16), scale_type="e4m3"),
        Row("dsl", "grouped_gemm", "rc", "1sm", "64x128 128x256/2x1", BF16, gathers=True),
        Row("dsl", "grouped_gemm", "cr", "1sm", "128x128/2x2", BF16),
    )
    for spec in expand(row)
]


def _shipped():
    """Of kernels that differ only between bf16 and fp16, the first."""
    kept = {}
    for spec in shipped_tma(100):
        types = {name: getattr(spec, name) for name in ("dtype_a", "dtype_b", "dtype_out")}
        twin = replace(spec, **{name: "bf16" for name, dtype in types.items() if dtype == "f16"})
        if spec.family == "dsl":
            kept.setdefault(twin, spec)
    return list(kept.values())


SAMPLES = _shipped() + UNSHIPPED
