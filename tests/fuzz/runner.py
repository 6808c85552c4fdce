"""Runs one case, and judges it. On a GPU that takes one copy each way and one wait."""

import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

import torch_cutlass
from torch_cutlass.catalog.microscaling import FIRST_ARCH
from torch_cutlass.planner import problem as planned
from torch_cutlass.planner.gemm.support import rounds_early
from torch_cutlass.runtime.dispatch import PlannedCall, record_plans
from torch_cutlass.runtime.settings import forget_plans

from .bounds import Expected
from .draws import Draw, written
from .fences import FENCE_BYTES, fenced_allocations, poison_free_memory
from .layouts import POISON, plain_bits
from .ops import OPS
from .outcomes import FAILED, PASSED, REFUSED, Outcome
from .problems import GRAD, Builder, Problem
from .targets import Target

PASSES = ("forward", "backward", "both")


@dataclass(frozen=True)
class Settings:
    tf32: bool
    family: str | None = None
    batch_invariant: bool = False
    sm_margin: int = 0
    kernel: str | None = None
    # The pass that runs under `kernel`.
    forces: str = PASSES[0]

    @contextmanager
    def applied(self, stage: str) -> Iterator[None]:
        kernel = self.kernel if self.forces in (stage, "both") else None
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if self.tf32 else "ieee"
        try:
            with torch_cutlass.options(self.family, kernel, self.batch_invariant, self.sm_margin):
                yield
        finally:
            matmul.fp32_precision = before

    def excuses(self, op: str, message: str) -> bool:
        """Whether the docs allow this error under these options."""
        excuses = {
            "cannot run": self.kernel and f"kernel {self.kernel} " in message,
            "leave the family option unset": self.family,
            "relax those": self.sm_margin or self.batch_invariant,
            # The sparse pack has only some of the types.
            "--level 0 --include": op == "sparse_gemm",
            "round float32 to TF32": op == "sparse_gemm" and not self.tf32,
        }
        return any(words in message and applies for words, applies in excuses.items())


def _draw_settings(draw: Draw, target: Target) -> Settings:
    tf32 = draw.flag("tf32", 0.3)
    if target.gpu is None:
        return Settings(tf32)
    kernel = draw.text("kernel", "") or None
    # With few SMs left, a small problem takes several waves.
    margins = (1, 16, *(target.gpu.sms - left for left in (32, 16, 9, 8, 8, 4, 4, 3, 2, 1)))
    return Settings(
        tf32,
        None if kernel else draw.pick("family", (None, "dsl", "cutlass", "cutlass"), 0.12),
        draw.flag("batch_invariant", 0.1),
        draw.pick("sm_margin", (0, *(each for each in margins if each > 0)), 0.3),
        kernel,
        draw.pick("forces", PASSES, 0) if kernel else PASSES[0],
    )


class Arena:
    """All the operands in one block of poison, on the host and on the device."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self._operands = problem.operands
        ends = list(accumulate((x.layout.nbytes for x in self._operands.values()), initial=0))
        self._slices = dict(zip(self._operands, map(slice, ends, ends[1:]), strict=False))
        self._before = torch.empty(ends[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._before.fill_(POISON)
        for name, operand in self._operands.items():
            values = operand.values
            if operand.unread is not None:
                values = values.masked_fill(operand.unread, torch.nan)
            operand.layout.write(self._before[self._slices[name]], values)
        self.block = self._before.to(device, non_blocking=True, copy=True)

    def tensors(self) -> dict[str, Tensor]:
        return {
            name: operand.layout.view(self.block[self._slices[name]]).detach()
            for name, operand in self._operands.items()
        }

    def changed(self, after: Tensor, written: str | None) -> str | None:
        """The first operand that differs, or whose surroundings do, but for what may be written."""
        if written:
            layout, place = self._operands[written].layout, self._slices[written]
            plain_bits(layout.stored(self._before[place])).copy_(
                plain_bits(layout.stored(after[place]))
            )
        for name, place in self._slices.items():
            if not torch.equal(*(x[place].view(torch.int64) for x in (after, self._before))):
                return name
        return None


class Runner:
    def __init__(self, target: Target) -> None:
        self._target = target
        # One for all cases, since opening it empties the cache of plans.
        self._recording = record_plans()

    def __enter__(self) -> "Runner":
        self._plans = self._recording.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._recording.__exit__(None, None, None)

    def run(self, op: str, draw: Draw, announce: Callable[[str], None]) -> Outcome:
        """`announce` gets the case's text before the op can crash."""
        gpu = self._target.gpu
        self._plans.clear()
        settings = None
        try:
            settings = _draw_settings(draw, self._target)
            builder = Builder(draw, settings.tf32, not gpu, not gpu or gpu.arch >= FIRST_ARCH)
            problem = OPS[op].build(builder)
            announce(case := written(op, draw.unusual))
            outcome = self._judge(case, problem, settings)
        except Exception as error:
            outcome = self._of_error(written(op, draw.unusual), error, settings)
        if any(map(_is_known_to_round_twice, self._plans)):
            forget_plans()  # A later case would run this plan unrecorded.
            if outcome.symptom.endswith("is wrong"):
                reason = "the forced kernel rounds before an addend"
                outcome = Outcome(outcome.case, REFUSED, reason)
        kernels = dict.fromkeys(each.plan.kernel for each in self._plans if each.plan.kernel)
        return replace(outcome, kernels=tuple(kernels))

    def _judge(self, case: str, problem: Problem, settings: Settings) -> Outcome:
        target = self._target
        poison_free_memory(target.device)
        arena = Arena(problem, target.device)
        with fenced_allocations(target.device) if target.has_fences else nullcontext([]) as bands:
            results = _results(problem, arena.tensors(), settings)
        fences = torch.cat(bands) if bands else arena.block[:0]
        fences, after, *copies = map(_to_host, (fences, arena.block, *results))
        expected = problem.expect()  # While the GPU works.
        target.synchronize()

        passed = Outcome(case, PASSED, gradients=len(problem.leaves), fences=len(bands) // 2)
        complaint = (
            _of_fences(fences)
            or _of_operands(arena.changed(after, problem.written))
            or _of_results(expected, results, copies)
        )
        if complaint:
            return replace(passed, status=FAILED, symptom=complaint[0], detail=complaint[1])
        return passed

    def _of_error(self, case: str, error: BaseException, settings: Settings | None) -> Outcome:
        error = self._target.take_failure() or error
        message = str(error).strip().partition("\n")[0]
        outcome = Outcome(case, REFUSED, _gist(message), message)
        try:
            self._target.synchronize()
        except RuntimeError as sticky:  # The first call that meets it varies, and its words do.
            outcome = replace(outcome, symptom=str(sticky).partition("\n")[0], is_fatal=True)
        if settings and settings.excuses(outcome.op, message) and not outcome.is_fatal:
            return outcome
        place = traceback.extract_tb(error.__traceback__)[-1]
        return replace(
            outcome,
            status=FAILED,
            symptom=outcome.symptom or place.line,
            detail=f"{type(error).__name__} in {Path(place.filename).name}: {message}",
            traceback="".join(traceback.format_exception(error)),
        )


def _is_known_to_round_twice(call: PlannedCall) -> bool:
    """The docs exempt this from the promises, and the planner never chooses it."""
    spec = call.plan.spec
    is_forced = isinstance(call.problem, planned.Problem) and spec and call.options.kernel
    return bool(is_forced and rounds_early(spec, call.problem))


def _results(problem: Problem, tensors: Mapping[str, Tensor], settings: Settings) -> list[Tensor]:
    leaves = [tensors[name].requires_grad_() for name in problem.leaves]
    with settings.applied("forward"):
        results = problem.call(**{name: x for name, x in tensors.items() if name != GRAD})
    results = [results] if isinstance(results, Tensor) else [*results]
    if leaves:
        with settings.applied("backward"):
            results += torch.autograd.grad(results[0], leaves, tensors[GRAD])
    return results


def _to_host(x: Tensor) -> Tensor:
    x = x.detach().resolve_conj().resolve_neg()
    return plain_bits(x).contiguous().to("cpu", non_blocking=True).view(x.dtype)


def _of_fences(fences: Tensor) -> tuple[str, str] | None:
    if fences.eq(POISON).all():
        return None
    places = fences.ne(POISON).nonzero()
    band, byte = divmod(int(places[0]), FENCE_BYTES)
    where = f"{byte} bytes past" if band % 2 else f"{FENCE_BYTES - byte} bytes before"
    detail = f"{len(places)} bytes, from {where} allocation {band // 2}"
    return "a write outside a result or a workspace", detail


def _of_operands(name: str | None) -> tuple[str, str] | None:
    return (f"a write in or round {name}", "memory differs after the call") if name else None


def _of_results(
    expected: Sequence[Expected], results: Sequence[Tensor], copies: Sequence[Tensor]
) -> tuple[str, str] | None:
    for wanted, result, copy in zip(expected, results, copies, strict=True):
        if complaint := wanted.complaint(copy):
            return f"{wanted.name} is wrong", f"it {complaint}"
        layout = wanted.memory_format
        if layout and result.numel() and not result.is_contiguous(memory_format=layout):
            return f"{wanted.name} has wrong strides", f"{result.stride()} is not {layout}"
    return None


def _gist(message: str) -> str:
    """Without what differs from case to case."""
    message = re.sub(r"(dsl|cutlass)_sm\d+_\w+", "K", re.sub(r"^[\w.]+: ", "", message))
    return re.sub(r"(?<!\w)-?\d[\dx.]*", "N", message)[:160]
