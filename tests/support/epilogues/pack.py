"""Builds a kernel, a finish and a backward finish for each random epilogue.

`python -m tests.support.epilogues.pack` leaves the pack where tests/gpu/test_random_epilogues.py
looks for it: in the folder that TORCH_CUTLASS_RANDOM_EPILOGUES names, or in build/random.
"""

import os
from pathlib import Path

from tests.support import TESTS
from tests.support.epilogues.graphs import SEEDS, has_backward, random_epilogue
from tests.support.epilogues.samples import dtype_for, kernel, random_sample
from torch_cutlass.catalog.epilogues.backward import backward
from torch_cutlass.catalog.manifest import pack_file
from torch_cutlass.codegen.build import build_pack

COMMAND = "python -m tests.support.epilogues.pack"
# The schedule and the tile, for one product and for two. Widths of 48 and 80 have 16-column chunks.
TILES = (
    ("pingpong", "128x128/2x1:5", "128x128/2x1:5"),
    ("cooperative", "128x256/2x1", "128x256/2x1"),
    ("decode", "32x64", "32x64"),
    ("cooperative", "128x80", "128x160"),
    ("cooperative", "128x128", "128x128"),
    ("decode", "8x64", "16x128"),
    ("cooperative", "256x48", "64x96"),
    ("pingpong", "128x80", "128x96"),
)


def pack_path():
    folder = os.environ.get("TORCH_CUTLASS_RANDOM_EPILOGUES") or TESTS.parent / "build" / "random"
    return Path(folder, pack_file("random"))


def kernel_for(seed):
    epilogue, (schedule, *tiles) = random_epilogue(seed), TILES[(seed + seed // 8) % len(TILES)]
    return kernel(epilogue, schedule, tiles[epilogue.products - 1], dtype_for(seed))


def sample_for(seed, case, **changes):
    rows, columns = kernel_for(seed).tile[0], kernel_for(seed).block_columns
    shape, k = {
        "ragged": ((2 * rows + 5, 2 * columns - 5), 136),
        "aligned": ((5 * rows, 6 * columns), 1024),
        # Each of them is a tile or two, so every block takes several.
        "waves": ((300, 21, columns + 16), 320),
        "split": ((rows - 3, columns + 16), 4096),
    }[case]
    return random_sample(seed, shape, k, **changes)


def splits_k(plan):
    schedules = [x.arguments.schedule for x in plan.steps if x.entry == plan.kernel]
    return any(x.cluster_split > 1 or x.stream_k_workers for x in schedules)


if __name__ == "__main__":
    graphs = list(map(random_epilogue, SEEDS))
    graphs += [backward(each) for each in graphs if has_backward(each)]
    print(build_pack(map(kernel_for, SEEDS), pack_path(), finishes=graphs, finish_archs=[90]))
