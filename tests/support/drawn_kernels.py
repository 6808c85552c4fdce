"""Kernels drawn at random from Hopper's whole space.

`python -m tests.support.drawn_kernels SEED COUNT FOLDER [FAMILY]` builds them into packs. With
the launcher beside those, `TORCH_CUTLASS_LIB_DIR=FOLDER torch-cutlass verify` runs them.
"""

import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from random import Random

from torch_cutlass.catalog.levels import Level
from torch_cutlass.catalog.manifest import ALL_OPS, Manifest, pack_file
from torch_cutlass.catalog.non_gemm import KINDS
from torch_cutlass.catalog.spaces import sm90
from torch_cutlass.catalog.sparse import kernels as sparse
from torch_cutlass.codegen import emit
from torch_cutlass.codegen.build import build_pack
from torch_cutlass.codegen.jobs import max_jobs
from torch_cutlass.codegen.toolchain import BuildError

PER_PACK = 3


def classes_of(ops):
    """Lists of spaces, by family, operation, schedule and way of loading and storing."""
    classes, level = defaultdict(list), Level.parse("max")
    for enumerator, kinds in ((sm90, sm90.legal_kinds(ops)), (sparse, sparse.legal_kinds(90))):
        for kind in (kind for kind in kinds if kind.op in ops):
            loads = (bool(kind.alignment), bool(kind.scale_block))
            key = (
                kind.family,
                kind.dense_op,
                kind.schedule,
                loads,
                kind.traits[:1],
                kind.scheduler,
            )
            classes[key].append(partial(enumerator.blockings, kind, level))
    for op in (op for op in ops if op in ("complex_gemm", *KINDS["conv"], *KINDS["blas3"])):
        classes[op].append(partial(Manifest, ops=[op], level="max"))
    return list(classes.values())


def draw(seed, count, ops=ALL_OPS):
    """From each class in turn."""
    random, classes = Random(seed), classes_of(ops)
    turns = cycle(random.sample(classes, len(classes)))
    spaces = (list(random.choice(spaces)()) for spaces in turns)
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
