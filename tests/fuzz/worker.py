"""A child's side of the pipe."""

from collections.abc import Sequence
from multiprocessing.connection import Connection

from torch_cutlass.runtime.settings import forget_plans
from torch_cutlass.testing.pool import Step

from .draws import RUN, Draw, is_token_run, parsed
from .ops import OPS, Cases
from .runner import Runner
from .targets import open_target


def serve(pipe: Connection, device: str, seed: int, ops: Sequence[str]) -> None:
    """The text of each case goes out before it runs. Given texts run from an empty plan cache."""

    def announce(case: str) -> None:
        pipe.send(Step(case))

    target = open_target(device)
    cases, last = Cases(seed, ops, target.kernels), None
    with Runner(target) as runner:
        while True:
            if (request := pipe.recv()) is None:
                pipe.send({"ops": list(ops or OPS), "kernels": [x.name for x in target.kernels]})
                continue
            announce(f"case {request}")
            if isinstance(request, int):
                if last and request % RUN >= (1 if is_token_run(request) else RUN - 1):
                    op, draw = last[0], cases.varied(request, last[1])
                else:
                    op, draw = cases.fresh(request)
                outcome, last = runner.run(op, draw, announce), (op, draw.taken)
            else:
                forget_plans()
                for op, choices in map(parsed, request):
                    outcome = runner.run(op, Draw(choices), announce)
            pipe.send(outcome)
