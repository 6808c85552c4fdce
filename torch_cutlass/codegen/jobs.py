"""Runs compile jobs in parallel, within the machine's cores and memory."""

import os
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .toolchain import BuildError

GIB = 1 << 30


@dataclass(frozen=True)
class Job:
    label: str
    memory_bytes: int
    work: Callable[[], None]


def max_jobs() -> int:
    setting = os.environ.get("MAX_JOBS", "").strip()
    if not setting:
        return len(os.sched_getaffinity(0))
    if not setting.isdecimal() or int(setting) < 1:
        raise BuildError(f"MAX_JOBS must be a positive integer, not {setting!r}")
    return int(setting)


def available_memory() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    limits = [int(fields["MemAvailable"].split()[0]) * 1024]
    # A container's limit is not in /proc/meminfo.
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def run_jobs(jobs: Iterable[Job]) -> None:
    """Run the largest jobs first, as many at a time as fit. One always runs, whatever it needs."""
    waiting = sorted(jobs, key=lambda job: -job.memory_bytes)
    total, slots, memory, start = len(waiting), max_jobs(), available_memory(), time.monotonic()
    running: dict[Future[None], Job] = {}
    with ThreadPoolExecutor(slots) as pool:
        while waiting or running:
            for job in list(waiting):
                free = memory - sum(other.memory_bytes for other in running.values())
                if not running or (len(running) < slots and job.memory_bytes <= free):
                    waiting.remove(job)
                    running[pool.submit(job.work)] = job
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job = running.pop(future)
                future.result()
                done, seconds = total - len(waiting) - len(running), time.monotonic() - start
                print(
                    f"[{done}/{total}] {seconds:4.0f} s  {job.label}", file=sys.stderr, flush=True
                )
