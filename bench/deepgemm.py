"""Block scales beside DeepGEMM, where that is installed.

It compiles a kernel for each shape. `python -m bench.deepgemm` fills its cache, in parallel.
"""

import os
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import torch_cutlass
from torch_cutlass.catalog.dtypes import DTYPES
from torch_cutlass.catalog.quantized import SCALE_BLOCK
from torch_cutlass.cli.parsing.console import CommandError, Parser, current_gpu, run_command
from torch_cutlass.planner.matrices import ceil_div, round_up
from torch_cutlass.testing.operands import random_tensor

from .cases import BF16, Case, refusal_of
from .experts import ends_of, uneven_sizes
from .quantized import E4M3, scaled_operands

PACKAGE = "deep_gemm"
# Later GPUs round the scales to powers of two.
HOPPER = (9, 0)


def _multiply(
    library: ModuleType, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor
) -> Tensor:
    out = torch.empty(a.shape[0], b.shape[1], dtype=BF16, device=a.device)
    library.fp8_gemm_nt((a, scale_a), (b.T, scale_b.T), out, compiled_dims="nk")
    return out


def _multiply_groups(
    library: ModuleType, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, owners: Tensor
) -> Tensor:
    out = torch.empty(a.shape[0], b.shape[1], dtype=BF16, device=a.device)
    operands = (a, scale_a), (b, scale_b)
    library.m_grouped_fp8_gemm_nt_contiguous(*operands, out, owners, compiled_dims="nk")
    return out


def _with_library(case: Callable[..., Case], *sizes_and_device: Any) -> Iterator[Case]:
    """At its best: specialised for N and K, with dependent launch, and no scales to lay out."""
    try:
        library = import_module(PACKAGE)
    except (ImportError, RuntimeError) as error:
        yield Case("block", (), tuple, tuple, None, refusal=f"cannot import {PACKAGE}: {error}")
        return
    device = sizes_and_device[-1]
    if device.type == "cuda" and torch.cuda.get_device_capability(device) != HOPPER:
        refusal = "DeepGEMM applies FP32 block scales only on Hopper"
        yield Case("block", (), tuple, tuple, None, refusal=refusal)
        return
    library.set_pdl(True)
    made = case(library, *sizes_and_device)
    operands = made.their_operands or made.operands
    yield replace(made, refusal=refusal_of("DeepGEMM", made.theirs, *operands))


def _dense(library: ModuleType, m: int, n: int, k: int, device: torch.device) -> Case:
    padded = round_up(m, DTYPES["f32"].tma_alignment)
    a, b, scale_a, scale_b = scaled_operands("block", E4M3, padded, n, k, device)
    operands, theirs = (a[:m], b, scale_a[:m], scale_b), partial(_multiply, library)
    return Case("block", operands, torch_cutlass.scaled_gemm, theirs, 2 * m * n * k)


def _grouped(
    library: ModuleType, groups: int, rows: int, n: int, k: int, device: torch.device
) -> Case:
    """It gets its groups padded beforehand, and is told which rows are padding."""
    sizes, alignment = uneven_sizes(groups, rows), library.get_mk_alignment_for_contiguous_layout()
    padding = -sizes % alignment
    ids = torch.arange(groups).repeat_interleave(sizes)
    places = (torch.arange(rows) + (padding.cumsum(0) - padding)[ids]).to(device)
    padded = rows + int(padding.sum())

    a, _, scale_a, _ = scaled_operands("block", E4M3, rows, 1, k, device)
    b = random_tensor((groups, n, k), E4M3, device)
    scale_b = torch.rand(groups, ceil_div(n, SCALE_BLOCK), scale_a.shape[1], device=device) + 0.5
    their_a = torch.zeros(padded, k, dtype=torch.uint8, device=device)
    their_scale_a = torch.ones(scale_a.shape[1], padded, device=device).T
    owners = torch.full((padded,), -1, dtype=torch.int32, device=device)
    their_a[places], their_scale_a[places] = a.view(torch.uint8), scale_a
    owners[places] = ids.to(owners)
    their_operands = their_a.view(E4M3), b, their_scale_a, scale_b, owners

    def ours(a: Tensor, b: Tensor, offs: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
        return torch_cutlass.grouped_gemm(a, b, offs, scale_a=scale_a, scale_b=scale_b)

    theirs = partial(_multiply_groups, library)
    return Case(
        "block",
        (a, b.mT, ends_of(sizes, device), scale_a, scale_b.mT),
        ours,
        theirs,
        2 * rows * n * k,
        their_operands=their_operands,
        reference=lambda *_: theirs(*their_operands)[places],
    )


block_scales = partial(_with_library, _dense)
grouped_block_scales = partial(_with_library, _grouped)


def _compile(job: tuple[str, Sequence[int]]) -> str:
    from .suites import SUITES  # It imports this module.

    name, sizes = job
    (case,) = SUITES[name].cases(*sizes, current_gpu("DeepGEMM"))
    return f"{'x'.join(map(str, sizes))}: {case.refusal or 'compiled'}"


def _compile_all(arguments: Namespace) -> int:
    from .suites import SHAPES_FILE, SUITES, suite_shapes

    known = [name for name in SUITES if "deepgemm" in name]
    if unknown := [name for name in arguments.suites if name not in known]:
        raise CommandError(f"the suites are {', '.join(known)}, not {', '.join(unknown)}")
    current_gpu("DeepGEMM")
    names = arguments.suites or known
    jobs = [(name, sizes) for name in names for sizes in suite_shapes(name, SHAPES_FILE)]
    with ProcessPoolExecutor(min(len(jobs), os.cpu_count() or 1), get_context("spawn")) as pool:
        print(*pool.map(_compile, jobs), sep="\n")
    return 0


if __name__ == "__main__":
    parser = Parser(prog="bench.deepgemm", description="Fill DeepGEMM's cache of kernels.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="by default, all that use it")
    raise SystemExit(run_command(parser, None, _compile_all))
