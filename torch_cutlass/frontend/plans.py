"""The plan of a user's epilogue, built or not."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..catalog.epilogues.graph import Epilogue
from ..catalog.operations import CUSTOM
from ..catalog.shipped.custom import custom_kernels
from ..catalog.spec import KernelSpec
from ..catalog.targets import target_for
from ..ops.dense.derivatives import is_column_major
from ..ops.dispatch.arithmetic import wide_dtype
from ..ops.fused.epilogue_call import EpilogueCall
from ..ops.fused.epilogue_launches import as_stored, has_kernels, launch_of
from ..planner.plan import Plan
from ..runtime.calls import Operand
from ..runtime.dtypes import storage_type
from ..runtime.epilogue_packs import is_stored
from ..runtime.explain import explain, gpu_for, plan_of


@dataclass(frozen=True, repr=False)
class EpiloguePlan(Plan):
    # Whether the cache has its kernels for this GPU.
    is_built: bool = False
    # Whether the steps are only those of the product, which PyTorch's ops then follow.
    ends_in_pytorch: bool = False

    def __str__(self) -> str:
        if self.ends_in_pytorch:
            state = "no: these steps give the product, and PyTorch's ops run the function"
        else:
            state = "yes" if self.is_built else "no: these are the steps once it is"
        return f"{super().__str__()}\n{'built':8}{state}"


def layout_of(a: Tensor, b: Tensor) -> str:
    return "".join("c" if is_column_major(x.stride()) else "r" for x in (a, b))


def kernels_for(epilogue: Epilogue, arch: int, a: Tensor, b: Tensor) -> list[KernelSpec]:
    return list(custom_kernels(epilogue, arch, storage_type(a.dtype).name, layout_of(a, b)))


def plan_call(call: EpilogueCall, tensors: Sequence[Tensor], gpu: str | None) -> EpiloguePlan:
    a, b, *_ = tensors
    launch = launch_of(call)
    arguments = launch.arguments(*(Operand.of(as_stored(x)) for x in tensors))
    described = gpu_for(arguments, gpu)
    if gpu is None:
        can_run = is_built = has_kernels(call, a.dtype, described.arch)
    else:
        can_run = a.dtype != torch.float64
        is_built = can_run and (call.is_shipped or is_stored(call.epilogue, described.arch))
    if not can_run:
        product = explain("gemm", a, b, out_dtype=wide_dtype(a.dtype), gpu=gpu)
        return EpiloguePlan(**vars(product), ends_in_pytorch=True)
    arch = target_for(described.arch) if gpu and call.operation == CUSTOM else None
    unbuilt = kernels_for(call.epilogue, arch, a, b) if arch else []
    return EpiloguePlan(
        **vars(plan_of(launch.operator, arguments, gpu, unbuilt)), is_built=is_built
    )
