"""Uses every op for the first time in an awkward place: `first_use.py PLACE FAMILY`.

Each kernel loads when it is first launched. Those of the gradients do so inside backward.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.support.capabilities import NO_SUCH_KERNEL, built_kernels, this_gpu
from tests.support.op_table import OPS
from torch_cutlass import options
from torch_cutlass.runtime.devices import has_run
from torch_cutlass.testing.cases import Size


def in_a_capture(op, tensors):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = op.run(tensors)
    graph.replay()
    op.assert_right(results, tensors)


def on_a_new_thread(op, tensors):
    with ThreadPoolExecutor(1) as pool:
        op.assert_right(pool.submit(op.run, tensors).result(), tensors)


def main(place, family):
    torch.set_num_threads(1)
    options(family=None if family == "any" else family)
    use = {"capture": in_a_capture, "thread": on_a_new_thread}[place]
    for op in OPS:
        if op.is_built(built_kernels()) and (op.has_families or family == "any"):
            try:
                use(op, op.on("cuda").tensors(Size(96, 136, 1024)))
                print(op)
            except RuntimeError as error:
                # Only Hopper has a kernel for every op.
                if has_run(this_gpu()) or not NO_SUCH_KERNEL.search(str(error)):
                    raise


if __name__ == "__main__":
    main(*sys.argv[1:])
