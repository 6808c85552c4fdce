"""The cases of gemm."""

from collections.abc import Iterator
from functools import partial

from ...catalog.spec import KernelSpec
from .case import RELU, SCALED, Case, Size, Sizes, Storage, factors_of

LARGE = Sizes(
    Size(2100, 4120, 712), Size(333, 1001, 139), Size(270, 328, 72, (3,)), Size(140, 264, 4104)
)
DECODE = Sizes(
    Size(77, 36040, 200), Size(1, 1001, 1099), Size(19, 328, 72, (3,)), Size(13, 264, 4104)
)
# Some pair of SMs gets five of the largest tiles, and so returns twice to an accumulator.
BLACKWELL = LARGE._replace(many_waves=Size(3300, 5968, 456))
# Either operand is the vector, on and off 16 bytes.
GEMV = Sizes(Size(36040, 1, 200), Size(1, 1001, 1099), Size(1, 328, 72, (3,)), Size(13, 1, 4104))
# Runs of rows, whole matrices in patches and in elements, and warps that share K.
SMALL = Sizes(
    Size(400_040, 16, 40), Size(21, 43, 27, (1101,)), Size(3, 4, 8, (5003,)), Size(24, 40, 4104)
)


def cases_of(spec: KernelSpec) -> Iterator[Case]:
    sizes, storage = sizes_of(spec), Storage.of(spec)
    storage = storage if spec.operand.is_integer else storage._replace(addend=storage.a)
    case = partial(Case, storage=storage, factors=factors_of(spec), is_complex=storage.a.is_complex)
    out = spec.dtype_out if spec.dtype_out != spec.dtype_a else None
    everything = ("a", "b", "bias") if spec.no_source else ("a", "b", "bias", "c")
    yield case("gemm", sizes.many_waves, out_dtype=out)
    yield case("gemm", sizes.unaligned, everything, SCALED, out)
    yield case("gemm", sizes.batched, everything, SCALED, out)
    yield case("gemm", sizes.long_k, ("a", "b", "bias"), out_dtype=out)
    # These kernels choose their outputs at run time. Integers have one, and no activation.
    if spec.family == "dsl" and not spec.operand.is_integer:
        yield case("_gemm_saving", sizes.many_waves, everything, SCALED + RELU)
        yield case("gemm", sizes.batched, everything, SCALED, "f32")
    if spec.op == "complex_gemm":
        for names in (("a",), ("b",), ("a", "b")):
            bits = tuple((f"conjugate_{name}", True) for name in names)
            yield case("_conjugate_gemm", sizes.unaligned, everything, SCALED + bits)


def sizes_of(spec: KernelSpec) -> Sizes:
    if spec.uses_tma and not spec.alignment:
        return DECODE if spec.schedule == "decode" else BLACKWELL if spec.is_blackwell else LARGE
    # A kernel that loads without TMA takes only sizes that are multiples of its alignment.
    sizes = {"gemv": GEMV, "small": SMALL}.get(spec.schedule, LARGE)
    return Sizes(*(size.rounded_up(spec.operand_alignment) for size in sizes))
