"""A plan: the buffers to allocate and the kernels to launch."""

from collections.abc import Mapping
from ctypes import Structure
from dataclasses import dataclass, field
from itertools import islice
from math import prod
from typing import NamedTuple

from ..catalog.abi import ConvArgs
from ..catalog.dtypes import DType
from ..catalog.spec import KernelSpec
from .tracing import Symbol
from .views import View, packed_strides

# Entries that the launcher itself exports.
COPY, FINISH, CLEAR, QUANTIZE, EXPAND = "copy", "finish", "clear", "quantize", "expand"
ROUTE, TAKE, COMBINE, GATE = "route", "take", "combine", "gate"
MIRROR, NIBBLES, QUANTIZE_OPERANDS = "mirror", "nibbles", "quantize_operands"
QUANTIZE_GROUPS, QUANTIZE_GATE = "quantize_groups", "quantize_gate"
SOFTMAX, SCALE, ADAPTERS, SPLIT = "softmax", "scale", "adapters", "split"
ORDER, STARTS, SHIFTS, LOSSES = "order", "starts", "shifts", "losses"
NORM, NORM_GRAD, HEADS = "norm", "norm_grad", "heads"
LAUNCHER_ENTRIES = (
    NORM,
    NORM_GRAD,
    HEADS,
    SOFTMAX,
    SCALE,
    ADAPTERS,
    SPLIT,
    ORDER,
    STARTS,
    SHIFTS,
    LOSSES,
    COPY,
    FINISH,
    CLEAR,
    QUANTIZE,
    QUANTIZE_OPERANDS,
    QUANTIZE_GROUPS,
    QUANTIZE_GATE,
    EXPAND,
    ROUTE,
    TAKE,
    COMBINE,
    GATE,
    MIRROR,
    NIBBLES,
)
LOSERS_SHOWN = 3


class PlanError(RuntimeError):
    """No kernel can run the problem. The message says why, and what would work."""


@dataclass(frozen=True)
class Buffer:
    name: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def packed(cls, name: str, dtype: DType, shape: tuple[int, ...]) -> "Buffer":
        return cls(name, dtype, shape, packed_strides(shape))

    @property
    def view(self) -> View:
        return View(self.name, self.dtype, self.shape, self.strides)


class Relocation(NamedTuple):
    """A field of a step's arguments that only a call can fill in.

    If `source` names a tensor argument or a buffer, its address is added to the byte offset that
    the field holds. If it names a float argument, its value replaces the field's.
    """

    position: int
    source: str


class Patch(NamedTuple):
    """A field of a step's arguments that a trace computes."""

    position: int
    size: int
    symbol: Symbol


@dataclass(frozen=True)
class Step:
    # A kernel's name, or one of LAUNCHER_ENTRIES. The symbol is "tc_" and this.
    entry: str
    # A struct of catalog.abi. The launcher fills in the header's device and stream.
    arguments: Structure
    relocations: tuple[Relocation, ...]
    patches: tuple[Patch, ...] = ()

    def __str__(self) -> str:
        arguments = self.arguments
        if self.entry == COPY:
            sizes = arguments.sizes[: arguments.rank]
        elif self.entry == ROUTE:
            sizes = [arguments.groups]
        elif isinstance(arguments, ConvArgs):
            # Each sample's implicit GEMM.
            m = prod(axis.y_size for axis in arguments.axes)
            k = arguments.channels * prod(axis.taps for axis in arguments.axes)
            sizes = [arguments.batch, m, arguments.groups * arguments.filters, k]
        else:
            names = ("count", "batch", "m", "n", "k")
            sizes = [getattr(arguments, name) for name in names if hasattr(arguments, name)]
        sources = ", ".join(dict.fromkeys(each.source for each in self.relocations))
        kind = self.entry if self.entry in LAUNCHER_ENTRIES else "gemm"
        return f"{kind} {'x'.join(map(str, sizes))} ({sources})"


@dataclass(frozen=True, repr=False)
class Plan:
    results: tuple[Buffer, ...]
    workspace: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    # None if there is nothing to multiply.
    spec: KernelSpec | None = None
    # The arguments that are copied before the kernel can read them.
    copies: tuple[str, ...] = ()
    # Why each other kernel lost, nearest first.
    rejected: Mapping[str, str] = field(default_factory=dict)
    # The cost model's estimate for all steps. None if there is nothing to multiply.
    seconds: float | None = None
    # Whether a tuning entry chose the kernel.
    is_tuned: bool = False

    @property
    def kernel(self) -> str | None:
        return self.spec.name if self.spec else None

    @property
    def family(self) -> str | None:
        return self.spec.family if self.spec else None

    def __repr__(self) -> str:
        return f"Plan(kernel={self.kernel!r}, copies={self.copies}, steps={len(self.steps)})"

    def __str__(self) -> str:
        losers = [f"{name}: {why}" for name, why in islice(self.rejected.items(), LOSERS_SHOWN)]
        sections = {
            "kernel": [self.kernel or "none"],
            "copies": [", ".join(self.copies) or "none"],
            "steps": [str(step) for step in self.steps] or ["none"],
            "losers": losers,
        }
        return "\n".join(
            f"{'' if index else title:8}{line}"
            for title, lines in sections.items()
            for index, line in enumerate(lines)
        )
