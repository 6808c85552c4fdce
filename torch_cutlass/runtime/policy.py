"""Which products `convert` and the compile backend leave to PyTorch."""

import torch

from ..catalog.architectures import ARCHITECTURES
from ..catalog.dtypes import DTYPES, RESULT_TYPES
from ..planner.support import runs_on
from . import devices, packs
from .launcher import installed_launcher
from .libraries import REBUILD, LibraryError
from .options import allows_tf32

_OPERAND_TYPES = frozenset(DTYPES[name].torch_name for name in RESULT_TYPES)


def why_keep_pytorch(
    dtype: torch.dtype, device: torch.device, *, replace_all: bool = False, k_major: bool = False
) -> str | None:
    """Why a product of such operands should stay with PyTorch, or None if it should be ours.

    The answer changes with PyTorch's TF32 switch, and with `load_pack`.

    Args:
        replace_all: speed is no reason; only that our ops could not run it is.
        k_major: both operands are contiguous along K, as in `x @ weight.T`.
    """
    name = str(dtype).removeprefix("torch.")
    if name not in _OPERAND_TYPES:
        return f"no kernel multiplies {name}"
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
    usable = [
        spec
        for spec in specs
        if spec.op == "gemm"
        and spec.operand.torch_name == name
        and runs_on(spec.arch, gpu)
        and (spec.dtype_a != "tf32" or allows_tf32())
    ]
    if not usable:
        return f"no {name} kernel is built for the {gpu.name}; {REBUILD}"
    if replace_all:
        return None
    if not any(ARCHITECTURES[spec.arch].has_run for spec in usable):
        return f"our kernels have not been measured on sm_{gpu.arch}"
    if not any(spec.uses_tma for spec in usable):
        return f"our {name} kernels are slower than PyTorch's"
    if dtype == torch.float32 and not k_major:
        return "our TF32 kernels are slower than PyTorch's, except on x @ weight.T"
    return None
