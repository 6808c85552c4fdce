"""The calls that `verify` puts a plain or fused GEMM kernel through, and their exact results."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ...catalog.spec import KernelSpec
from ..operands import torch_dtype
from .case import RELU, SCALED, Case, Size, Sizes, factor_range, laid_out

LARGE = Sizes(
    Size(2100, 4120, 712), Size(333, 1001, 139), Size(270, 328, 72, (3,)), Size(140, 264, 4104)
)
DECODE = Sizes(
    Size(77, 36040, 200), Size(1, 1001, 1099), Size(19, 328, 72, (3,)), Size(13, 264, 4104)
)
# Some pair of SMs gets five of the largest tiles, and so returns twice to an accumulator.
BLACKWELL = replace(LARGE, many_waves=Size(3300, 5968, 456))
# Either operand is the vector, on and off 16 bytes.
GEMV = Sizes(Size(36040, 1, 200), Size(1, 1001, 1099), Size(1, 328, 72, (3,)), Size(13, 1, 4104))


# Each fused operation's tensors, its raw op, and the raw op that gives its further results.
FUSED = {
    "gated_gemm": (("a", "b_gate", "b_up"), "gated_gemm", "_gated_gemm_saving"),
    "activation_grad": (("a", "b", "pre"), "_activation_grad", "_activation_bias_grad"),
    "gate_grad": (("a", "b", "gate", "up"), "_gate_grad", "_gate_grad"),
}


class GemmCase(Case):
    def operands(self, spec: KernelSpec, device: torch.device) -> dict[str, Tensor]:
        dtype = torch_dtype(spec.dtype_a)
        addend_dtype = torch_dtype(spec.dtype_out) if spec.operand.is_integer else dtype
        tensors = {}
        for name, values in _values(self, factor_range(spec.dtype_a), dtype.is_complex).items():
            if _is_factor(name):
                order = spec.layout[0 if name == "a" else 1]
                tensors[name] = laid_out(values.to(dtype), order, spec.operand_alignment, device)
            else:
                tensors[name] = values.to(addend_dtype).to(device)
        return tensors

    def expected(self, spec: KernelSpec, device: torch.device) -> list[Tensor]:
        dtype = torch_dtype(self.out_dtype or spec.dtype_out)
        results = _exact(self, factor_range(spec.dtype_a), dtype.is_complex)
        return [exact.to(dtype).to(device) for exact in results]


def cases_of(spec: KernelSpec) -> Iterator[GemmCase]:
    sizes = _sizes(spec)
    if spec.op in FUSED:
        tensors, plain, full = FUSED[spec.op]
        yield GemmCase(full, sizes.many_waves, tensors, RELU)
        yield GemmCase(full, sizes.unaligned, tensors, RELU)
        yield GemmCase(plain, sizes.batched, tensors, RELU)
        yield GemmCase(full, sizes.long_k, tensors, RELU)
        return
    out = spec.dtype_out if spec.dtype_out != spec.dtype_a else None
    everything = ("a", "b", "bias") if spec.no_source else ("a", "b", "bias", "c")
    yield GemmCase("gemm", sizes.many_waves, out_dtype=out)
    yield GemmCase("gemm", sizes.unaligned, everything, SCALED, out)
    yield GemmCase("gemm", sizes.batched, everything, SCALED, out)
    yield GemmCase("gemm", sizes.long_k, ("a", "b", "bias"), out_dtype=out)
    # These kernels choose their outputs at run time. Integers have one, and no activation.
    if spec.family == "dsl" and not spec.operand.is_integer:
        yield GemmCase("_gemm_saving", sizes.many_waves, everything, SCALED + RELU)
        yield GemmCase("gemm", sizes.batched, everything, SCALED, "f32")
    if spec.op == "complex_gemm":
        for names in (("a",), ("b",), ("a", "b")):
            bits = tuple((f"conjugate_{name}", True) for name in names)
            yield GemmCase("_conjugate_gemm", sizes.unaligned, everything, SCALED + bits)


def _sizes(spec: KernelSpec) -> Sizes:
    if spec.uses_tma and not spec.alignment:
        return DECODE if spec.schedule == "decode" else BLACKWELL if spec.is_blackwell else LARGE
    # A kernel that loads without TMA takes only sizes that are multiples of its alignment.
    sizes = vars(GEMV if spec.schedule == "gemv" else LARGE).values()
    return Sizes(*(size.rounded_up(spec.operand_alignment) for size in sizes))


def _is_factor(name: str) -> bool:
    return name in ("a", "b", "b_gate", "b_up")


@cache
def _values(case: GemmCase, limits: tuple[int, int], is_complex: bool = False) -> dict[str, Tensor]:
    size = case.size
    generator = torch.Generator().manual_seed(0)
    values = {}
    for name in case.tensors:
        matrix = (size.k, size.n) if _is_factor(name) else (size.m, size.n)
        shape = {"a": (*size.batch, size.m, size.k), "bias": (size.n,)}.get(name)
        low, high = limits if _is_factor(name) else (-3, 3)
        shape = (*(shape or (*size.batch, *matrix)), 1 + is_complex)
        parts = torch.randint(low, high + 1, shape, generator=generator, dtype=torch.int16)
        values[name] = torch.view_as_complex(parts.float()) if is_complex else parts[..., 0]
    return values


@cache
def _exact(case: GemmCase, limits: tuple[int, int], is_complex: bool = False) -> list[Tensor]:
    """From the op's CPU reference, so that a sanitizer sees no GPU work but ours."""
    wide = torch.complex128 if is_complex else torch.float64
    doubles = {name: x.to(wide) for name, x in _values(case, limits, is_complex).items()}
    return case(doubles, is_reference=True)
