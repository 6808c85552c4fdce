"""Run every built kernel on this GPU against an exact reference."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

from ..catalog.manifest import ALL_OPS
from ..catalog.operations import CUSTOM
from ..catalog.spec import KernelSpec
from ..planner.gpus import Gpu
from ..planner.support import runs_on
from ..runtime import epilogue_packs, verify_results
from ..runtime.devices import has_run, identify
from ..runtime.packs import added_packs, kernels
from ..testing.report import FILE_NAME, default_report_path, write_report
from ..testing.results import Result, Setup
from ..testing.verifier import Verifier, by_kind
from ..testing.worker import verify_in_children
from .parsing.console import CommandError, counted, current_gpu, positive_integer, positive_number
from .parsing.filters import filtered
from .parsing.selection import add_filters, selected_ops


def add_arguments(parser: ArgumentParser) -> None:
    add_filters(parser)
    add = parser.add_argument
    add(
        "--repeat",
        type=positive_integer,
        default=1,
        metavar="N",
        help="also require the same bits from N runs on random data",
    )
    add("-v", "--verbose", action="store_true", help="name the kernels that pass")
    add(
        "--time-limit",
        type=positive_number,
        default=60,
        metavar="SECONDS",
        help="a kernel has hung if one case takes longer (default: %(default)s)",
    )
    add("--jobs", type=positive_integer, default=1, metavar="N", help="child processes at a time")
    add(
        "--report",
        type=Path,
        metavar="FILE",
        help=f"where the report goes (default: {FILE_NAME} in the user's cache)",
    )


def run(arguments: Namespace) -> int:
    device = current_gpu("verify")
    gpu = identify(device.index)
    specs = _selection(arguments, gpu)
    is_recorded = not has_run(gpu)
    settings = {name: getattr(arguments, name) for name in ("repeat", "time_limit", "jobs")}
    results: list[Result] = []
    path = arguments.report or default_report_path()
    write = partial(write_report, path, gpu, settings, [spec.name for spec in specs], results)
    # A damaged record and a bad path are refused now, not after the cases.
    if is_recorded:
        verify_results.read_table(verify_results.record_path(), gpu.name)
    if arguments.report:
        write()

    batches = [[spec.name for spec in alike] for alike in by_kind(specs)]
    setup = Setup(str(device), arguments.repeat, added_packs())
    found = verify_in_children(batches, setup, arguments.time_limit, arguments.jobs)
    try:
        with closing(found):
            for result in found:
                results.append(result)
                # After each kernel, so that a run cut short keeps what it has.
                if is_recorded and result.build:
                    verify_results.save(gpu.name, result.build, result.kernel, not result.faults)
                if result.faults or arguments.verbose:
                    heading = f"{'FAILED' if result.faults else 'ok'} {result.kernel}"
                    print(heading, *result.faults, sep="\n  ", flush=True)
    finally:
        try:
            write()
            print(f"The report is in {path}", file=sys.stderr)
        except OSError as error:
            print(f"Cannot write the report {path}: {error.strerror}", file=sys.stderr)
    failed = sum(bool(result.faults) for result in results)
    print(f"{gpu.name}: {counted(len(specs) - failed, 'kernel')} passed, {failed} failed")
    return 1 if failed else 0


def verify(
    specs: Sequence[KernelSpec], device: torch.device, repeat: int = 1
) -> Iterator[tuple[KernelSpec, list[str]]]:
    """Each kernel, and what it got wrong. It runs them in this process, and records nothing."""
    for alike in by_kind(specs):
        verifier = Verifier(alike[0], device, repeat)
        for spec in alike:
            yield spec, verifier.faults(spec)


def _selection(arguments: Namespace, gpu: Gpu) -> list[KernelSpec]:
    epilogue_packs.load_all(gpu.arch)
    ops = selected_ops(arguments, (*ALL_OPS, CUSTOM))
    built = (spec for spec in kernels() if runs_on(spec.arch, gpu) and spec.op in ops)
    if specs := list(filtered(built, arguments.include, arguments.exclude)):
        return specs
    raise CommandError(
        f"no built kernel for {gpu.name} is selected; `torch-cutlass info` shows what is built"
    )
