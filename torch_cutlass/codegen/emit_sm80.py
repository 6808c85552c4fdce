"""The template arguments of SM80-style instances."""

from ..catalog.dtypes import DTYPES
from ..catalog.layouts import CPP_LAYOUTS
from ..catalog.rules.sm80 import WARP_INSTRUCTIONS
from ..catalog.spec import KernelSpec, Shape
from ..catalog.variants import GAUSSIAN, TRIPLE_TF32, result_alignment

# CUTLASS's tags, by the op and the traits.
OPERATORS = {
    ("gemm",): "OpMultiplyAdd",
    ("gemm", TRIPLE_TF32): "OpMultiplyAddFastF32",
    ("complex_gemm",): "OpMultiplyAddComplex",
    ("complex_gemm", GAUSSIAN): "OpMultiplyAddGaussianComplex",
    ("complex_gemm", TRIPLE_TF32): "OpMultiplyAddComplexFastF32",
}
OWN_HEADERS = {"gemv": "kernels/gemv.cuh", "small": "kernels/small_gemm.cuh"}


def header_of(spec: KernelSpec) -> str:
    return OWN_HEADERS.get(spec.schedule, f"kernels/sm80_{spec.op}.cuh")


def instance(spec: KernelSpec) -> str:
    """The C++ type that TC_CUTLASS_INSTANCE takes."""
    operand, result = spec.operand.cpp, DTYPES[spec.dtype_out]
    sums = [result.cpp, spec.accumulator.cpp]
    if spec.schedule == "small":
        return f"tc::SmallGemm<{operand}, {result.cpp}>"
    if not (spec.warp_tile and spec.instruction):
        threads, _, loads = spec.tile
        along_k = str(spec.layout == "rc").lower()
        return f"tc::Gemv<{', '.join([operand, *sums, along_k])}, {threads}, {loads}>"
    operands = [operand, *(CPP_LAYOUTS[letter] for letter in spec.layout)]
    blocking = [
        *(f"tc::Shape<{m}, {n}, {k}>" for m, n, k in (spec.tile, spec.warp_tile, spec.instruction)),
        {"simt": "tc::Simt", "tensorop": "tc::TensorOp"}[spec.schedule],
        str(spec.stages),
    ]
    tags = [f"cutlass::arch::{tag}" for tag in (_arch(spec, spec.instruction), _operator(spec))]
    if spec.op == "complex_gemm":
        template, lines = "Sm80ComplexGemm", [operands, blocking, tags]
    else:
        alignments = [str(spec.alignment), str(result_alignment(spec, result.bits))]
        template, lines = "Sm80Gemm", [operands + sums, blocking, tags + alignments]
    return f"tc::{template}<" + ",\n                 ".join(map(", ".join, lines)) + ">"


def _arch(spec: KernelSpec, instruction: Shape) -> str:
    if spec.schedule == "simt":
        return "Sm50" if spec.stages == 2 else "Sm80"
    return f"Sm{WARP_INSTRUCTIONS[spec.schedule, spec.dtype_a][instruction]}"


def _operator(spec: KernelSpec) -> str:
    if spec.operand.is_integer and spec.schedule == "tensorop":
        # CUTLASS wraps no other form of these instructions.
        return "OpMultiplyAddSaturate"
    return OPERATORS[(spec.op, *spec.traits)]
