"""A plan: the buffers to allocate and the kernels to launch."""

from collections.abc import Mapping
from ctypes import Structure
from dataclasses import dataclass, field

from ..catalog.dtypes import DType
from ..catalog.spec import KernelSpec

# Entries that the launcher itself exports.
COPY, FINISH, CLEAR = "copy", "finish", "clear"


class PlanError(RuntimeError):
    """No kernel can run the problem. The message says why, and what would work."""


@dataclass(frozen=True)
class Buffer:
    name: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Relocation:
    """A field of a step's arguments that only a call can fill in.

    If `source` names a tensor argument or a buffer, its address is added to the byte offset that
    the field holds. If it names a float argument, its value replaces the field's.
    """

    position: int
    source: str


@dataclass(frozen=True)
class Step:
    # A kernel's name, COPY, FINISH or CLEAR. The symbol is "tc_" and this.
    entry: str
    # A struct of catalog.abi. The launcher fills in the header's device and stream.
    arguments: Structure
    relocations: tuple[Relocation, ...]


@dataclass(frozen=True)
class Plan:
    results: tuple[Buffer, ...]
    workspace: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    # None if there is nothing to multiply.
    spec: KernelSpec | None = None
    # The arguments that are copied before the kernel can read them.
    copies: tuple[str, ...] = ()
    # Why each other kernel lost.
    rejected: Mapping[str, str] = field(default_factory=dict)

    @property
    def kernel(self) -> str | None:
        return self.spec.name if self.spec else None

    @property
    def family(self) -> str | None:
        return self.spec.family if self.spec else None
