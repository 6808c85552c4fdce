"""The three actions of `python -m bench.costs`."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from statistics import mean, median

import torch

from torch_cutlass.cli.parsing.console import Parser, current_gpu, positive_integer, run_command

from . import samples
from .fitting import fitted
from .problems import PLAIN_KINDS, QUANTIZED_KINDS, random_calls


def measure(arguments: Namespace) -> int:
    kinds = QUANTIZED_KINDS if arguments.quantized else PLAIN_KINDS
    calls = random_calls(arguments.seed, kinds, current_gpu("measuring"))
    with arguments.files[0].open("a") as file:
        for call in islice(calls, arguments.shapes):
            print(samples.measure(call, arguments.candidates).to_json(), file=file, flush=True)
            torch.cuda.empty_cache()
    return 0


def check(arguments: Namespace) -> int:
    """Of the picks that the planner made when the samples were measured."""
    losses = [sample.slowdown - 1 for sample in samples.read_samples(arguments.files)]
    print(
        f"On {len(losses)} shapes the pick is slower than the best by {mean(losses):.1%} on "
        f"average, {median(losses):.1%} in the median and {max(losses):.1%} at worst."
    )
    return 0


def fit(arguments: Namespace) -> int:
    for name, costs in fitted(samples.read_samples(arguments.files), arguments.quantized).items():
        print(f"{name} = {type(costs).__name__}(")
        for field, value in asdict(costs).items():
            print(f"    {field}={value:g},")
        print(")")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    actions = {"measure": measure, "fit": fit, "check": check}
    parser = Parser(prog="bench.costs", description="Measure, fit and check the cost model.")
    parser.add_argument("action", choices=actions)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="samples, one a line")
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes")
    parser.add_argument("--shapes", type=positive_integer, default=200)
    parser.add_argument("--candidates", type=positive_integer, default=24, help="for each shape")
    parser.add_argument("--quantized", "--narrow", action="store_true", help="FP8, int8 and int4")
    return run_command(parser, argv, lambda arguments: actions[arguments.action](arguments))
