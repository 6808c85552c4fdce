"""The real child of `verify`, on an emulated B200 whose kernels of one layout end the process."""

import os

import pytest
import torch

from tests.support.emulator.gpu import EmulatedGpu
from tests.support.emulator.steps import run_plan
from tests.support.small_cases import shrink_cases
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.testing import worker

SPECS = list(Manifest([100], include=["*_gemm_f64_r[cr]_*tensorop*"]))
RIGHT, FATAL = SPECS


def serve(descriptor):
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch, EmulatedGpu(patch, SPECS, gpu="B200") as gpu:
        shrink_cases(patch)
        gpu.run = lambda plan, *others: (
            os._exit(7) if plan.spec == FATAL else run_plan(plan, *others)
        )
        worker.serve(descriptor)
