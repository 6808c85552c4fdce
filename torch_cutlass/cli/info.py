"""Show the versions, the GPUs, the built kernels and the toolchain."""

import platform
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable

import torch

from .. import __version__
from ..catalog.architectures import ARCHITECTURES
from ..codegen import toolchain
from ..codegen.cache import cache_folder
from ..planner.gpus import MIB
from ..planner.support import runs_on
from ..runtime import trust, tuning, verdicts
from ..runtime.devices import describe, has_run
from ..runtime.launcher import installed_launcher
from ..runtime.packs import kernels, library_folder
from .console import counted


def add_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def run(arguments: Namespace) -> int:
    facts: dict[str, Callable[[], object]] = {
        "torch_cutlass": lambda: __version__,
        "torch": lambda: f"{torch.__version__} on Python {platform.python_version()}",
        "GPUs": _gpus,
        "library folder": library_folder,
        "launcher": lambda: installed_launcher() and "loaded",
        "kernels": _kernels,
        "targets": _targets,
        "verified": _verified,
        "tuning": _tuning,
        "nvcc": lambda: _compiler(toolchain.nvcc()),
        "C++ compiler": lambda: _compiler(toolchain.host_compiler()),
        "CUTLASS": toolchain.cutlass_include,
        "CuTe DSL": toolchain.dsl_version,
        "build cache": cache_folder,
    }
    for title, find in facts.items():
        try:
            text = str(find())
        except RuntimeError as error:
            # What is missing is the very thing that one comes here to learn.
            text = str(error)
        for index, line in enumerate(text.splitlines()):
            print(f"{'' if index else title:16}{line}")
    return 0


def _compiler(compiler: toolchain.Compiler) -> str:
    return f"{compiler.version} ({compiler.path})"


def _gpus() -> str:
    lines = [
        f"cuda:{index} {gpu.name}, sm_{gpu.arch}, {gpu.sms} SMs, {gpu.l2_bytes // MIB} MiB of L2, "
        f"{gpu.bandwidth / 1e12:.2f} TB/s; "
        f"{counted(sum(runs_on(spec.arch, gpu) for spec in kernels()), 'kernel')} built for it"
        for index, gpu in enumerate(map(describe, range(torch.cuda.device_count())))
    ]
    return "\n".join(lines) or "none; the ops run their CPU reference"


def _kernels() -> str:
    counts = Counter((spec.arch, spec.family, spec.op) for spec in kernels())
    lines = [f"{n} sm_{arch} {family} {op}" for (arch, family, op), n in sorted(counts.items())]
    return "\n".join(lines) or "none; run `torch-cutlass build`"


def _targets() -> str:
    statuses = {
        (True, False): "run on the GPU",
        (False, False): "compiled, never run",
        (False, True): "emitted only, since they need CUDA 12",
    }
    names: dict[str, list[str]] = {status: [] for status in statuses.values()}
    for facts in ARCHITECTURES.values():
        names[statuses[facts.has_run, facts.needs_cuda_12]].append(f"sm_{facts.target}")
    return "\n".join(f"{', '.join(some)}: {status}" for status, some in names.items() if some)


def _verified() -> str:
    lines = []
    for gpu in {gpu.name: gpu for gpu in map(describe, range(torch.cuda.device_count()))}.values():
        if not has_run(gpu):
            # Dispatch only warns of a damaged record.
            verdicts.read_table(verdicts.record_path(), gpu.name)
            counts = Counter(trust.verdicts_for(kernels(), gpu).values())
            lines.append(
                f"{gpu.name}: {counts[True]} of {counted(counts.total(), 'kernel')} passed, "
                f"{counts[False]} failed" + (f"; run {trust.VERIFY}" if counts[None] else "")
            )
    if not lines:
        return "no GPU here needs it"
    return "\n".join([*lines, f"({verdicts.record_path()})"])


def _tuning() -> str:
    path = tuning.tuning_path()
    tables = tuning.read_document(path)["gpus"]
    counts = [f"{counted(len(entries), 'problem')} for {gpu}" for gpu, entries in tables.items()]
    return f"{', '.join(counts) or 'none'} ({path})"
