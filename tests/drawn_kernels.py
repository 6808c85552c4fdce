"""Kernels drawn at random from Hopper's whole space.

`python tests/drawn_kernels.py SEED COUNT FOLDER [FAMILY]` builds them into packs. With the launcher
beside those, `TORCH_CUTLASS_LIB_DIR=FOLDER torch-cutlass verify` runs them.
"""

import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from random import Random

from torch_cutlass.catalog.levels import Level
from torch_cutlass.catalog.manifest import DEFAULT_OPS, pack_file
from torch_cutlass.catalog.sm90 import blockings, legal_kinds
from torch_cutlass.codegen import emit
from torch_cutlass.codegen.build import build_pack
from torch_cutlass.codegen.jobs import max_jobs
from torch_cutlass.codegen.toolchain import BuildError

PER_PACK = 3


def draw(seed, count):
    """From each family, operation, schedule and way of loading and storing in turn."""
    random, classes = Random(seed), defaultdict(list)
    for kind in legal_kinds(DEFAULT_OPS):
        variant = (bool(kind.alignment), kind.traits[:1], kind.scheduler, bool(kind.scale_block))
        classes[kind.family, kind.dense_op, kind.schedule, variant].append(kind)
    spaces = (
        list(blockings(random.choice(kinds), Level.parse("max")))
        for kinds in cycle(random.sample(list(classes.values()), len(classes)))
    )
    return list(islice((random.choice(space) for space in spaces if space), count))


def build(specs, folder):
    """A pack that fails to compile spares the others."""
    by_header = defaultdict(list)
    for spec in specs:
        by_header[spec.family == "cutlass" and emit.header_of(spec)].append(spec)
    batches = [x[i : i + PER_PACK] for x in by_header.values() for i in range(0, len(x), PER_PACK)]

    def attempt(batch):
        try:
            build_pack(batch, folder / pack_file(batch[0].name))
        except BuildError as error:
            print("FAILED", *(spec.name for spec in batch), error, sep="\n", flush=True)
            return False
        return True

    with ThreadPoolExecutor(max_jobs()) as pool:
        return all(list(pool.map(attempt, batches)))


if __name__ == "__main__":
    seed, count, folder, *families = sys.argv[1:]
    drawn = [x for x in draw(int(seed), int(count)) if x.family in (families or [x.family])]
    sys.exit(not build(drawn, Path(folder)))
