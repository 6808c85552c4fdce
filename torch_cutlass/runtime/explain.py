"""The plan of a call, without running it."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from inspect import Parameter, Signature
from typing import Any

import torch

from ..catalog.architectures import ARCHITECTURES
from ..catalog.spec import KernelSpec
from ..compat import sm_carveout
from ..planner.gpus import GPUS, Gpu
from ..planner.plan import Plan
from . import devices, packs
from .calls import Operand
from .operators import OPERATORS, Operator
from .options import current_options
from .shares import Share


def explain(op_name: str, *args: Any, gpu: str | None = None, **kwargs: Any) -> Plan:
    """How the op would run these arguments under the current options.

    The plan has the `.kernel`, its `.family`, the operands that get `.copies`, and why each other
    kernel was `.rejected`. Tensors may be meta tensors. With the name of a `gpu`, such as "H100",
    it chooses among the shipped kernels of all packs, and needs neither the GPU nor a build.
    None of those then counts as verified.
    """
    if op_name not in OPERATORS:
        public = [name for name in OPERATORS if not name.startswith("_")]
        raise ValueError(f"explain: op_name must be one of {public}, not {op_name!r}")
    operator = OPERATORS[op_name]
    return plan_of(operator, _bind(operator, args, kwargs), gpu)


def plan_of(
    operator: Operator,
    arguments: Mapping[str, Any],
    gpu: str | None,
    unbuilt: Sequence[KernelSpec] = (),
) -> Plan:
    """`arguments` hold an Operand for each tensor. A named `gpu` also has the `unbuilt` kernels."""
    problem = operator.pose(arguments)
    if gpu is None:
        index = _device_index(arguments)
        specs: Sequence[KernelSpec] = packs.kernels()
        description, partition = devices.describe(index), devices.partition(index)
    else:
        specs, description, partition = [*_shipped(gpu), *unbuilt], _named_gpu(gpu), ()
    planner = partial(operator.plan, problem, specs, is_loaded=gpu is None)
    return Share(sm_carveout() or 0, partition).plan(planner, description, current_options())


def gpu_for(arguments: Mapping[str, Any], gpu: str | None) -> Gpu:
    """The GPU that `plan_of` plans for."""
    return devices.describe(_device_index(arguments)) if gpu is None else _named_gpu(gpu)


def _bind(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    parameters = [
        Parameter(
            argument.name,
            Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=argument.default_value if argument.has_default_value() else Parameter.empty,
        )
        for argument in operator.schema.arguments
    ]
    try:
        bound = Signature(parameters).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"explain: {error}; the op is {operator.schema}") from None
    bound.apply_defaults()
    return {
        argument.name: _convert(operator, argument, bound.arguments[argument.name])
        for argument in operator.schema.arguments
    }


def _convert(operator: Operator, argument: torch.Argument, value: Any) -> Any:
    """As the dispatcher would."""
    declared = str(argument.type)
    if value is None and declared.startswith("Optional"):
        return None
    if declared == "float":
        return _real(operator, argument.name, value)
    if "Tensor" not in declared:
        return value
    if not isinstance(value, torch.Tensor):
        kind = type(value).__name__
        raise TypeError(f"{operator}: {argument.name} must be a tensor, not {kind}")
    return Operand.of(value)


def _real(operator: Operator, name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{operator}: {name} must be a real number, not {value!r}") from None


def _device_index(arguments: Mapping[str, Any]) -> int:
    if not torch.cuda.is_available():
        raise ValueError(f"explain: this machine has no GPU, so pass gpu= one of {list(GPUS)}")
    used = (x.device for x in arguments.values() if isinstance(x, Operand))
    return next((d.index for d in used if d.type == "cuda"), torch.cuda.current_device())


def _named_gpu(name: str) -> Gpu:
    if name not in GPUS:
        raise ValueError(f"explain: gpu must be one of {list(GPUS)}, not {name!r}")
    return GPUS[name]


@cache
def _shipped(gpu: str) -> Sequence[KernelSpec]:
    from ..catalog.manifest import ALL_OPS, Manifest  # Only this needs the enumerators.

    arch = _named_gpu(gpu).arch
    return list(Manifest([arch], ALL_OPS)) if arch in ARCHITECTURES else []
