"""The `torch-cutlass` command. Each subcommand is a module with `add_arguments` and `run`."""

from collections.abc import Sequence

from .. import __version__
from . import build, generate, info, listing, tune, verify
from .parsing.console import Parser, run_command

SUBCOMMANDS = {
    "info": info,
    "list": listing,
    "generate": generate,
    "build": build,
    "verify": verify,
    "tune": tune,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="torch-cutlass", description="Build, inspect and tune GEMM kernels.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in SUBCOMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
    return run_command(parser, argv, lambda given: SUBCOMMANDS[given.command].run(given))
