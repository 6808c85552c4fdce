"""What each rank of test_distributed.py runs."""

import json
import sys
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.support.distributed import losses, modules, operators

SCENARIOS = [*losses.SCENARIOS, *operators.SCENARIOS, *modules.SCENARIOS]


def main(device, store, rank, size):
    """Prints the traceback of each scenario, which is null if it passed."""
    torch.set_num_threads(1)
    dist.init_process_group(
        {"cpu": "gloo", "cuda": "nccl"}[device],
        store=dist.FileStore(store, size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=120),
    )
    mesh, outcomes = init_device_mesh(device, (size,)), {}
    for scenario in SCENARIOS:
        torch.manual_seed(0)
        try:
            outcomes[scenario.__name__] = scenario(mesh)
        except Exception:
            outcomes[scenario.__name__] = traceback.format_exc()
    dist.destroy_process_group()
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
