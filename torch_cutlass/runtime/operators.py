"""From an op's arguments to its plan: the steps that a real call and `explain` share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..catalog.dtypes import BY_TORCH_NAME, DType
from ..catalog.spec import KernelSpec
from ..planner.gpus import Gpu
from ..planner.plan import Plan
from ..planner.planning import AnyProblem, make_plan, tuning_key
from ..planner.problem import Options, Problem
from ..planner.standalone import Standalone
from ..planner.tracing import is_tracing
from ..planner.views import View
from . import tuning
from .calls import ArgumentError, Operand
from .devices import has_run
from .dtypes import torch_name
from .old_packs import plan_avoiding_old_packs

# The least and the most.
Ranks = tuple[int, int]
ANY_RANK = 1 << 16
MATRIX: Ranks = (2, 2)


@dataclass(frozen=True)
class Operator:
    schema: torch.FunctionSchema
    # Both take the schema's arguments by name: one as meta tensors, the other as views.
    check: Callable[..., object]
    problem: Callable[..., AnyProblem]
    # If set, the first argument's leading axes are just rows, and pass on to each result, whenever
    # these tensors have such ranks and any others are vectors.
    folds_beside: Mapping[str, Ranks] | None = None

    @property
    def folding_ranks(self) -> list[Ranks]:
        """For each argument, if the op folds."""
        if self.folds_beside is None:
            return []
        others = (self.folds_beside.get(x.name, (0, 1)) for x in self.schema.arguments[1:])
        return [(1, ANY_RANK), *others]

    def __str__(self) -> str:
        return self.schema.name.replace("::", ".")

    @property
    def name(self) -> str:
        return self.schema.name.partition("::")[2]

    def pose(self, arguments: Mapping[str, Any]) -> AnyProblem:
        """Check `arguments`, which hold an Operand for each tensor, and state their problem."""
        items = arguments.items()
        self.check(**{name: x.stand_in() if isinstance(x, Operand) else x for name, x in items})
        return self.problem(**{name: self._for_planner(name, x) for name, x in items})

    def plan(
        self,
        problem: AnyProblem,
        specs: Sequence[KernelSpec],
        gpu: Gpu,
        options: Options,
        is_loaded: bool = True,
    ) -> Plan:
        """Unless `is_loaded`, the kernels are those of a build that need not exist."""
        # A tuned schedule has workers for all of the GPU.
        is_whole = not (gpu.is_partition or gpu.is_carved_out)
        tuned = tuning.tuned_choices(gpu.name) if is_whole else {}
        withheld: Mapping[str, str] = {}

        def plan_with(specs: Sequence[KernelSpec]) -> Plan:
            nonlocal withheld
            if has_run(gpu) or not isinstance(problem, Problem | Standalone):
                return make_plan(problem, specs, gpu, options, tuned)
            from .verification import guarded_plan

            plan, withheld = guarded_plan(problem, specs, gpu, options, tuned, is_loaded)
            return plan

        plan = (
            plan_avoiding_old_packs(self.name, specs, plan_with) if is_loaded else plan_with(specs)
        )
        if tuned and isinstance(problem, Problem) and not (plan.is_tuned or is_tracing()):
            key = tuning_key(problem, options)
            if key in tuned and tuned[key].kernel not in withheld:
                tuning.warn_stale(key, tuned[key])
        return plan

    def _for_planner(self, name: str, x: Any) -> Any:
        if isinstance(x, Operand):
            return View(name, self._dtype(name, x.dtype), x.shape, x.strides, 0, x.misalignment)
        return self._dtype(name, x) if isinstance(x, torch.dtype) else x

    def _dtype(self, name: str, dtype: torch.dtype) -> DType:
        if found := BY_TORCH_NAME.get(torch_name(dtype)):
            return found
        known = sorted(BY_TORCH_NAME)
        raise ArgumentError(f"{self}: {name} is {dtype}, but must be one of {known}")


# By name, without the namespace.
OPERATORS: dict[str, Operator] = {}
