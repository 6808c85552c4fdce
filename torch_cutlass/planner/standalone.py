"""Problems that are no plain GEMM, and bring their own planner."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from ..catalog.spec import KernelSpec
from .gpus import Gpu
from .plan import Plan
from .problem import Options


class Standalone(ABC):
    # Whether its planner runs on symbols too, so that the launcher can bind new sizes.
    is_traced: ClassVar[bool] = False

    @property
    @abstractmethod
    def name(self) -> str:
        """The op's name, for errors."""

    @abstractmethod
    def plan(self, specs: Sequence[KernelSpec], gpu: Gpu, options: Options) -> Plan:
        """`specs` are all that are loaded. Raises PlanError if none of them will do."""


class LauncherProblem(ABC):
    """The launcher's own kernels run it, so there is no kernel to choose."""

    @property
    @abstractmethod
    def tokens(self) -> int:
        """The size of the axis that is likely to change from call to call."""

    @abstractmethod
    def plan(self, gpu: Gpu) -> Plan: ...
