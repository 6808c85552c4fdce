"""What runs the cases: the CPU reference, the emulated GPU, or a real one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from torch_cutlass.catalog.spec import KernelSpec
from torch_cutlass.planner.gpus import Gpu
from torch_cutlass.planner.support import runs_on
from torch_cutlass.runtime import devices, packs

from .fences import can_fence


@dataclass(frozen=True)
class Target:
    device: torch.device
    # None for the CPU reference.
    gpu: Gpu | None = None
    kernels: Sequence[KernelSpec] = ()
    has_fences: bool = False
    # Gives, once, the exception behind the last launch that failed.
    take_failure: Callable[[], BaseException | None] = lambda: None

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def open_target(name: str) -> Target:
    """Emulation replaces the ops' CPU kernels for as long as the process lives."""
    cpu = torch.device("cpu")
    if name == "cpu":
        return Target(cpu, has_fences=can_fence(cpu))
    if name == "emulated":
        from .emulated import GPU, SPECS, emulate

        return Target(cpu, GPU, list(SPECS.values()), can_fence(cpu), emulate().take_failure)
    torch.cuda.init()
    device = torch.device("cuda", torch.cuda.current_device())
    gpu = devices.describe(device.index)
    kernels = [spec for spec in packs.kernels() if runs_on(spec.arch, gpu)]
    if not kernels:
        raise RuntimeError(f"no kernel is built for the {gpu.name}; run `torch-cutlass build`")
    return Target(device, gpu, kernels, can_fence(device))
