"""The element types that kernels compute with."""

from dataclasses import dataclass
from itertools import product


@dataclass(frozen=True)
class DType:
    name: str
    bits: int
    cpp: str
    torch_name: str
    accumulator: str
    # Equal to TcDType in csrc/abi.h. Types that share a memory format share a code.
    code: int
    # The DSL's name, if its WGMMA kernels multiply this type.
    dsl: str | None = None

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def is_integer(self) -> bool:
        return self.accumulator == "s32"

    @property
    def storage(self) -> "DType":
        """The type of the tensors that hold these elements: TF32 lives in FP32 tensors."""
        return BY_TORCH_NAME[self.torch_name]

    @property
    def tma_alignment(self) -> int:
        """Elements in the 16 bytes that TMA wants every address and stride to be a multiple of."""
        return 128 // self.bits


DTYPES: dict[str, DType] = {
    dtype.name: dtype
    for dtype in (
        DType("bf16", 16, "cutlass::bfloat16_t", "bfloat16", "f32", 1, "BFloat16"),
        DType("f16", 16, "cutlass::half_t", "float16", "f32", 2, "Float16"),
        DType("f32", 32, "float", "float32", "f32", 3),
        DType("tf32", 32, "float", "float32", "f32", 3),
        DType("f64", 64, "double", "float64", "f64", 4),
        DType("s8", 8, "int8_t", "int8", "s32", 5, "Int8"),
        DType("u8", 8, "uint8_t", "uint8", "s32", 6, "Uint8"),
        DType("s32", 32, "int32_t", "int32", "s32", 7),
        DType("e4m3", 8, "cutlass::float_e4m3_t", "float8_e4m3fn", "f32", 8, "Float8E4M3FN"),
        DType("e5m2", 8, "cutlass::float_e5m2_t", "float8_e5m2", "f32", 9, "Float8E5M2"),
        DType("s64", 64, "int64_t", "int64", "s32", 10),
        DType("e8m0", 8, "cutlass::float_ue8m0_t", "float8_e8m0fnu", "f32", 11),
        DType("e2m1x2", 8, "uint8_t", "float4_e2m1fn_x2", "f32", 12),
        DType("e2m1", 4, "cutlass::float_e2m1_t", "float4_e2m1fn_x2", "f32", 12),
        DType("c64", 64, "cutlass::complex<float>", "complex64", "c64", 13),
        DType("c128", 128, "cutlass::complex<double>", "complex128", "c128", 14),
        DType("s4", 4, "cutlass::int4b_t", "int8", "s32", 5),
        DType("u4", 4, "cutlass::uint4b_t", "uint8", "s32", 6),
    )
}

# Reversed, so that the first row to name a torch dtype is its storage type.
BY_TORCH_NAME: dict[str, DType] = {d.torch_name: d for d in reversed(DTYPES.values())}

HALF_TYPES = ("bf16", "f16")
COMPLEX_TYPES = ("c64", "c128")
FP8_TYPES = ("e4m3", "e5m2")
# The operands of `scaled_gemm`, and the weights of `mixed_gemm`.
SCALED_PAIRS = (*product(FP8_TYPES, repeat=2), ("s8", "s8"))
WEIGHT_TYPES = ("u4", "s8", *FP8_TYPES)
# What `scaled_gemm` can round to. The 8-bit types saturate.
SCALED_RESULTS = (*HALF_TYPES, "f32", *FP8_TYPES, "s8")

# The result types of each operand type of `gemm`; the first is the default.
RESULT_TYPES: dict[str, tuple[str, ...]] = {
    "bf16": ("bf16", "f32"),
    "f16": ("f16", "f32"),
    "f32": ("f32",),
    "tf32": ("f32",),
    "f64": ("f64",),
    "s8": ("s32",),
    "u8": ("s32",),
    "c64": ("c64",),
    "c128": ("c128",),
}
