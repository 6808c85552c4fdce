"""Each op's operands, and the cases that `verify` puts each kind of kernel through."""

from collections.abc import Iterator
from importlib import import_module

from ...catalog.epilogues.definitions.heads import HEADS_GEMM
from ...catalog.non_gemm import KINDS
from ...catalog.spec import KernelSpec
from .case import Case, Size, Sizes

__all__ = ["Case", "Size", "Sizes", "cases_of"]


def cases_of(spec: KernelSpec) -> Iterator[Case]:
    cases: Iterator[Case] = import_module(f".{_module_of(spec)}", __name__).cases_of(spec)
    return cases


def _module_of(spec: KernelSpec) -> str:
    """A pack that is no plain GEMM has a module of its own name."""
    if kind := next((name for name, ops in KINDS.items() if spec.op in ops), None):
        return kind
    if spec.op == HEADS_GEMM:
        return "heads"
    if spec.is_extended:
        return "extended"
    operation = spec.operation
    if operation.pack in KINDS or operation.is_grouped:
        return operation.pack
    if operation.has_limit:
        return "loss"
    if operation.is_quantized:
        return "microscaled" if spec.scale_type else "quantized"
    return "gemm" if operation.is_linear else "fused"
