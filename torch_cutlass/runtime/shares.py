"""Keeps a plan to the SMs that PyTorch's carve-out and a green context leave it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ..catalog.geometry import MAX_CLUSTER
from ..planner.gpus import Gpu
from ..planner.plan import Plan, PlanError
from ..planner.problem import Options


class Share(NamedTuple):
    """The part of the GPU that a call may use. Unlike an option, it never makes a call fail.

    It lowers `Gpu.resident_clusters`, which size the grids. `Gpu.sms` is unchanged, since
    `sm_margin` and the K split that accuracy needs are both reckoned from the whole GPU.
    """

    # SMs of the whole GPU to leave free, as in PyTorch.
    carveout: int = 0
    # The resident clusters of the stream's context, unless that is the primary one.
    partition: tuple[int, ...] = ()

    def plan(self, planner: Callable[[Gpu, Options], Plan], gpu: Gpu, options: Options) -> Plan:
        *stricter, last = self._attempts(gpu, options)
        for attempt in stricter:
            with suppress(PlanError):
                return planner(*attempt)
        return planner(*last)

    def _attempts(self, gpu: Gpu, options: Options) -> Iterator[tuple[Gpu, Options]]:
        """The GPUs and options to try, strictest first. The last excludes no kernel that fits."""
        if self.partition:
            gpu = replace(gpu, resident_clusters=self.partition, is_partition=True)
        # A carve-out that leaves no SM cannot be kept.
        if not 0 < gpu.sms - self.carveout < gpu.workers(1, options.sm_margin):
            yield gpu, options
            return
        # A margin changes how K is split, and so the bits that batch_invariant holds fixed.
        if not options.batch_invariant:
            yield gpu, replace(options, sm_margin=self.carveout)
        sizes = range(1, MAX_CLUSTER + 1)
        clusters = (gpu.workers(size, self.carveout) if gpu.holds(size) else 0 for size in sizes)
        yield replace(gpu, resident_clusters=tuple(clusters), is_carved_out=True), options
