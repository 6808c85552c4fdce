"""What a call costs the host when its number of tokens has never been seen."""

from collections.abc import Callable, Iterator, Sequence
from random import Random
from statistics import fmean, median
from time import perf_counter

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_cutlass
from torch_cutlass.testing.operands import random_tensor
from torch_cutlass.testing.timing import Contender, turns

from .cases import BF16
from .quantized import E4M3, int4_operands, scaled_operands
from .results import Result

SUITE = "new_tokens"
# No other suite lists these sizes, and each op has its own N, so cuBLAS has met none of them.
N, K, N_STEP = 4224, 3968, 128
MOST_TOKENS = 4096
# In one turn: so few that the queue of launches never fills, and the host never waits for the GPU.
CALLS = 32
# More than a call allocates, from the allocator's pool of small blocks and from that of large ones.
RESERVED_BYTES = (1 << 20, 1 << 28)

# An op, and what gives its operands for a number of tokens.
Layer = tuple[Contender, Callable[[int], Sequence[Tensor]]]


def _linear(most: int, n: int, k: int, device: torch.device) -> Layer:
    x, weight = (random_tensor((rows, k), BF16, device) for rows in (most, n))
    return torch_cutlass.linear, lambda m: (x[:m], weight)


def _gated(most: int, n: int, k: int, device: torch.device) -> Layer:
    x, gate, up = (random_tensor((rows, k), BF16, device) for rows in (most, n, n))
    return torch_cutlass.gated_gemm, lambda m: (x[:m], gate.T, up.T)


def _fp8(most: int, n: int, k: int, device: torch.device) -> Layer:
    a, b, scale_a, scale_b = scaled_operands("row", E4M3, most, n, k, device)
    return torch_cutlass.scaled_gemm, lambda m: (a[:m], b, scale_a[:m], scale_b)


def _int4(most: int, n: int, k: int, device: torch.device) -> Layer:
    (x, *packed), _ = int4_operands(most, n, k, device)
    return torch_cutlass.mixed_gemm, lambda m: (x[:m], *packed)


LAYERS = {"linear": _linear, "gated": _gated, "FP8": _fp8, "int4": _int4}


def token_counts(count: int) -> list[int]:
    """All different, and as near to log-uniform as that allows."""
    rng = Random(0)
    counts = range(1, 1 + max(MOST_TOKENS, count))
    # A race in which the time of M is exponential with a mean of M.
    winners = sorted(counts, key=lambda m: m * rng.expovariate(1))[:count]
    return rng.sample(winners, count)


def _host_seconds(layer: Layer, counts: Sequence[int], device: torch.device) -> list[float]:
    op, operands = layer
    calls, seconds = [operands(m) for m in counts], []
    torch.get_device_module(device).synchronize()
    with torch.inference_mode():
        for arguments in calls:
            start = perf_counter()
            op(*arguments)
            seconds.append(perf_counter() - start)
    return seconds


def _measure(name: str, n: int, device: torch.device, rounds: int) -> Iterator[Result]:
    first, *counts = token_counts(1 + rounds * CALLS)
    most = max(first, *counts)
    # A process's first call of an op also imports and loads, which `startup` reports.
    _host_seconds(LAYERS[name](first, K, K, device), [first], device)
    ours, theirs = LAYERS[name](most, n, K, device), (F.linear, _linear(most, n, K, device)[1])
    # Otherwise whichever side came first would pay for the allocator's growth.
    for size in RESERVED_BYTES:
        torch.empty(size, dtype=torch.uint8, device=device)
    (new_weight,), _ = (_host_seconds(side, [first], device) for side in (ours, theirs))
    new, known, their_new = [], [], []
    for turn, side in enumerate(turns(2, rounds)):
        unseen = counts[turn // 2 :: rounds]
        if side:
            their_new += _host_seconds(theirs, unseen, device)
        else:
            new += _host_seconds(ours, unseen, device)
            known += _host_seconds(ours, unseen, device)
    yield Result(SUITE, f"{name}, new M", fmean(new), fmean(their_new))
    yield Result(SUITE, f"{name}, new M, median", median(new))
    yield Result(SUITE, f"{name}, known M", fmean(known))
    yield Result(SUITE, f"{name}, new weight", new_weight)


def new_tokens(device: torch.device, rounds: int) -> Iterator[Result]:
    for index, name in enumerate(LAYERS):
        n = N + index * N_STEP
        try:
            yield from _measure(name, n, device, rounds)
        except Exception as error:
            yield Result(SUITE, name, fault=str(error) or repr(error))
