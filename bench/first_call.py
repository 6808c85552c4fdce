"""Prints what a fresh process pays to import the library and to call it once."""

import json
import sys
from collections.abc import Callable
from importlib import import_module
from time import perf_counter

import torch


def main(device: torch.device) -> None:
    def seconds(work: Callable[[], object]) -> float:
        torch.get_device_module(device).synchronize()
        start = perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        return perf_counter() - start

    x = torch.randn(512, 512, dtype=torch.bfloat16, device=device)
    times = {"import": seconds(lambda: import_module("torch_cutlass"))}
    times["ours"] = seconds(lambda: import_module("torch_cutlass").linear(x, x))
    times["theirs"] = seconds(lambda: torch.nn.functional.linear(x, x))
    print(json.dumps(times))


if __name__ == "__main__":
    main(torch.device(sys.argv[1]))
