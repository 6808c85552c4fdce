"""Runs one kernel of each template, and the launcher's kernels, under compute-sanitizer.

The GEMM kernels run the cases of `torch-cutlass verify`, under every schedule. The launcher's run
as parts of each op at ragged sizes. Wrong values fail too.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
from argparse import SUPPRESS, ArgumentParser
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from math import ceil
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import torch

from tests.support.capabilities import built_kernels, this_gpu
from tests.support.op_table import BY_NAME, OPS, RAGGED
from torch_cutlass import options
from torch_cutlass.codegen.emit import header_of
from torch_cutlass.runtime.devices import has_run
from torch_cutlass.runtime.libraries import library_folder
from torch_cutlass.testing.verifier import Verifier

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
GEMM_KERNELS, LAUNCHER_KERNELS = "dsl_|cutlass", "items_kernel|tiles_kernel|blocks_kernel"
# Under racecheck, a kernel in clusters crashes if the pattern leaves it out.
CLUSTER_KERNELS = "cooperative|pingpong|swapped|1sm|2sm"
# racecheck is too slow for the large cases. On so few SMs the others take several waves too.
RACECHECK_ELEMENTS, RACECHECK_SMS = 1 << 20, 16
BEGIN, END = "sanitize: begin ", "sanitize: end "
PASSED, FAILED, TIMED_OUT, NOT_REACHED = "passed", "failed", "timed out", "not reached"
_REPORT = re.compile(r"={9} (?!COMPUTE-SANITIZER|\w+ SUMMARY: 0 )\S")


class Batch(NamedTuple):
    """Kernels or ops for one child, the pattern of the kernels to check, and the packs to use."""

    names: list[str]
    pattern: str
    libraries: Path


def template_of(spec):
    """Kernels that agree in this differ only in types, layouts and tile sizes."""
    source = header_of(spec) if spec.family == "cutlass" else spec.ragged
    passes = spec.traits if "conv" in spec.op or spec.is_extended else ()
    consumer = spec.promotes, spec.scale_block is None, spec.scale_type, spec.dtype_b[1:] == "4"
    return source, spec.op, spec.schedule, spec.scheduler, spec.gathers, *passes, *consumer


def one_of_each_template(specs):
    """Clusters have the most synchronisation."""
    ranked = sorted(specs, key=lambda spec: (spec.cluster_size, spec.dtype_a == "bf16"))
    return list({template_of(spec): spec for spec in ranked}.values())


def is_narrow(spec):
    return spec.dense_op in ("scaled_gemm", "mixed_gemm")


def copies_asynchronously(spec):
    """synccheck hangs or aborts on the instruction with which these wait for scales or rows."""
    return spec.family == "dsl" and (is_narrow(spec) or spec.gathers)


def misleads_racecheck(spec):
    """tests/gpu/racecheck_pack.py says how."""
    is_ours_for_hopper = spec.family == "dsl" and spec.arch == 90
    return is_ours_for_hopper and (is_narrow(spec) or spec.schedule == "decode")


def racecheck_folder():
    return library_folder() / "tests" / "racecheck"


def can_check(tool, spec):
    if tool == "racecheck" and spec.arch == 90:
        # One thread releases this kernel's scales for a warp group, and the code is not ours.
        return (spec.family, spec.op, bool(spec.scale_block)) != ("cutlass", "scaled_gemm", True)
    return not (tool == "synccheck" and copies_asynchronously(spec))


def faults_of(name, tool, device):
    if name in BY_NAME:
        op = BY_NAME[name].on(device.type)
        op.check(op.tensors(RAGGED))
        return []
    (spec,) = (spec for spec in built_kernels() if spec.name == name)
    verifier = Verifier(spec, device, 1)
    if tool != "racecheck":
        return verifier.faults(spec)
    verifier._cases = [x for x in verifier._cases if x.expected[0][0].numel() <= RACECHECK_ELEMENTS]
    assert verifier._cases
    # Kernels that do not choose their own tiles refuse so large a margin.
    takes_all_sms = spec.schedule in ("decode", "plain") or spec.scheduler or spec.dynamic_cluster
    margin = 0 if takes_all_sms else max(0, this_gpu().sms - RACECHECK_SMS)
    with options(sm_margin=margin):
        return verifier.faults(spec)


def serve(tool, names):
    torch.set_num_threads(1)
    for name in names:
        print(BEGIN + name, flush=True)
        faults = faults_of(name, tool, torch.device("cuda", torch.cuda.current_device()))
        torch.cuda.synchronize()
        assert not faults, faults
        print(END + name, flush=True)


def outcomes_in(log, names, has_timed_out):
    """Up to the first name that did not pass: after it, reports may be missing."""
    _, *parts = log.split(BEGIN)
    outcomes = {}
    for name, part in zip(names, parts, strict=False):
        # The sanitizer also reports a child that fails by itself.
        lines = [line for line in part.splitlines() if "application returned" not in line]
        if reports := [line for line in lines if _REPORT.match(line)]:
            return outcomes | {name: (FAILED, reports[0].lstrip("= "))}
        if END not in part:
            return outcomes | {name: (TIMED_OUT, "") if has_timed_out else (FAILED, _ending(part))}
        outcomes[name] = PASSED, ""
    if len(outcomes) < len(names) and not has_timed_out:
        outcomes[names[len(outcomes)]] = FAILED, f"it did not start: {_ending(log)}"
    return outcomes


def _ending(log):
    """The child's last words. The sanitizer's come after them."""
    return ["no output", *(x for x in log.splitlines() if x.strip() and x[0] != "=")][-1]


def run_child(tool, batch, log, seconds):
    """Returns whether it had to be killed."""
    # initcheck must see PyTorch's kernels write, too.
    only_ours = [] if tool == "initcheck" else ["--kernel-name", f"regex={batch.pattern}"]
    flags = ["--tool", tool, "--report-api-errors", "no", "--print-limit", "5", *only_ours]
    command = [
        "compute-sanitizer",
        *flags,
        sys.executable,
        "-m",
        __spec__.name,
        tool,
        "--serve",
        *batch.names,
    ]
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    environment["TORCH_CUTLASS_LIB_DIR"] = str(batch.libraries)
    with log.open("w") as file:
        child = subprocess.Popen(
            command, stdout=file, stderr=file, env=environment, start_new_session=True
        )
    try:
        child.wait(seconds)
        return False
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        return True


def run_batch(tool, batch, folder, deadline):
    """A new child goes on after each failure."""
    names, outcomes = batch.names, {}
    while (left := [name for name in names if name not in outcomes]) and monotonic() < deadline:
        log = folder / f"{tool}-{left[0]}.txt"
        has_timed_out = run_child(tool, batch._replace(names=left), log, deadline - monotonic())
        outcomes |= outcomes_in(log.read_text(errors="replace"), left, has_timed_out)
    return {name: outcomes.get(name, (NOT_REACHED, "")) for name in names}


def batches_for(tool, globs, jobs):
    """An op takes far less time than a kernel."""

    def chosen(things):
        return sorted(x.name for x in things if any(fnmatchcase(x.name, glob) for glob in globs))

    specs = one_of_each_template(built_kernels())
    kernels = chosen(x for x in specs if can_check(tool, x))
    patched = chosen(x for x in specs if tool == "racecheck" and misleads_racecheck(x))
    if patched and not racecheck_folder().is_dir():
        sys.exit("racecheck needs the pack that `python -m tests.gpu.racecheck_pack` builds")
    wanted = OPS if has_run(this_gpu()) else [op for op in OPS if op.name.startswith("gemm")]
    ops = chosen(op for op in wanted if op.is_built(specs))
    in_ops = f"{LAUNCHER_KERNELS}|{CLUSTER_KERNELS}" if tool == "racecheck" else LAUNCHER_KERNELS
    op_jobs = max(1, jobs // 8)
    patched_jobs = ceil((jobs - op_jobs) * len(patched) / max(1, len(kernels)))
    shipped = [name for name in kernels if name not in patched]
    for count, batch in (
        (jobs - op_jobs - patched_jobs, Batch(shipped, GEMM_KERNELS, library_folder())),
        (patched_jobs, Batch(patched, GEMM_KERNELS, racecheck_folder())),
        (op_jobs, Batch(ops, in_ops, library_folder())),
    ):
        children = max(1, count)
        yield from (batch._replace(names=batch.names[job::children]) for job in range(children))


def sanitize(tool, arguments):
    deadline = monotonic() + arguments.time_limit
    batches = list(batches_for(tool, arguments.include or ["*"], arguments.jobs))
    with ThreadPoolExecutor(len(batches)) as pool:
        found = pool.map(lambda batch: run_batch(tool, batch, arguments.logs, deadline), batches)
        return {name: outcome for outcomes in found for name, outcome in outcomes.items()}


def main():
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("tools", nargs="+", choices=TOOLS)
    add("--include", action="append", metavar="GLOB", help="only these kernels and ops")
    add("--jobs", type=int, default=min(16, os.cpu_count()), help="child processes at a time")
    add("--time-limit", type=float, default=45, metavar="SECONDS", help="for each tool")
    add("--logs", type=Path, metavar="FOLDER", help="for the children's output")
    add("--serve", nargs="+", help=SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(*arguments.tools, arguments.serve)
    arguments.logs = arguments.logs or Path(tempfile.mkdtemp(prefix="sanitize"))
    arguments.logs.mkdir(parents=True, exist_ok=True)

    found = {tool: sanitize(tool, arguments) for tool in arguments.tools}
    for tool, outcomes in found.items():
        for name, (outcome, cause) in sorted(outcomes.items()):
            if outcome != PASSED:
                print(f"{tool} {outcome}: {name}", cause[:120])
    print(f"The logs are in {arguments.logs}")
    counts = {tool: Counter(x for x, _ in outcomes.values()) for tool, outcomes in found.items()}
    for tool, count in counts.items():
        words = (f"{count[x]} {x}" for x in (PASSED, FAILED, TIMED_OUT, NOT_REACHED))
        print(f"{tool}: {', '.join(words)}")
    return any(set(count) != {PASSED} for count in counts.values())


if __name__ == "__main__":
    sys.exit(main())
