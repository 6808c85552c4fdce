"""Streams, threads, CUDA graphs and launches that overlap."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from capabilities import needs_kernel
from cases import assert_exact, integers, normal, run_python, wide

from torch_cutlass import gated_gemm, gemm, gemm_, linear, options

# M, N and K of a decode step, of a few tiles with a long K, and of a problem that needs copies.
SIZES = [(8, 512, 1024), (264, 256, 4096), (131, 93, 67)]


def stall():
    """Keeps the stream busy for tens of milliseconds, so that launches queue up behind it."""
    torch.cuda._sleep(50_000_000)


def every_op(x, weight):
    accumulator = torch.zeros(len(x), len(weight), device=x.device)
    return [
        gemm(x, weight.T),
        linear(x, weight, activation="relu"),
        gemm_(accumulator, x, weight.T),
        gated_gemm(x, weight.T, weight.T, activation="relu"),
    ]


def assert_every_op_is_right(results, x, weight):
    product = wide(x) @ wide(weight).T
    expected = [product, F.relu(product), product, F.relu(product) * product]
    for pair in zip(results, expected, strict=True):
        assert_exact(*pair)


def operands(m, n, k):
    return integers(m, k, device="cuda"), integers(n, k, device="cuda")


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_ops_wait_their_turn_on_a_side_stream(sizes, each_family):
    x, weight = operands(*sizes)
    late = torch.zeros_like(x)
    every_op(late, weight)  # Planning and loading would outlast the stall.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        results = every_op(late.copy_(x), weight)
        assert_every_op_is_right(results, x, weight)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_a_replayed_graph_reads_new_inputs_and_harms_nothing(sizes, each_family):
    x, weight = operands(*sizes)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = every_op(x, weight)
    larger = operands(*(2 * size for size in sizes))
    larger_results = every_op(*larger)
    for _ in range(2):
        x.random_(-1, 2)
        weight.random_(-1, 2)
        graph.replay()
        assert_every_op_is_right(results, x, weight)
    assert_exact(larger_results[0], wide(larger[0]) @ wide(larger[1]).T)


def test_first_use_in_a_capture_on_a_thread_and_in_backward(each_family):
    steps = run_python("gpu/first_use.py", each_family).split()
    assert steps == ["inside_a_graph_capture", "on_a_new_thread", "inside_backward"]


def test_eight_threads_on_eight_streams(each_family):
    problems = [operands(*SIZES[index % len(SIZES)]) for index in range(8)]
    torch.cuda.synchronize()

    def work(problem):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [every_op(*problem) for _ in range(10)]

    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(work, problems))
    torch.cuda.synchronize()
    for problem, (first, *others) in zip(problems, runs, strict=True):
        assert_every_op_is_right(first, *problem)
        assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize("m", [8, 264])
def test_a_chain_of_launches_sees_each_new_weight(m, each_family):
    start, weight = normal(m, 1024, device="cuda"), normal(1024, 1024, device="cuda")
    factors = normal(5, 1024, 1024, device="cuda", scale=1024**-0.5).unbind()

    def chain(after_each_call):
        x = start
        for step in range(200):
            gemm_(weight, factors[step % 4], factors[4], beta=0)
            after_each_call()
            x = linear(x, weight)
            after_each_call()
        return x

    expected = chain(torch.cuda.synchronize)
    stall()
    assert torch.equal(chain(lambda: None), expected)
    assert expected.isfinite().all()
    assert expected.any()


@pytest.mark.exclusive
@pytest.mark.parametrize("sizes", [(96, 1024, 8192), (264, 256, 8192)], ids=str)
def test_a_split_of_k_finishes_while_most_sms_are_held(sizes):
    needs_kernel("a kernel that splits K", family="dsl", is_blackwell=False)
    x, weight = operands(*sizes)
    hog = normal(8192, 32768, device="cuda")
    linear(x, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), options(sm_margin=8):
        for _ in range(4):
            linear(hog, hog)
    out = linear(x, weight)
    torch.cuda.synchronize()
    assert_exact(out, wide(x) @ wide(weight).T)
