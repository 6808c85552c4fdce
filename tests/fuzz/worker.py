"""A child's side of the pipe."""

from collections.abc import Sequence
from multiprocessing.connection import Connection

from torch_cutlass.runtime.settings import forget_plans

from .draws import RUN, Draw, parsed
from .ops import OPS, Cases
from .targets import open_target
from .trials import Trials


def serve(pipe: Connection, device: str, seed: int, ops: Sequence[str]) -> None:
    """A request is a random case's index, or the texts of cases to run from an empty plan cache.

    The text of each case goes out before it runs, and then the outcome of the last.
    """
    target = open_target(device)
    cases = Cases(seed, ops, target.kernels)
    pipe.send({"ops": list(ops or OPS), "kernels": [spec.name for spec in target.kernels]})
    with Trials(target) as trials:
        _answer(pipe, cases, trials)


def _answer(pipe: Connection, cases: Cases, trials: Trials) -> None:
    last = None
    while True:
        request = pipe.recv()
        if isinstance(request, int):
            if last and request % RUN == RUN - 1:
                op, draw = last[0], cases.varied(request, last[1])
            else:
                op, draw = cases.fresh(request)
            outcome, last = trials.run(op, draw, pipe.send), (op, draw.taken)
        else:
            forget_plans()
            for op, choices in map(parsed, request):
                outcome = trials.run(op, Draw(choices), pipe.send)
        pipe.send(outcome)
