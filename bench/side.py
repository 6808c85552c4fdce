"""One side of a whole-model row, in a process of its own.

So each side compiles with cold caches, on disk and in memory, and has its own peak of memory.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
from filelock import FileLock
from torch._inductor.runtime.benchmarking import benchmarker

import torch_cutlass
from torch_cutlass.runtime.devices import has_run, identify
from torch_cutlass.runtime.dispatch import record_plans

from .rows import COMPILED, RIVALS, WARM_UP_STEPS, Row
from .trainers import TRAINERS, InTrainer
from .workloads import WORKLOADS, Training, Workload, build, model_class


class _NotYetError(Exception):
    """Stops a step that has been compiled from running, and so from taking memory."""


@dataclass
class Side:
    row: Row
    route: str
    device: torch.device
    # For `torch_cutlass.options`.
    options: dict[str, Any]
    cache: Path
    # Held by whoever times anything on the GPU.
    lock: Path
    compile_threads: int
    # Of the lengths.
    seed: int = 0
    compile_seconds: float = 0
    may_run: bool = False

    def prepare(self) -> None:
        """Does all that needs little GPU memory, while other rows take their turns."""
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self.cache / "inductor")
        os.environ["TRITON_CACHE_DIR"] = str(self.cache / "triton")
        torch_cutlass.options(**self.options)
        if self.row.shortest:
            # cuDNN plans each new length, which would hide both sides' times, and may leave its
            # kernel on disk for the side that comes second. FlashAttention plans nothing.
            torch.backends.cuda.enable_cudnn_sdp(False)
        model_class(self.row)
        if len(self.row.routes) > 2 and self.route in RIVALS:
            self._plan_ahead()
        if self.route in COMPILED:
            torch._inductor.config.compile_threads = self.compile_threads
            torch._functorch.config.force_non_lazy_backward_lowering = True
            workload = self.workload
            with self._compiler_takes_turns(), self._compiling(), suppress(_NotYetError):
                workload.first_step()
            workload.model.cpu()
        torch.cuda.empty_cache()

    def _plan_ahead(self) -> None:
        """A weight's first use takes seconds of Python, which no other side need wait for."""
        row = replace(self.row, config=self.row.config | {"num_hidden_layers": 1}, batch=1)
        model = self._converted(build(row, self.device))
        Training(row, model, model, self.seed).gradients()

    def warm_up(self) -> tuple[dict[str, list[float]], list[str]]:
        """Returns the values of the first step, and those of our kernels that it ran."""
        self.may_run = True
        workload = self.workload
        workload.model.to(self.device)
        # Inductor tunes its kernels in their first run.
        with record_plans() as records, self._compiling():
            values = workload.first_step()
        torch.cuda.empty_cache()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        self.step = workload.steady_step()
        for _ in range(WARM_UP_STEPS):
            self.step()
        self._rest()
        return values, list(dict.fromkeys(r.plan.kernel for r in records if r.plan.kernel))

    def seconds_per_step(self) -> float:
        if isinstance(self.workload, InTrainer):
            return self.workload.seconds_per_step()
        for _ in range(WARM_UP_STEPS if len(self.row.routes) > 2 else 0):
            self.step()  # These take back the memory that `_rest` gave up.
        self.workload.rewind()
        self._synchronize()
        start = perf_counter()
        for _ in range(self.row.steps):
            self.step()
        self._synchronize()
        seconds = (perf_counter() - start) / self.row.steps
        self._rest()
        return seconds

    def _rest(self) -> None:
        """More than two sides would not fit together with their activations and Adam's state."""
        self._synchronize()
        if len(self.row.routes) > 2:
            assert isinstance(self.workload, Training)
            self.workload.optimizer.zero_grad()
            self.workload.optimizer.state.clear()
            torch.cuda.empty_cache()

    def costs(self) -> tuple[int | None, float | None]:
        """The peak of memory since the first step, and the time until that step had run."""
        peak = torch.cuda.max_memory_allocated(self.device) if self.device.type == "cuda" else None
        return peak, self.compile_seconds if self.route in COMPILED else None

    @cached_property
    def workload(self) -> Workload | InTrainer:
        model = forward = build(self.row, self.device)
        if self.row.work in TRAINERS:
            converted = self._converted(model) if self.route == "convert" else model
            return InTrainer(self.row, converted, uses_liger=self.route == "liger")
        if self.route in COMPILED:
            forward = torch.compile(model, backend=self._compile, fullgraph=True, dynamic=False)
        elif self.route == "convert":
            self._converted(model)
        elif self.route == "liger":
            import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model)
        return WORKLOADS[self.row.work](self.row, model, forward, self.seed)

    def _converted(self, model: torch.nn.Module) -> torch.nn.Module:
        return torch_cutlass.convert(model, replace_all=self._replace_all)

    @cached_property
    def _replace_all(self) -> bool:
        """A GPU gets the defaults, as users do.

        They would leave nothing of ours to a dry run, or where our kernels have never run.
        """
        return self.device.type == "cpu" or not has_run(identify(self.device.index))

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if self.route == "backend":
            options = {"cutlass.replace_all": self._replace_all}
            compiled = torch._dynamo.lookup_backend("cutlass")(graph, inputs, options=options)
        else:
            compiled = torch._dynamo.lookup_backend("inductor")(graph, inputs)

        def run(*arguments: Any) -> Any:
            if not self.may_run:
                raise _NotYetError
            return compiled(*arguments)

        return run

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        start = perf_counter()
        yield
        self.compile_seconds += perf_counter() - start

    def _compiler_takes_turns(self) -> Any:
        """Inductor times products to decide on padding. Waiting to do so is not compile time."""
        benchmark = benchmarker.benchmark_gpu

        def in_turn(*args: Any, **kwargs: Any) -> Any:
            start = perf_counter()
            with FileLock(self.lock):
                self.compile_seconds -= perf_counter() - start
                return benchmark(*args, **kwargs)

        return patch.object(benchmarker, "benchmark_gpu", in_turn)

    def _synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()
