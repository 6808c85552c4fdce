"""One side of a whole-model row, in a process of its own.

So each side compiles with cold caches, on disk and in memory, and has its own peak of memory.
All sides `prepare` at once. A row's turn is then `wake`, `warm_up`, `seconds_per_step` and `costs`.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
from filelock import FileLock
from torch._inductor.runtime.benchmarking import benchmarker

import torch_cutlass
from torch_cutlass.runtime import choice_tables
from torch_cutlass.runtime.devices import has_run, identify
from torch_cutlass.runtime.dispatch import record_plans

from .routes import LIGER, Route, with_convert
from .rows import WARM_UP_STEPS, Row
from .trainers import TRAINERS, InTrainer
from .workloads import WORKLOADS, Training, Workload, build, compiled_by_layer, model_class

# Of the model that loads a side's libraries.
SMALL = {"num_hidden_layers": 1, "vocab_size": 1024}


@dataclass
class Side:
    row: Row
    route: Route
    device: torch.device
    # For `torch_cutlass.options`.
    options: dict[str, Any]
    cache: Path
    # Held while Inductor times a kernel.
    timing_lock: Path
    # Held during a first step, so that only a few take their memory at once.
    memory_lock: Path
    compile_threads: int
    # Of the lengths.
    seed: int = 0
    compile_seconds: float = 0
    # Graphs are compiled, but do not run.
    is_rehearsal: bool = False
    # Its weights are freed.
    is_asleep: bool = False

    def prepare(self) -> None:
        """Does the work that mostly waits for the host, and leaves little on the GPU."""
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self.cache / "inductor")
        os.environ["TRITON_CACHE_DIR"] = str(self.cache / "triton")
        torch_cutlass.options(**self.options)
        if self.row.shortest:
            # cuDNN plans each new length, which would hide both sides' times, and may leave its
            # kernel on disk for the side that comes second. FlashAttention plans nothing.
            torch.backends.cuda.enable_cudnn_sdp(False)
        else:  # Sweeps plan for lengths that will never come, and change no plan.
            choice_tables.SWEEP_SECONDS = 0
        model_class(self.row)
        with self._compiler_takes_turns():
            if self.row.is_crowded:
                self._load_libraries()
            if self.route.backend:
                self._rehearse()
            if self.row.is_crowded:
                with FileLock(self.memory_lock):
                    self.wake()
                    self.warm_up()
                    self._sleep()

    def _load_libraries(self) -> None:
        """Any first step takes seconds, which no other side need wait for."""
        row = replace(self.row, config=self.row.config | SMALL, batch=1)
        model = build(row, self.device)
        if self.route.rivals:
            with_convert(model, self.route.recipe, self._replace_all)
        Training(row, model, model, self.seed).forward_pass().backward()
        del model
        torch.cuda.empty_cache()

    def _rehearse(self) -> None:
        """Compiles both passes."""
        torch._inductor.config.compile_threads = self.compile_threads
        torch._functorch.config.force_non_lazy_backward_lowering = True
        workload = self.workload
        with patch.object(self, "is_rehearsal", True), self._compiling():
            workload.forward_pass()
        self._sleep()

    def _sleep(self) -> None:
        for parameter in self.workload.model.parameters():
            parameter.data = parameter.new_empty(0)
        self.is_asleep = True
        torch.cuda.empty_cache()

    def wake(self) -> None:
        """Draws the same weights again, which is faster than keeping them on the host."""
        if self.is_asleep:
            drawn = dict(build(self.row, self.device).named_parameters())
            for name, parameter in self.workload.model.named_parameters():
                parameter.data = drawn[name].data
            self.is_asleep = False

    def warm_up(self) -> tuple[dict[str, list[float]], list[str]]:
        """Returns the values of the first step, and those of our kernels that it ran."""
        first_step = self._first_step
        self._rest()
        torch.cuda.empty_cache()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        self.step = self.workload.steady_step()
        for _ in range(0 if self.row.is_crowded else WARM_UP_STEPS):
            self.step()
        return first_step

    @cached_property
    def _first_step(self) -> tuple[dict[str, list[float]], list[str]]:
        workload = self.workload
        # Inductor tunes its kernels in their first run.
        with record_plans() as records, self._compiling():
            values = workload.first_step()
        return values, list(dict.fromkeys(r.plan.kernel for r in records if r.plan.kernel))

    def seconds_per_step(self) -> float:
        if isinstance(self.workload, InTrainer):
            return self.workload.seconds_per_step()
        for _ in range(WARM_UP_STEPS if self.row.is_crowded else 0):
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
        self._synchronize()
        if self.row.is_crowded:
            assert isinstance(self.workload, Training)
            self.workload.optimizer.zero_grad()
            self.workload.optimizer.state.clear()
            torch.cuda.empty_cache()

    def costs(self) -> dict[str, float | None]:
        """By their names in `Result`. The peak is since `warm_up`."""
        is_gpu = self.device.type == "cuda"
        return {
            "peak_bytes": torch.cuda.max_memory_allocated(self.device) if is_gpu else None,
            "saved_bytes": self._saved_bytes() if self.row.is_crowded else None,
            "fp8_weight_bytes": self._fp8_weight_bytes() if self.route.rivals else None,
            "compile_seconds": self.compile_seconds if self.route.backend else None,
        }

    def _saved_bytes(self) -> int | None:
        before = torch.cuda.memory_allocated()
        loss = self.workload.forward_pass()
        saved = torch.cuda.memory_allocated() - before
        loss.backward()
        self._rest()
        return saved or None

    def _fp8_weight_bytes(self) -> int | None:
        if not self.route.recipe:
            return None
        model = self.workload.model
        layers = map(model.get_submodule, torch_cutlass.conversion_report(model).names("fp8"))
        return sum(x.numel() for layer in layers for x in layer.parameters() if x.dim() > 1)

    @cached_property
    def workload(self) -> Workload | InTrainer:
        model = forward = build(self.row, self.device)
        is_in_trainer = self.row.work in TRAINERS
        if is_in_trainer and self.route == LIGER:  # The trainer applies it.
            return InTrainer(self.row, model, uses_liger=True)
        self.route.change(model, self.route.recipe, self._replace_all)
        if is_in_trainer:
            return InTrainer(self.row, model, uses_liger=False)
        if self.route.backend:
            compile = compiled_by_layer if self.route.by_layer else torch.compile
            forward = compile(model, backend=self._compile, fullgraph=True, dynamic=False)
        return WORKLOADS[self.row.work](self.row, model, forward, self.seed)

    @cached_property
    def _replace_all(self) -> bool:
        """A GPU gets the defaults, as users do.

        They would leave nothing of ours to a dry run, or where our kernels have never run.
        """
        return self.device.type == "cpu" or not has_run(identify(self.device.index))

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        outputs = [node.meta["example_value"] for node in graph.graph.output_node().args[0]]
        layouts = [(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in outputs]
        ours = {"options": {"cutlass.replace_all": self._replace_all}} if self.route.rivals else {}
        compiled = torch._dynamo.lookup_backend(self.route.backend)(graph, inputs, **ours)

        def run(*arguments: Any) -> Any:
            if not self.is_rehearsal:
                return compiled(*arguments)
            # The next graph is compiled for these, so they are laid out as the real ones are.
            return [
                torch.empty_strided(shape, strides, dtype=dtype, device=device, requires_grad=grad)
                for shape, strides, dtype, device, grad in layouts
            ]

        return run

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        start = perf_counter()
        yield
        self.compile_seconds += perf_counter() - start

    def _compiler_takes_turns(self) -> Any:
        """Inductor times kernels to pad and to tune them. Waiting to do so is not compile time."""
        benchmark = benchmarker.benchmark_gpu

        def in_turn(*args: Any, **kwargs: Any) -> Any:
            start = perf_counter()
            with FileLock(self.timing_lock):
                self.compile_seconds -= perf_counter() - start
                return benchmark(*args, **kwargs)

        return patch.object(benchmarker, "benchmark_gpu", in_turn)

    def _synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()
