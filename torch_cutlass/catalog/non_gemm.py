"""Operations that are no plain GEMM. Each kind is one module, one template and one pack."""

from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

from .spec import KernelSpec

if TYPE_CHECKING:
    from .levels import Level
    from .rule import Rules

# By the name of the pack: the `op` of its specs.
KINDS: dict[str, tuple[str, ...]] = {
    "conv": ("conv2d", "conv3d", "quantized_conv2d"),
    "blas3": ("syrk", "syr2k", "symm", "trmm"),
    "sparse": ("sparse_gemm",),
}
_MODULES = {"conv": ".conv.kernels", "blas3": ".blas3", "sparse": ".sparse.kernels"}


class Kind(Protocol):
    """What such a module has."""

    # Its template, within csrc.
    HEADER: str
    # The most instances in a file, and nvcc's GiB for the file and for each instance.
    BATCHING: tuple[int, float, float]

    def rules(self, spec: KernelSpec) -> "Rules": ...

    def shipped(self, arch: int) -> Iterator[KernelSpec]: ...

    def space(self, arch: int, level: "Level") -> Iterator[KernelSpec]: ...

    def instance(self, spec: KernelSpec) -> str:
        """The C++ type that TC_CUTLASS_INSTANCE takes."""


def load_kind(name: str) -> Kind:
    """Late, since most processes need none."""
    return cast(Kind, import_module(_MODULES[name], __package__))


def kind_of(op: str) -> Kind | None:
    return next((load_kind(name) for name, ops in KINDS.items() if op in ops), None)
