"""Time the candidates for your problems, and store the winners for this GPU model."""

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from ..catalog.spec import FAMILIES
from ..planner.planning import Config
from ..runtime import tuning
from ..runtime.devices import describe
from ..runtime.options import options
from ..runtime.user_files import place
from ..testing.choices import choices_of
from ..testing.timing import ROUNDS, TURN_SECONDS, Graph, Timer
from .parsing.console import CommandError, counted, current_gpu, positive_integer, whole_number
from .shapes import read_shapes
from .tuning.workloads import Workload, from_calls, from_shapes, record_script

# A short heat among all the candidates, then a full race of the fastest and the planner's pick.
HEAT, FINAL = (3, 0.001), (ROUNDS, TURN_SECONDS)
FINALISTS = 4
# A smaller gain over the planner's pick may be noise.
LEAST_GAIN = 1.01
OPTIONS = ("family", "batch_invariant", "sm_margin")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="*",
        metavar="FILE",
        help="with `M N K [dtype] [layout]` on each line; bf16 and rc (x @ w.T) by default",
    )
    add("--script", type=Path, help="tune the calls of this script; its arguments follow `--`")
    add(
        "--candidates",
        type=positive_integer,
        default=48,
        metavar="N",
        help="time the N best by the planner's estimate (default: %(default)s)",
    )
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the tuning file to add to (default: TORCH_CUTLASS_TUNING, else in the user's cache)",
    )
    group = parser.add_argument_group("winners hold only under the options that they won under")
    group.add_argument("--family", choices=FAMILIES)
    group.add_argument("--batch-invariant", action="store_true", default=None)
    group.add_argument("--sm-margin", type=whole_number, metavar="SMS")


def run(arguments: Namespace) -> int:
    if not (arguments.script or arguments.inputs):
        raise CommandError("tune needs a file of shapes, or --script")
    files = [] if arguments.script else arguments.inputs
    shapes = list(dict.fromkeys(shape for file in files for shape in read_shapes(Path(file))))
    # A script may change the working folder, and the environment.
    path = (arguments.output or tuning.tuning_path()).absolute()
    # A damaged file is refused now, not after the timing.
    tuning.STORE.open(path)
    device = current_gpu("tune")
    gpu = describe(device.index)
    given = {name: value for name in OPTIONS if (value := getattr(arguments, name)) is not None}
    with options(**given):
        if arguments.script:
            # Shows that a file named beside it is taken for its argument, not for shapes.
            print(f"Running {shlex.join([str(arguments.script), *arguments.inputs])}", flush=True)
            workloads = from_calls(record_script(arguments.script, arguments.inputs), device)
        else:
            workloads = from_shapes(shapes, device)
        tuned = 0
        for workload in workloads:
            with workload.settings():
                winner = race(workload, arguments.candidates)
            earlier = tuning.stored_choices(path, gpu.name).get(winner.key)
            # After each problem, so that a run cut short keeps what it has.
            tuning.save(gpu.name, {winner.key: winner.choice}, path)
            print(winner, flush=True)
            if earlier and earlier.kernel != winner.choice.kernel:
                print(f"  in place of the stored {earlier.kernel}", flush=True)
            tuned += 1
            torch.cuda.empty_cache()
    print(f"Stored {counted(tuned, 'winner')} for {gpu.name} in {place(path)}.")
    if path.resolve() != tuning.tuning_path().resolve():
        print(f"Set TORCH_CUTLASS_TUNING={shlex.quote(str(path))} to use them.")
    return 0


@dataclass(frozen=True)
class Winner:
    key: str
    choice: Config
    seconds: float
    untuned_seconds: float

    def __str__(self) -> str:
        return (
            f"{self.key}\n  {self.untuned_seconds * 1e6:.1f} us -> {self.seconds * 1e6:.1f} us "
            f"({self.untuned_seconds / self.seconds:.3f}x)  {self.choice.kernel}"
        )


def capture_candidates(
    workload: Workload, timer: Timer, most: int
) -> tuple[str, dict[Config, Graph]]:
    """The workload's tuning key, and a graph of each candidate, the planner's pick first."""
    key, choices = choices_of(partial(workload, *workload.operands))
    graphs = {}
    for choice in islice(choices, most):
        with tuning.applied({key: choice}):
            graphs[choice] = timer.capture(workload)
    return key, graphs


def heat_and_final(
    timer: Timer,
    graphs: Mapping[Config, Graph],
    finalists: int,
    heat: tuple[int, float],
    final: tuple[int, float],
) -> tuple[dict[Config, float], dict[Config, float]]:
    """Times all the graphs, then the first again beside the fastest few of the others.

    `heat` and `final` each give the rounds, and the seconds of a turn.
    """

    def seconds(choices: Sequence[Config], settings: tuple[int, float]) -> dict[Config, float]:
        times = timer.seconds_per_call([graphs[choice] for choice in choices], *settings)
        return dict(zip(choices, times, strict=True))

    first, *others = graphs
    rough = seconds([first, *others], heat)
    return rough, seconds([first, *sorted(others, key=rough.__getitem__)[:finalists]], final)


def race(workload: Workload, most: int) -> Winner:
    timer = Timer(workload.operands)
    key, graphs = capture_candidates(workload, timer, most)
    _, seconds = heat_and_final(timer, graphs, FINALISTS, HEAT, FINAL)
    untuned, best = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
    if seconds[untuned] < LEAST_GAIN * seconds[best]:
        best = untuned
    return Winner(key, best, seconds[best], seconds[untuned])
