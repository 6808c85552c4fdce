"""Show the versions, the GPUs, the built kernels and the toolchain."""

import platform
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable

import torch

from .. import __version__
from ..catalog.architectures import ARCHITECTURES
from ..codegen import toolchain
from ..host.environment import cache_folder
from ..host.packages import SHARED_DSL_RUNTIME, dsl_library
from ..planner.gpus import MIB, Gpu
from ..planner.support import runs_on
from ..runtime import tuning, verification, verify_results
from ..runtime.devices import describe, driver_versions, has_run
from ..runtime.launcher import installed_launcher
from ..runtime.libraries import LibraryError, library_folder
from ..runtime.packs import kernels, packs_in
from .parsing.console import counted


def add_arguments(parser: ArgumentParser) -> None:
    """`info` has no flags."""


def run(arguments: Namespace) -> int:
    facts: dict[str, Callable[[], object]] = {
        "torch_cutlass": lambda: __version__,
        "torch": lambda: f"{torch.__version__} on Python {platform.python_version()}",
        "driver": _driver,
        "GPUs": _gpus,
        "library folder": library_folder,
        "launcher": lambda: installed_launcher() and "loaded",
        "kernels": _kernels,
        "DSL runtime": _dsl_runtime,
        "targets": _targets,
        "verified": _verified,
        "tuning": _tuning,
        "nvcc": lambda: _compiler(toolchain.nvcc()),
        "C++ compiler": lambda: _compiler(toolchain.host_compiler()),
        "CUTLASS": toolchain.cutlass_include,
        "CuTe DSL": toolchain.dsl_version,
        "build cache": cache_folder,
    }
    faults: dict[str, str] = {}
    for title, find in facts.items():
        try:
            text = str(find())
        except RuntimeError as error:
            # A missing tool or library is a fact to show, not a reason to stop.
            first = faults.setdefault(str(error), title)
            text = str(error) if first == title else f"unknown; see {first}"
        for index, line in enumerate(text.splitlines()):
            print(f"{'' if index else title:16}{line}")
    return 0


def _compiler(compiler: toolchain.Compiler) -> str:
    return f"{compiler.version} ({compiler.path})"


def _driver() -> str:
    versions = driver_versions()
    words = {"release": "release", "cuda": "CUDA"}
    return ", ".join(f"{words[key]} {version}" for key, version in versions.items()) or "none"


def _gpus() -> str:
    lines = [
        f"cuda:{index} {gpu.name}, sm_{gpu.arch}, {gpu.sms} SMs, {gpu.l2_bytes // MIB} MiB of L2, "
        f"{gpu.bandwidth / 1e12:.2f} TB/s; {_built_for(gpu)}"
        for index, gpu in enumerate(map(describe, range(torch.cuda.device_count())))
    ]
    return "\n".join(lines) or "none; the ops run their CPU reference"


def _built_for(gpu: Gpu) -> str:
    try:
        count = sum(runs_on(spec.arch, gpu) for spec in kernels())
    except LibraryError:
        return "see kernels"
    return f"{counted(count, 'kernel')} built for it"


def _kernels() -> str:
    counts = Counter((spec.arch, spec.family, spec.op) for spec in kernels())
    lines = [f"{n} sm_{arch} {family} {op}" for (arch, family, op), n in sorted(counts.items())]
    return "\n".join(lines) or "none; run `torch-cutlass build`"


def _dsl_runtime() -> str:
    packs = packs_in(library_folder())
    users = [pack for pack in packs if any(spec.family == "dsl" for spec in pack.specs.values())]
    shared = [pack.path.name for pack in users if pack.library.shares_dsl_runtime]
    static = [pack.path.name for pack in users if not pack.library.shares_dsl_runtime]
    source = dsl_library(SHARED_DSL_RUNTIME) or SHARED_DSL_RUNTIME
    lines = [f"static in {', '.join(static)}: not to be redistributed"] if static else []
    lines += [f"shared by {', '.join(shared)} ({source})"] if shared else []
    return "\n".join(lines) or "no pack needs it"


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
            verify_results.read_table(verify_results.record_path(), gpu.name)
            counts = Counter(verification.results_for(kernels(), gpu).values())
            lines.append(
                f"{gpu.name}: {counts[True]} of {counted(counts.total(), 'kernel')} passed, "
                f"{counts[False]} failed" + (f"; run {verification.VERIFY}" if counts[None] else "")
            )
    if not lines:
        return "no GPU here needs it"
    return "\n".join([*lines, f"({verify_results.record_path()})"])


def _tuning() -> str:
    path = tuning.tuning_path()
    tables = tuning.STORE.open(path).value["gpus"]
    counts = [f"{counted(len(entries), 'problem')} for {gpu}" for gpu, entries in tables.items()]
    return f"{', '.join(counts) or 'none'} ({path})"
