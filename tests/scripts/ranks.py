"""What each rank of test_distributed.py runs."""

import json
import sys
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.support.distributed import float8, losses, modules, operators

SCENARIOS = [*losses.SCENARIOS, *operators.SCENARIOS, *modules.SCENARIOS]
# For each device and number of ranks. NCCL refuses ranks that share a GPU.
RUNS = {
    ("cpu", 2): ("gloo", [*SCENARIOS, *float8.SCENARIOS]),
    ("cuda", 1): ("nccl", SCENARIOS),
    ("cuda", 2): ("cpu:gloo,cuda:gloo", float8.ON_A_GPU),
}


def main(device, store, rank, size):
    """Prints the traceback of each scenario, which is null if it passed."""
    torch.set_num_threads(1)
    backend, scenarios = RUNS[device, size]
    if device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(
        backend,
        store=dist.FileStore(store, size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=120),
    )
    mesh, outcomes = init_device_mesh(device, (size,)), {}
    for scenario in scenarios:
        torch.manual_seed(0)
        try:
            outcomes[scenario.__name__] = scenario(mesh)
        except Exception:
            outcomes[scenario.__name__] = traceback.format_exc()
    dist.destroy_process_group()
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
