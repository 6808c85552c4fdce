"""Compares every op's values and gradients with references in FP64, on random cases.

It ends with 0 if all cases ran and agreed, 1 after a mismatch, and 2 if it could not run them all.
"""

import argparse
import ctypes
import json
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.fx.experimental.symbolic_shapes  # Autograd imports it, which is slow in each child.

from .campaign import Campaign, forked
from .report import details, summary

PR_SET_PDEATHSIG = 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    add = parser.add_argument
    add(
        "--device",
        choices=("cpu", "emulated", "cuda"),
        default="cpu",
        help="`emulated` runs the real planner and launcher with the tests' emulator for an H200",
    )
    add("--seed", type=int, default=0)
    add("--cases", type=int, default=1000, help="distinct ones, beside those that are refused")
    add("--ops", nargs="+", default=[], metavar="OP", help="only these")
    add("--jobs", type=int, default=1, help="child processes")
    add("--time-limit", type=float, default=600, metavar="SECONDS")
    add("--hang-limit", type=float, default=25, metavar="SECONDS", help="for one case")
    add("--shrink-limit", type=float, default=10, metavar="SECONDS", help="for one finding")
    add("--output", type=Path, metavar="FILE", help="gets the details, as JSON")
    add("--replay", nargs="+", metavar="CASE", help="runs just these, and judges the last")
    return parser


def _serve(arguments: argparse.Namespace, pipe: Connection) -> None:
    from .worker import serve  # Only here, so that the parent loads no kernels.

    # The child has a copy of the parent's end of the pipe, and so would never see it close.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    with suppress(KeyboardInterrupt):
        serve(pipe, arguments.device, arguments.seed, arguments.ops)


def main(words: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(words)
    torch.set_num_threads(1)
    serve = partial(_serve, arguments)
    children = [forked(serve, arguments.hang_limit) for _ in range(max(1, arguments.jobs))]
    wanted = 1 if arguments.replay else arguments.cases
    campaign = Campaign(wanted, arguments.time_limit, arguments.shrink_limit)
    try:
        if arguments.replay:
            campaign.replay(children[0], arguments.replay)
        else:
            campaign.fuzz(children)
    except KeyboardInterrupt:
        pass
    if campaign.errors:
        print(f"{len(campaign.errors)} children gave up:\n{campaign.errors[0]}", file=sys.stderr)

    facts = campaign, arguments.device, arguments.seed
    if arguments.replay:
        for text in (*campaign.refusals, *(x.first.traceback for x in campaign.findings.values())):
            print(text)
    print(summary(*facts), flush=True)
    if arguments.output:
        arguments.output.write_text(json.dumps(details(*facts), indent=1))
    return 1 if campaign.findings else 2 * (campaign.cases.total() < wanted)
