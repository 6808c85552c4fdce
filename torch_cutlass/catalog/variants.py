"""What sets CUTLASS's rarer kernels apart from those that ship."""

from .spec import KernelSpec

# Epilogues that store from registers, and have no bias. The second is for swapped operands.
DIRECT, TRANSPOSED = "direct", "transposed"
# The tensor cores add up in FP16.
HALF_SUMS = "acc16"
# `c` and the bias have the operands' type, though the result is FP32.
HALF_SOURCE = "c16"
# In the order in which a spec lists them.
TRAITS = (DIRECT, TRANSPOSED, HALF_SUMS, HALF_SOURCE)

# SM80-style arithmetic that trades accuracy for speed, in ways that PyTorch has no switch for.
GAUSSIAN, TRIPLE_TF32, COMPLEX_TF32 = "gaussian", "3xtf32", "tf32"

# The widest load or store of a thread.
VECTOR_BITS = 128

_FLAWS = {
    HALF_SUMS: "it adds up in FP16",
    GAUSSIAN: "it makes a complex product of three real ones, which is less accurate",
    TRIPLE_TF32: "it makes an FP32 product of three in TF32, which is less accurate",
    COMPLEX_TF32: "it rounds complex values to TF32",
}


def is_hopper_cutlass(spec: KernelSpec) -> bool:
    return spec.family == "cutlass" and spec.uses_tma and not spec.is_blackwell


def is_variant(spec: KernelSpec) -> bool:
    """Whether it needs csrc/kernels/sm90_variants.cuh."""
    has_option = spec.traits or spec.alignment or spec.scheduler or spec.no_source
    is_transposed_tf32 = spec.dtype_a == "tf32" and spec.layout != "rc"
    is_usual = not (has_option or is_transposed_tf32 or spec.schedule == "plain")
    return is_hopper_cutlass(spec) and not is_usual


def stores_directly(spec: KernelSpec) -> bool:
    return is_hopper_cutlass(spec) and (DIRECT in spec.traits or TRANSPOSED in spec.traits)


def result_alignment(spec: KernelSpec, result_bits: int) -> int:
    """The elements that one store of an SM80-style kernel takes."""
    is_vectorised = spec.schedule == "tensorop"
    return min(spec.operand_alignment, VECTOR_BITS // result_bits) if is_vectorised else 1


def why_only_forced(spec: KernelSpec) -> str | None:
    """The promise that the kernel breaks, if any."""
    if spec.scheduler == "streamk":
        return "its blocks wait for each other"
    for trait in spec.traits:
        if trait in _FLAWS:
            return _FLAWS[trait]
    if spec.dtype_a == "tf32" and spec.alignment and is_hopper_cutlass(spec):
        return "it cuts FP32 down to TF32, where TMA rounds"
    return None


def least_cuda(spec: KernelSpec) -> tuple[int, int]:
    """The first toolkit that compiles a kernel of CUTLASS's for Hopper's tensor cores."""
    if spec.ragged or spec.scale_block:
        return 12, 3
    is_first = spec.schedule == "plain" or (spec.schedule == "pingpong" and not spec.alignment)
    return (12, 0) if is_first and not (spec.fast_accum or spec.scheduler) else (12, 1)
