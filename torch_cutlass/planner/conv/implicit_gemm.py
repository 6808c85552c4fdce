"""A convolution in the terms of TcConvArgs."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod

from ...catalog.conv.tables import BOX
from ...catalog.dtypes import DTYPES, DType
from ...catalog.spec import KernelSpec
from ..matrices import round_up
from ..views import View
from .form import Form
from .tensors import CHANNEL, GROUP, OUTER, SPACE
from .windows import Phase, phases_of

# Kernels count pixels, places and the depth in 32 bits, and run a few tiles past their ends.
MAX_EXTENT = 1 << 30


@dataclass(frozen=True)
class ImplicitGemm:
    form: Form
    # Each has the six axes of tensors.py. A weight gradient writes `weight`, and the others `y`.
    x: View
    weight: View
    y: View
    is_weight_gradient: bool
    scale: View | None = None
    bias: View | None = None

    @property
    def dtype(self) -> DType:
        return DTYPES["s4"] if self.form.bits == 4 else self.x.dtype

    @property
    def batch(self) -> int:
        return self.x.shape[OUTER]

    @property
    def groups(self) -> int:
        return self.x.shape[GROUP]

    @property
    def channels(self) -> int:
        return self.x.shape[CHANNEL]

    @property
    def filters(self) -> int:
        return self.y.shape[CHANNEL]

    @cached_property
    def axes(self) -> list[list[Phase]]:
        return phases_of(self.form, *(view.shape[SPACE] for view in (self.x, self.y, self.weight)))

    @cached_property
    def launches(self) -> list[tuple[Phase, ...]]:
        return list(product(*self.axes))

    def depth(self, spec: KernelSpec, taps: int) -> int:
        """The taps times the channels, padded as the kernel reads them."""
        return taps * round_up(self.channels, BOX if spec.uses_tma else spec.operand_alignment)

    def part_size(self, spec: KernelSpec) -> int:
        return self.groups * self.filters * self.depth(spec, prod(self.weight.shape[SPACE]))


def pixels_of(launch: tuple[Phase, ...]) -> int:
    """The pixels of `y` that the launch covers in each sample."""
    return prod(phase.window.y_size for phase in launch)


def taps_of(launch: tuple[Phase, ...]) -> int:
    return prod(phase.window.taps for phase in launch)
