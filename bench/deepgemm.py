"""Block scales beside DeepGEMM, where that is installed.

It compiles a kernel for each shape. `python -m bench.deepgemm` fills its cache, in parallel.
"""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from types import ModuleType

import torch
from torch import Tensor

import torch_cutlass
from torch_cutlass.catalog.dtypes import DTYPES
from torch_cutlass.cli.console import Parser, current_gpu, run_command
from torch_cutlass.planner.matrices import round_up

from .cases import BF16, Case, refusal_of
from .narrow import E4M3, scaled_operands

PACKAGE = "deep_gemm"


def _multiply(
    library: ModuleType, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor
) -> Tensor:
    out = torch.empty(a.shape[0], b.shape[1], dtype=BF16, device=a.device)
    library.fp8_gemm_nt((a, scale_a), (b.T, scale_b.T), out, compiled_dims="nk")
    return out


def block_scales(m: int, n: int, k: int, device: torch.device) -> Iterator[Case]:
    """At its best: specialised for N and K, with dependent launch, and no scales to lay out."""
    ours, flops = torch_cutlass.scaled_gemm, 2 * m * n * k
    try:
        library = import_module(PACKAGE)
    except (ImportError, RuntimeError) as error:
        yield Case("block", (), ours, ours, flops, refusal=f"cannot import {PACKAGE}: {error}")
        return
    library.set_pdl(True)
    padded = round_up(m, DTYPES["f32"].tma_alignment)
    a, b, scale_a, scale_b = scaled_operands("block", E4M3, padded, n, k, device)
    operands, theirs = (a[:m], b, scale_a[:m], scale_b), partial(_multiply, library)
    refusal = refusal_of("DeepGEMM", theirs, *operands)
    yield Case("block", operands, ours, theirs, flops, refusal=refusal)


def _compile(sizes: Sequence[int]) -> str:
    (case,) = block_scales(*sizes, current_gpu("DeepGEMM"))
    return f"{'x'.join(map(str, sizes))}: {case.refusal or 'compiled'}"


def _compile_all(_arguments: object) -> int:
    from .suites import GROUPS, SHAPES_FILE, suite_shapes  # It imports this module.

    current_gpu("DeepGEMM")
    shapes = [sizes for name in GROUPS["deepgemm"] for sizes in suite_shapes(name, SHAPES_FILE)]
    with ProcessPoolExecutor(min(len(shapes), os.cpu_count() or 1), get_context("spawn")) as pool:
        print(*pool.map(_compile, shapes), sep="\n")
    return 0


if __name__ == "__main__":
    parser = Parser(prog="bench.deepgemm", description="Fill DeepGEMM's cache of kernels.")
    raise SystemExit(run_command(parser, None, _compile_all))
