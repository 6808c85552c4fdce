"""The benchmark's command line."""

import json
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from random import SystemRandom
from time import monotonic

import torch

import torch_cutlass
from torch_cutlass.catalog.spec import FAMILIES
from torch_cutlass.cli.parsing.console import (
    CommandError,
    Parser,
    current_gpu,
    positive_integer,
    run_command,
    whole_number,
)
from torch_cutlass.runtime import verification
from torch_cutlass.runtime.devices import has_run, identify
from torch_cutlass.testing.timing import ROUNDS

from .measure import measure_suite
from .models import SUITE as MODELS
from .models import measure_models
from .overheads import OVERHEADS
from .results import Report, Result, format_row, format_summary, heading
from .rows import ROWS, Row
from .suites import FRESH, GROUPS, SHAPES_FILE, SUITES, suite_shapes

# The overheads come first: the suites' hundreds of weights use up the time allowed for sweeps.
NAMES = [*OVERHEADS, *SUITES]
SEEDS = 1_000_000
# Writing a report of hundreds of cases takes nearly as long as timing one.
SAVE_SECONDS = 1
CHOICES = (
    f"{', '.join(NAMES)}; "
    f"the groups {', '.join(GROUPS)}, and all, which leaves out fresh; "
    f"and, with transformers, {MODELS} or some of {', '.join(ROWS)}"
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="bench", description="Time torch_cutlass beside PyTorch.")
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=CHOICES)
    add("--family", choices=FAMILIES, help="use only this family's kernels")
    add("--batch-invariant", action="store_true", help="use only batch-invariant plans")
    add("--json", type=Path, metavar="FILE", help="write the results; with no SUITE, read them")
    add("--plot", type=Path, metavar="FILE", help="draw the speed-up of each shape")
    add(
        "--shapes",
        type=Path,
        default=SHAPES_FILE,
        metavar="FILE",
        help="JSON in the form of bench/shapes.json, or text with `M N K` on each line",
    )
    add("--rounds", type=positive_integer, default=ROUNDS, help="samples behind each median")
    add("--seed", type=whole_number, help="repeat the draw of shapes and lengths that printed it")
    add("--count", type=whole_number, metavar="N", help="draw at most N shapes for each suite")
    return run_command(parser, argv, _run)


def _run(arguments: Namespace) -> int:
    if arguments.suites:
        report = _measure(arguments)
    elif arguments.json:
        report = Report.read(arguments.json)
        print(report.table())
    else:
        raise CommandError(f"name a suite ({CHOICES}), or saved results with --json")
    if arguments.plot:
        from .plot import draw

        draw(report, arguments.plot)
    return 1 if any(result.fault for result in report.results) else 0


def _selection(words: Sequence[str]) -> tuple[list[str], dict[str, Row]]:
    """The suites to run, and the rows of the suite of whole models."""
    meanings = {"all": [name for name in NAMES if name not in FRESH]} | GROUPS
    meanings |= {row: [MODELS] for row in ROWS}
    if unknown := [word for word in words if word not in {*NAMES, MODELS, *meanings}]:
        raise CommandError(f"the suites are {CHOICES}, not {', '.join(unknown)}")
    names = dict.fromkeys(name for word in words for name in meanings.get(word, [word]))
    return list(names), {name: row for name, row in ROWS.items() if {name, MODELS} & set(words)}


def _verified(device: torch.device) -> dict[str, str]:
    """Where our kernels have never run, this decides which of them the default dispatch times."""
    if device.type != "cuda" or has_run(gpu := identify(device.index)):
        return {}
    results = list(verification.results_for(torch_cutlass.kernels(), gpu).values())
    return {"verified": f"{results.count(True)} of {len(results)}"}


@contextmanager
def _saving(report: Report, path: Path | None) -> Iterator[Callable[[], None]]:
    """Saves as the run goes and when it ends, so that one cut short keeps what it has."""
    due = 0.0

    def save(at_once: bool = False) -> None:
        nonlocal due
        if path and report.results and (at_once or monotonic() >= due):
            path.write_text(json.dumps(report.to_json(), indent=1) + "\n")
            due = monotonic() + SAVE_SECONDS

    try:
        yield save
    finally:
        save(at_once=True)


def _measure(arguments: Namespace) -> Report:
    names, rows = _selection(arguments.suites)
    seed = SystemRandom().randrange(SEEDS) if arguments.seed is None else arguments.seed
    shapes = {
        name: suite_shapes(name, arguments.shapes, seed, arguments.count)
        for name in names
        if name in SUITES
    }
    varying = {name: row for name, row in rows.items() if row.shortest}
    for name, row in varying.items():
        if arguments.rounds > (most := len(row.timed_lengths(seed)) // row.steps):
            raise CommandError(f"{name} has new lengths for at most {most} rounds")
    for path in filter(None, (arguments.json, arguments.plot)):
        path.parent.mkdir(parents=True, exist_ok=True)
    device = current_gpu("the benchmark")
    options = {"family": arguments.family, "batch_invariant": arguments.batch_invariant}
    versions = {
        "torch_cutlass": torch_cutlass.__version__,
        "torch": str(torch.__version__),
        "cuda": str(torch.version.cuda),
    }
    settings = {**options, "rounds": arguments.rounds, **_verified(device)}
    if varying or FRESH.keys() & names:
        settings |= {"seed": seed, "count": arguments.count}
    report = Report(torch.cuda.get_device_name(device), versions, settings, [])
    print(report.title())
    torch.manual_seed(0)
    with torch_cutlass.options(**options), _saving(report, arguments.json) as save:
        for name in names:
            print(heading(name))
            results: list[Result] = []
            if name in SUITES:
                measured = measure_suite(name, shapes[name], device, arguments.rounds)
            elif name == MODELS:
                measured = measure_models(rows, device, arguments.rounds, options, seed)
            else:
                measured = OVERHEADS[name](device, arguments.rounds)
            for result in measured:
                print(format_row(result), flush=True)
                results.append(result)
                report.results.append(result)
                save()
            print(format_summary(results))
    return report
