"""Checks a case, then times it."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from torch_cutlass.runtime.dispatch import record_plans
from torch_cutlass.testing.operands import tf32_allowed
from torch_cutlass.testing.timing import TURN_SECONDS, Contender, Timer

from .cases import Case
from .results import Result
from .suites import SUITES

# How far two right results can lie apart, over the largest element. In bf16 that is two units in
# the last place; in the wider types, the rounding of long sums in different orders decides.
AGREEMENT = {"bf16": 2**-6, "tf32": 2**-9, "f32": 2**-15, "f64": 2**-44, "s8": 0}
# Sums that stay in the tensor cores lose bits at each step, and e5m2 keeps only three of a value.
AGREEMENT |= {"fast_accum": 2**-4, "rounded to fp8": 2**-3, "exact": 0}
# A draw has hundreds of shapes, whose errors average out.
DRAWN_TURN_SECONDS = 0.003


def measure_suite(
    name: str, shapes: Sequence[tuple[int, ...]], device: torch.device, rounds: int
) -> Iterator[Result]:
    suite = SUITES[name]
    turn_seconds = DRAWN_TURN_SECONDS if suite.draw else TURN_SECONDS
    # A failure costs one case, or one shape. A crash ends the run, at the next line that uses CUDA.
    for index, sizes in enumerate(shapes):
        shape = "x".join(map(str, sizes))
        try:
            cases = suite.cases(*sizes, device)
            for case in islice(cases, index % suite.one_in, None, suite.one_in):
                label = f"{shape} {case.label}"
                try:
                    result = measure(name, label, case, rounds, turn_seconds)
                except Exception as error:
                    result = Result(name, label, fault=str(error) or repr(error))
                yield result
                # A dead graph's memory serves no later graph until it has gone back to the driver.
                torch.cuda.empty_cache()
        except Exception as error:
            yield Result(name, shape, fault=str(error) or repr(error))
            torch.cuda.empty_cache()


def measure(suite: str, label: str, case: Case, rounds: int, turn_seconds: float) -> Result:
    if case.refusal:
        return Result(suite, label, refusal=case.refusal)
    with tf32_allowed(case.dtype == "tf32"):
        with record_plans() as records:
            fault = disagreement(case)
        kernels = tuple(dict.fromkeys(r.plan.kernel for r in records if r.plan.kernel))
        if fault:
            return Result(suite, label, kernels=kernels, fault=fault)
        peaks = {}
        if case.compares_memory:
            sides = {"peak_bytes": case.ours, "torch_peak_bytes": case.theirs}
            peaks = {field: peak_bytes(side, case.operands) for field, side in sides.items()}
        timer = Timer(case.operands)
        their_timer = Timer(case.their_operands) if case.their_operands else timer
        graphs = [timer.capture(case.ours), their_timer.capture(case.theirs)]
        ours, theirs = timer.seconds_per_call(graphs, rounds, turn_seconds)
    return Result(suite, label, ours, theirs, case.flops, kernels, **peaks)


def peak_bytes(contender: Contender, operands: Sequence[Tensor]) -> int | None:
    """Of a call that is not the first, with its operands and its results."""
    device = operands[0].device
    if device.type != "cuda":
        return None
    unrelated = torch.cuda.memory_allocated(device) - sum(tensor.nbytes for tensor in operands)
    torch.cuda.reset_peak_memory_stats(device)
    contender(*operands)
    return torch.cuda.max_memory_allocated(device) - unrelated


def disagreement(case: Case) -> str | None:
    outputs = case.ours(*case.operands), case.expected()
    ours, theirs = ([output] if isinstance(output, Tensor) else output for output in outputs)
    for index, (got, wanted) in enumerate(zip(ours, theirs, strict=True)):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return f"output {index} is {got.dtype} {list(got.shape)}, unlike PyTorch's"
        if got.itemsize == 1:
            got, wanted = got.float(), wanted.float()
        difference, largest = ((got - wanted).abs_().max().item(), wanted.abs().max().item())
        if not difference <= AGREEMENT[case.dtype] * largest:
            return (
                f"output {index} is {difference:.3g} off PyTorch's, whose largest is {largest:.3g}"
            )
    return None
