"""Which products `convert` and the compile backend leave to PyTorch."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch

from ..catalog.spec import KernelSpec
from ..planner.gpus import Gpu
from ..planner.problem import Options
from ..planner.support import runs_on
from . import devices, packs
from .devices import has_run
from .dtypes import FP8_DTYPES, HALF_DTYPES, OPERAND_DTYPES, SCALED_DTYPES, storage_type, torch_name
from .launcher import installed_launcher
from .libraries import REBUILD, LibraryError
from .options import allows_tf32, numbered_options
from .settings import SETTINGS

GROUPED_DTYPES = (*HALF_DTYPES, *FP8_DTYPES)
# Some TF32 products with a side this short take twice as long as cuBLAS's.
THIN_SIDE = 64


def has_thin_side(sizes: Sequence[int]) -> bool:
    """`sizes` are those of M, N and K that are the same in every call, such as a weight's."""
    return bool(min([THIN_SIDE + 1, *sizes]) <= THIN_SIDE)


def why_keep_pytorch(
    dtype: torch.dtype,
    device: torch.device,
    *,
    replace_all: bool = False,
    k_major: bool = False,
    is_thin: bool = False,
) -> str | None:
    """Why a product of such operands should stay with PyTorch, or None if it should be ours.

    The answer changes with PyTorch's TF32 switch, with `load_pack`, and with what is verified.

    Args:
        replace_all: speed is no reason; only that our ops could not run it is.
        k_major: both operands are contiguous along K, as in `x @ weight.T`.
        is_thin: what `has_thin_side` says. It matters only for float32.
    """
    name = torch_name(dtype)
    if dtype not in OPERAND_DTYPES:
        return f"no kernel multiplies {name}"
    if dtype.is_complex:
        return f"our {name} kernels are no faster than PyTorch's, and fuse nothing"

    def serves(spec: KernelSpec) -> bool:
        is_allowed = spec.dtype_a != "tf32" or allows_tf32()
        return spec.op == "gemm" and spec.operand.torch_name == name and is_allowed

    if reason := _why_keep(serves, name, device, replace_all):
        return reason
    if dtype != torch.float32 or replace_all:
        return None
    if not k_major:
        return "our TF32 kernels are slower than PyTorch's, except on x @ weight.T"
    if is_thin:
        return f"our TF32 kernels are slower than PyTorch's where a side is {THIN_SIDE} or less"
    return None


def why_keep_pytorch_scaled(
    a_dtype: torch.dtype, b_dtype: torch.dtype, device: torch.device, *, replace_all: bool = False
) -> str | None:
    """As `why_keep_pytorch`, for the operands of `scaled_gemm`.

    `mixed_gemm` needs no such question: it runs wherever `gemm` does on its 16-bit operand.
    """
    names = (torch_name(a_dtype), torch_name(b_dtype))
    if (a_dtype, b_dtype) not in SCALED_DTYPES:
        return f"no kernel multiplies {names[0]} by {names[1]} with scales"
    pair = storage_type(a_dtype).name, storage_type(b_dtype).name

    def serves(spec: KernelSpec) -> bool:
        takes_fp32_scales = spec.op == "scaled_gemm" and spec.scale_type is None
        return takes_fp32_scales and (spec.dtype_a, spec.dtype_b) == pair

    return _why_keep(serves, f"scaled {' by '.join(dict.fromkeys(names))}", device, replace_all)


def why_keep_pytorch_grouped(
    dtype: torch.dtype, device: torch.device, *, replace_all: bool = False
) -> str | None:
    """As `why_keep_pytorch`, for `grouped_gemm` with an `a` of this type."""
    name = torch_name(dtype)
    if dtype not in GROUPED_DTYPES and not (device.type == "cpu" and dtype.is_floating_point):
        return f"no grouped kernel multiplies {name}"

    def serves(spec: KernelSpec) -> bool:
        return spec.ragged is not None and spec.operand.torch_name == name

    return _why_keep(serves, f"grouped {name}", device, replace_all)


def why_no_float8_experts(device: torch.device) -> str | None:
    """Why experts cannot train in FP8 there, or None. Only Hopper has their weights' gradient."""
    if device.type == "meta":
        return None
    return _why_keep(lambda spec: spec.has_k_blocks, "FP8 experts'", device, replace_all=True)


def runs_heads_gemm(dtype: torch.dtype, device: torch.device, *fields: Any) -> bool:
    """Whether q, k and v take one launch, given the fields of their `Projections`."""
    from ..planner.heads_gemm import Projections, pays

    found = _heads_kernel(dtype, device, SETTINGS.generation, SETTINGS.options)
    return found is not None and pays(*found, Projections(*fields))


@lru_cache(maxsize=16)
def _heads_kernel(
    dtype: torch.dtype, device: torch.device, _generation: object, number: int
) -> tuple[KernelSpec, Gpu, Options] | None:
    from ..planner.heads_gemm import why_unsupported

    gpu, options = devices.describe(device.index), numbered_options(number)
    name = storage_type(dtype).name
    able = (spec for spec in packs.kernels() if not why_unsupported(spec, name, gpu, options))
    return next(((spec, gpu, options) for spec in able), None) if has_run(gpu) else None


def _why_keep(
    serves: Callable[[KernelSpec], bool], name: str, device: torch.device, replace_all: bool
) -> str | None:
    if device.type == "cpu":
        return None if replace_all else "on the CPU our ops run a slow reference"
    if device.type != "cuda":
        return f"no kernel runs on a {device.type} device"
    try:
        installed_launcher()
        specs = packs.kernels()
    except LibraryError as error:
        return str(error)

    gpu = devices.describe(torch.cuda.current_device() if device.index is None else device.index)
    usable = [spec for spec in specs if serves(spec) and runs_on(spec.arch, gpu)]
    if not usable:
        return f"no {name} kernel is built for the {gpu.name}; {REBUILD}"
    if not has_run(gpu):
        from .verification import VERIFY, admitted

        if not replace_all:
            return f"our kernels have not been measured on sm_{gpu.arch}"
        if not admitted(usable, gpu, Options()):
            return f"no {name} kernel has passed {VERIFY} on the {gpu.name}"
    if replace_all:
        return None
    if not any(spec.uses_tma for spec in usable):
        return f"our {name} kernels are slower than PyTorch's"
    return None
