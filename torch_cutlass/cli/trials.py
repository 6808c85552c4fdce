"""The calls that `verify` puts a kernel through, and their exact results."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..catalog.dtypes import DTYPES
from ..catalog.spec import KernelSpec
from .operands import randomise, torch_dtype


@dataclass(frozen=True)
class Size:
    m: int
    n: int
    k: int
    batch: tuple[int, ...] = ()

    def __str__(self) -> str:
        return "x".join(map(str, (*self.batch, self.m, self.n, self.k)))

    def rounded_up(self, step: int) -> "Size":
        m, n, k = (size + -size % step for size in (self.m, self.n, self.k))
        return Size(m, n, k, self.batch)


@dataclass(frozen=True)
class Sizes:
    """No size is a multiple of a tile's. N is a multiple of 16 bytes but in `unaligned`."""

    # With enough K for a held epilogue, and for the last wave to be shared.
    many_waves: Size
    unaligned: Size
    batched: Size
    # Few tiles, so that K is split.
    long_k: Size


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


@dataclass(frozen=True)
class Trial:
    """A call of a raw op: its tensors by name, then its other arguments."""

    op: str
    size: Size
    tensors: tuple[str, ...] = ("a", "b")
    scalars: tuple[tuple[str, Any], ...] = ()
    out_dtype: str | None = None

    def __str__(self) -> str:
        words = [*self.tensors, *(f"{name}={value}" for name, value in self.scalars)]
        words += [f"out_dtype={self.out_dtype}"] if self.out_dtype else []
        return f"{self.op}({', '.join(words)}) at {self.size}"

    def __call__(self, tensors: dict[str, Tensor], *, is_reference: bool = False) -> list[Tensor]:
        arguments = {**tensors, **dict(self.scalars)}
        if self.out_dtype and not is_reference:
            arguments["out_dtype"] = torch_dtype(self.out_dtype)
        results = getattr(torch.ops.cutlass, self.op).default(**arguments)
        return [results] if isinstance(results, Tensor) else list(results)

    def randomise(self, tensors: dict[str, Tensor]) -> None:
        """Give them values whose sums depend on their order."""
        for tensor in filter(_has_fractions, tensors.values()):
            randomise(tensor)


RELU = (("activation", "relu"),)
SCALED = (("alpha", 2.0), ("beta", -1.0))
# Each fused operation's tensors, its raw op, and the raw op that gives its further results.
FUSED = {
    "gated_gemm": (("a", "b_gate", "b_up"), "gated_gemm", "_gated_gemm_saving"),
    "activation_grad": (("a", "b", "pre"), "_activation_grad", "_activation_bias_grad"),
    "gate_grad": (("a", "b", "gate", "up"), "_gate_grad", "_gate_grad"),
}


def trials_of(spec: KernelSpec) -> Iterator[Trial]:
    sizes = _sizes(spec)
    if spec.op in FUSED:
        tensors, plain, full = FUSED[spec.op]
        yield Trial(full, sizes.many_waves, tensors, RELU)
        yield Trial(full, sizes.unaligned, tensors, RELU)
        yield Trial(plain, sizes.batched, tensors, RELU)
        yield Trial(full, sizes.long_k, tensors, RELU)
        return
    out = spec.dtype_out if spec.dtype_out != spec.dtype_a else None
    everything = ("a", "b", "bias") if spec.no_source else ("a", "b", "bias", "c")
    yield Trial("gemm", sizes.many_waves, out_dtype=out)
    yield Trial("gemm", sizes.unaligned, everything, SCALED, out)
    yield Trial("gemm", sizes.batched, everything, SCALED, out)
    yield Trial("gemm", sizes.long_k, ("a", "b", "bias"), out_dtype=out)
    # These kernels choose their outputs at run time. Integers have one, and no activation.
    if spec.family == "dsl" and not spec.operand.is_integer:
        yield Trial("_gemm_saving", sizes.many_waves, everything, SCALED + RELU)
        yield Trial("gemm", sizes.batched, everything, SCALED, "f32")
    if spec.op == "complex_gemm":
        for names in (("a",), ("b",), ("a", "b")):
            bits = tuple((f"conjugate_{name}", True) for name in names)
            yield Trial("_conjugate_gemm", sizes.unaligned, everything, SCALED + bits)


def _sizes(spec: KernelSpec) -> Sizes:
    if spec.uses_tma and not spec.alignment:
        return DECODE if spec.schedule == "decode" else BLACKWELL if spec.is_blackwell else LARGE
    # A kernel that loads without TMA takes only sizes that are multiples of its alignment.
    sizes = vars(GEMV if spec.schedule == "gemv" else LARGE).values()
    return Sizes(*(size.rounded_up(spec.operand_alignment) for size in sizes))


def operands(trial: Trial, spec: KernelSpec, device: torch.device) -> dict[str, Tensor]:
    """Laid out so that `spec` reads them in place."""
    dtype = torch_dtype(spec.dtype_a)
    addend_dtype = torch_dtype(spec.dtype_out) if spec.operand.is_integer else dtype
    tensors = {}
    for name, values in _values(trial, _factor_range(spec.dtype_a), dtype.is_complex).items():
        if _is_factor(name):
            order = spec.layout[0 if name == "a" else 1]
            tensors[name] = laid_out(values.to(dtype), order, spec.operand_alignment, device)
        else:
            tensors[name] = values.to(addend_dtype).to(device)
    return tensors


def expected(trial: Trial, spec: KernelSpec, device: torch.device) -> list[Tensor]:
    """The exact results, rounded once."""
    dtype = torch_dtype(trial.out_dtype or spec.dtype_out)
    results = _exact(trial, _factor_range(spec.dtype_a), dtype.is_complex)
    return [exact.to(dtype).to(device) for exact in results]


def _has_fractions(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _is_factor(name: str) -> bool:
    return name in ("a", "b", "b_gate", "b_up")


def _factor_range(dtype: str) -> tuple[int, int]:
    if DTYPES[dtype].is_integer:
        limits = torch.iinfo(torch_dtype(dtype))
        return limits.min, limits.max
    # Sums stay within 256, up to which bf16 has every integer: no step before the last rounds.
    return -1, 1


@cache
def _values(
    trial: Trial, factor_range: tuple[int, int], is_complex: bool = False
) -> dict[str, Tensor]:
    size = trial.size
    generator = torch.Generator().manual_seed(0)
    values = {}
    for name in trial.tensors:
        matrix = (size.k, size.n) if _is_factor(name) else (size.m, size.n)
        shape = {"a": (*size.batch, size.m, size.k), "bias": (size.n,)}.get(name)
        low, high = factor_range if _is_factor(name) else (-3, 3)
        shape = (*(shape or (*size.batch, *matrix)), 1 + is_complex)
        parts = torch.randint(low, high + 1, shape, generator=generator, dtype=torch.int16)
        values[name] = torch.view_as_complex(parts.float()) if is_complex else parts[..., 0]
    return values


@cache
def _exact(trial: Trial, factor_range: tuple[int, int], is_complex: bool = False) -> list[Tensor]:
    """From the op's CPU reference, so that a sanitizer sees no GPU work but ours."""
    wide = torch.complex128 if is_complex else torch.float64
    doubles = {name: x.to(wide) for name, x in _values(trial, factor_range, is_complex).items()}
    return trial(doubles, is_reference=True)


def laid_out(values: Tensor, order: str, alignment: int, device: torch.device) -> Tensor:
    """The gaps that align the rows hold poison, which shows in the result if it is read."""
    if order == "c":
        return laid_out(values.mT, "r", alignment, device).mT
    columns = values.shape[-1]
    padded = values.new_empty(*values.shape[:-1], columns + -columns % alignment)
    poison(padded)[..., :columns] = values
    return padded.to(device)[..., :columns]


def poison(tensor: Tensor) -> Tensor:
    return tensor.fill_(torch.nan if _has_fractions(tensor) else torch.iinfo(tensor.dtype).max)
