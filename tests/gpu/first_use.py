"""Uses one family's kernels for the first time in awkward places: `first_use.py FAMILY`.

Each kernel loads when it is first launched, so each step takes a dtype or layout of its own.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from cases import assert_exact, assert_exact_with_gradients, integers, wide

from torch_cutlass import gemm, options


def inside_a_graph_capture():
    a, b = integers(96, 4096, device="cuda"), integers(256, 4096, device="cuda").T
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = gemm(a, b)
    graph.replay()
    assert_exact(out, wide(a) @ wide(b))


def on_a_new_thread():
    a, b = (integers(200, 200, dtype=torch.float16, device="cuda") for _ in range(2))
    with ThreadPoolExecutor(1) as pool:
        assert_exact(pool.submit(gemm, a, b.T).result(), wide(a) @ wide(b).T)


def inside_backward():
    a, b = (integers(200, 200, device="cuda") for _ in range(2))
    assert_exact_with_gradients(gemm, torch.matmul, [a, b.T])


if __name__ == "__main__":
    options(family=sys.argv[1])
    for step in (inside_a_graph_capture, on_a_new_thread, inside_backward):
        step()
        print(step.__name__)
