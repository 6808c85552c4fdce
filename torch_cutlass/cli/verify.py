"""Run every built kernel on this GPU against an exact reference."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from ..catalog.epilogues import OPERATIONS
from ..catalog.manifest import Manifest
from ..catalog.spec import KernelSpec
from ..planner.support import runs_on
from ..runtime import tuning
from ..runtime.devices import describe
from ..runtime.options import options
from ..runtime.packs import kernels
from .choices import choices_of
from .console import CommandError, counted, current_gpu, positive_integer
from .grouped_trials import grouped_trials_of
from .narrow_trials import narrow_trials_of
from .operands import randomise, tf32_allowed
from .selection import add_filters, selected_ops
from .trials import Trial, expected, operands, poison, trials_of


def add_arguments(parser: ArgumentParser) -> None:
    add_filters(parser)
    parser.add_argument(
        "--repeat",
        type=positive_integer,
        default=1,
        metavar="N",
        help="also require the same bits from N runs on random data",
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="name the kernels that pass")


def run(arguments: Namespace) -> int:
    device = current_gpu("verify")
    gpu = describe(device.index)
    wanted = Manifest(
        ops=selected_ops(arguments), include=arguments.include, exclude=arguments.exclude
    )
    specs = [spec for spec in kernels() if runs_on(spec.arch, gpu) and wanted.selects(spec)]
    if not specs:
        raise CommandError(
            f"no built kernel for {gpu.name} is selected; `torch-cutlass info` shows what is built"
        )
    failed = 0
    for spec, faults in verify(specs, device, arguments.repeat):
        failed += bool(faults)
        if faults or arguments.verbose:
            print(f"{'FAILED' if faults else 'ok'} {spec.name}", *faults, sep="\n  ", flush=True)
    print(f"{gpu.name}: {counted(len(specs) - failed, 'kernel')} passed, {failed} failed")
    return 1 if failed else 0


def verify(
    specs: Sequence[KernelSpec], device: torch.device, repeat: int = 1
) -> Iterator[tuple[KernelSpec, list[str]]]:
    """Each kernel, and what it got wrong."""
    for _, group in groupby(sorted(specs, key=_kind), key=_kind):
        alike = list(group)
        cases = list(_cases(alike[0], device, repeat))
        for spec in alike:
            with options(kernel=spec.name), tf32_allowed(spec.dtype_a == "tf32"), torch.no_grad():
                try:
                    faults = _faults(cases)
                except RuntimeError as error:
                    _check_context(spec, device)
                    faults = [str(error)]
            yield spec, faults


def _check_context(spec: KernelSpec, device: torch.device) -> None:
    """After a crash every later kernel would fail too, and take the blame."""
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError as error:
        raise CommandError(f"{spec.name} crashed: {str(error).splitlines()[0]}") from error


def _kind(spec: KernelSpec) -> tuple[object, ...]:
    """Kernels of one kind share their trials and operands."""
    types = (spec.dtype_a, spec.dtype_b, spec.dtype_out, spec.layout, spec.operand_alignment)
    scaling = (spec.scale_block or (), spec.fast_accum)
    return spec.family, spec.op, spec.schedule == "decode", spec.gathers, *types, *scaling


class _Case:
    """A trial with its tensors on the device."""

    def __init__(
        self, trial: Trial, make: Callable[[], dict[str, Tensor]], exact: list[Tensor], repeat: int
    ) -> None:
        self.trial, self.repeat = trial, repeat
        self.integers, self.expected = make(), exact
        # Sums of integers come out the same in any order, so they cannot show a varying one.
        self.noise = make() if repeat > 1 else {}
        for tensor in filter(Tensor.is_floating_point, self.noise.values()):
            randomise(tensor)

    def count_faults(self) -> Tensor:
        """Under every schedule that the planner could choose for the forced kernel."""
        key, choices = choices_of(partial(self.trial, self.integers))
        counts = []
        for choice in choices:
            with tuning.applied({key: choice}):
                counts.append(self._count_once())
        return torch.stack(counts).sum(0)

    def _count_once(self) -> Tensor:
        """The elements that are wrong, and those that change between runs."""
        wrong = self._differences(self.integers, self.expected)
        changed = torch.zeros_like(wrong)
        if self.repeat > 1:
            first = self.trial(self.noise)
            for _ in range(self.repeat - 1):
                changed += self._differences(self.noise, first)
        return torch.stack([wrong, changed])

    def _differences(self, tensors: dict[str, Tensor], wanted: Sequence[Tensor]) -> Tensor:
        results = self.trial(tensors)
        counts = [torch.count_nonzero(r != w) for r, w in zip(results, wanted, strict=True)]
        # The allocator hands this memory to the next run, which must not find its answer there.
        for result in results:
            poison(result)
        return sum(counts[1:], counts[0])


def _cases(spec: KernelSpec, device: torch.device, repeat: int) -> Iterator[_Case]:
    if spec.ragged or OPERATIONS[spec.op].is_quantized:
        for each in grouped_trials_of(spec) if spec.ragged else narrow_trials_of(spec):
            make = partial(each.operands, spec, device)
            yield _Case(each, make, each.expected(spec, device), repeat)
        return
    for trial in trials_of(spec):
        make = partial(operands, trial, spec, device)
        yield _Case(trial, make, expected(trial, spec, device), repeat)


def _faults(cases: Sequence[_Case]) -> list[str]:
    counts = torch.stack([case.count_faults() for case in cases]).tolist()
    return [
        f"{case.trial}: {counted(count, 'element')} {what}"
        for case, pair in zip(cases, counts, strict=True)
        for count, what in zip(pair, ("wrong", "changed between runs"), strict=True)
        if count
    ]
