"""What the library costs on the host: a call, the import and the first call."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
import torch.nn.functional as F

import torch_cutlass
from torch_cutlass.cli.parsing.console import CommandError
from torch_cutlass.testing.operands import random_tensor
from torch_cutlass.testing.timing import turns

from .new_tokens import new_tokens
from .results import Result

# So small that the GPU keeps up, and so few that the queue of launches never fills.
TOKENS, FEATURES, CALLS = 16, 256, 200
# A turn is short, and the host is noisier than the GPU.
ROUNDS_MULTIPLE = 5


def host(device: torch.device, rounds: int) -> Iterator[Result]:
    x, weight = (
        random_tensor((rows, FEATURES), torch.bfloat16, device).requires_grad_()
        for rows in (TOKENS, FEATURES)
    )
    contenders = (torch_cutlass.linear, F.linear)
    for label, mode in (
        ("linear in inference mode", torch.inference_mode),
        ("linear recording a gradient", torch.enable_grad),
    ):
        samples: tuple[list[float], list[float]] = ([], [])
        with mode():
            for index in turns(len(contenders), 1 + ROUNDS_MULTIPLE * rounds):
                linear = contenders[index]
                torch.get_device_module(device).synchronize()
                start = perf_counter()
                for _ in range(CALLS):
                    linear(x, weight)
                samples[index].append((perf_counter() - start) / CALLS)
        ours, theirs = (median(times[1:]) for times in samples)
        yield Result("host", label, ours, theirs)


def startup(device: torch.device, rounds: int) -> Iterator[Result]:
    """One sample whatever `rounds` is, as starting PyTorch and CUDA takes seconds."""
    command = [sys.executable, "-m", f"{__package__}.first_call", str(device)]
    root = Path(__file__).parents[1]
    child = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    if child.returncode:
        raise CommandError(f"the start-up probe failed:\n{child.stderr}")
    seconds = json.loads(child.stdout)
    yield Result("startup", "import, after torch's own", seconds["import"])
    yield Result("startup", "first call, with CUDA started", seconds["ours"], seconds["theirs"])


OVERHEADS = {"host": host, "new_tokens": new_tokens, "startup": startup}
