"""Puts kernels through their cases, in this process."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from ..catalog.spec import KernelSpec
from ..runtime import tuning
from ..runtime.options import options
from .cases import Case, cases_of
from .choices import choices_of
from .intervals import Interval
from .operands import poison, tf32_allowed

# Hears of each step, when the GPU has finished the one before.
Listener = Callable[[str], object]


class CrashError(RuntimeError):
    """A kernel has left this process unable to use the GPU."""

    def __init__(self, kernel: str, cause: str) -> None:
        super().__init__(f"{kernel} crashed: {cause}")
        self.cause = cause


def kind_of(spec: KernelSpec) -> tuple[object, ...]:
    """Kernels of one kind share their cases and operands."""
    types = (spec.dtype_a, spec.dtype_b, spec.dtype_out, spec.layout, spec.operand_alignment)
    scaling = (spec.scale_block or (), spec.scale_type or "", spec.fast_accum)
    shape = (
        spec.schedule if spec.is_memory_bound or spec.swaps_operands else "",
        spec.is_blackwell,
        spec.gathers,
        spec.no_source,
        spec.traits,
        spec.graph or "",
    )
    return spec.family, spec.op, *shape, *types, *scaling


def by_kind(specs: Sequence[KernelSpec]) -> list[list[KernelSpec]]:
    return [list(alike) for _, alike in groupby(sorted(specs, key=kind_of), key=kind_of)]


class Verifier:
    """For the kernels of one kind."""

    def __init__(self, spec: KernelSpec, device: torch.device, repeat: int) -> None:
        self.kind, self._device = kind_of(spec), device
        self._cases = [_Loaded(case, device, repeat) for case in cases_of(spec)]

    def faults(self, spec: KernelSpec, listener: Listener = lambda step: None) -> list[str]:
        """What the kernel got wrong."""
        with options(kernel=spec.name), tf32_allowed(spec.dtype_a == "tf32"), torch.no_grad():
            try:
                return [fault for each in self._cases for fault in each.faults(listener)]
            except RuntimeError as error:
                self._check_context(spec)
                return [str(error)]

    def _check_context(self, spec: KernelSpec) -> None:
        """After a crash every later kernel would fail too, and take the blame."""
        try:
            torch.get_device_module(self._device).synchronize(self._device)
        except RuntimeError as error:
            raise CrashError(spec.name, str(error).splitlines()[0]) from error


class _Loaded:
    """A case with its tensors on the device."""

    def __init__(self, case: Case, device: torch.device, repeat: int) -> None:
        self.case, self.repeat = case, repeat
        self.integers, self.expected = case.operands(device), case.expected(device)
        # Sums of integers come out the same in any order, so they cannot show a varying one.
        self.noise = case.operands(device) if repeat > 1 else {}
        case.randomise(self.noise)

    def faults(self, listener: Listener) -> list[str]:
        """Under every schedule that the planner could choose for the forced kernel."""
        listener(str(self.case))
        key, choices = choices_of(partial(self.case, self.integers))
        wrong = changed = 0
        for tuned in [{key: choice} for choice in choices] or [{}]:
            with tuning.applied(tuned):
                wrong += self._differences(self.integers, self.expected)
                first = [(x,) for x in self.case(self.noise)] if self.repeat > 1 else []
                for _ in range(self.repeat - 1):
                    changed += self._differences(self.noise, first)
                    listener(str(self.case))
            listener(str(self.case))
        return [
            f"{self.case}: {count} element{'s' * (count > 1)} {what}"
            for count, what in ((wrong, "wrong"), (changed, "changed between runs"))
            if count
        ]

    def _differences(self, tensors: dict[str, Tensor], wanted: Sequence[Interval]) -> int:
        results = self.case(tensors)
        counts = [
            _outside(x, *ends).count_nonzero() for x, ends in zip(results, wanted, strict=True)
        ]
        # The allocator hands this memory to the next run, which must not find its answer there.
        for result in results:
            poison(result)
        return sum(map(int, counts))


def _outside(*tensors: Tensor) -> Tensor:
    """Where a result is not in its interval."""
    # PyTorch does little arithmetic on FP8.
    x, low, *high = (x.float() if x.itemsize == 1 else x for x in tensors)
    if high:
        return ~((low <= x) & (x <= high[0]) | low.isnan() | high[0].isnan())
    return (x != low) & ~(x.isnan() & low.isnan())
