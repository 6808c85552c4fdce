"""Makes a million calls of all ops over changing shapes, and fails if any memory grows.

A leak shows in every round, whereas a kernel that loads late shows in one: so the median counts.
"""

import gc
import resource
import sys
from itertools import cycle, islice, pairwise, product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from tests.support.capabilities import built_kernels, this_gpu
from tests.support.heap import heap_bytes
from tests.support.op_table import OPS
from torch_cutlass import gemm
from torch_cutlass.runtime.devices import has_run
from torch_cutlass.runtime.launcher import CACHED_PLANS
from torch_cutlass.testing.cases import Size

ROUNDS, CALLS_PER_ROUND = 10, 100_000
SHAPES = [Size(1, 64, 128), Size(24, 136, 256), Size(200, 64, 128), Size(67, 93, 35)]
# One pass over the problems in so many also makes their gradients, which cost far more.
TRAINING_PERIOD = 100
KIB, MIB = 1 << 10, 1 << 20


class Usage(NamedTuple):
    resident_bytes: int
    heap_bytes: int
    python_objects: int
    tensor_bytes: int
    reserved_bytes: int
    device_bytes: int


# The heap may take three bytes a call, for the plans of the ops whose caches are not yet full.
# Resident memory also moves with the heap's gaps.
ROUND_LIMIT = Usage(2 * MIB, 300 * KIB, 300, 0, 0, 0)
# For containers that double, and so grow in few rounds.
TOTAL_LIMIT = Usage(32 * MIB, 16 * MIB, 3000, 0, 64 * MIB, 128 * MIB)


def usage():
    torch.cuda.synchronize()
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    free, total = torch.cuda.mem_get_info()
    on_device = torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), total - free
    # The collector does not list numbers, strings, or tuples of those.
    return Usage(pages * resource.getpagesize(), heap_bytes(), sys.getallocatedblocks(), *on_device)


def new_products():
    """Operands of ever new shapes, in the dtype that is planned fastest."""
    ones = torch.ones(256, 256, dtype=torch.float64, device="cuda")
    for m, n in product(range(2, 256), range(2, 66)):
        yield ones[:m, :16], ones[:16, :n]


def one_round(number, ops, problems, products, new_plans):
    for op in ops[number % 5 :: 5] if number else ops:
        op.check(op.tensors(Size(25 + number, 48, 128)))
    for a, b in islice(products, new_plans):
        out = gemm(a, b)
    assert (out == 16).all()
    period = [*(TRAINING_PERIOD - 1) * problems["operands"], *problems["trained"]]
    for op, tensors in islice(cycle(period), CALLS_PER_ROUND):
        op.run(tensors)


def main():
    torch.set_num_threads(1)
    # Only Hopper has a kernel for every op.
    wanted = OPS if has_run(this_gpu()) else [op for op in OPS if op.name.startswith("gemm")]
    ops = [op.on("cuda") for op in wanted if op.is_built(built_kernels())]
    pairs = list(product(SHAPES, ops))
    problems = {
        "operands": [(op, op.operands(sizes)) for sizes, op in pairs],
        "trained": [(op, op.tensors(sizes)) for sizes, op in pairs],
    }
    products = new_products()
    one_round(0, ops, problems, products, CACHED_PLANS)
    usages = [usage()]
    for number in range(1, ROUNDS + 1):
        one_round(number, ops, problems, products, CACHED_PLANS // ROUNDS + 1)
        usages.append(usage())
        print(f"round {number} of {ROUNDS}:", *usages[-1], flush=True)
    for op, tensors in problems["trained"]:
        op.check(tensors)

    grown = []
    for index, name in enumerate(Usage._fields):
        steps = [after[index] - before[index] for before, after in pairwise(usages)]
        print(f"{name}: {usages[0][index]}, then", *(f"{step:+}" for step in steps))
        if median(steps) > ROUND_LIMIT[index] or sum(steps) > TOTAL_LIMIT[index]:
            grown.append(name)
    verdict = f"{', '.join(grown)} grew" if grown else "memory is flat"
    print(f"{ROUNDS * CALLS_PER_ROUND} calls of {len(ops)} kinds: {verdict}")
    return bool(grown)


if __name__ == "__main__":
    sys.exit(main())
