"""Print the names of the catalog's kernels."""

import json
from argparse import ArgumentParser, Namespace

from .parsing.selection import add_selection, selected_specs


def add_arguments(parser: ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")


def run(arguments: Namespace) -> int:
    for spec in selected_specs(arguments):
        print(json.dumps(spec.to_json()) if arguments.json else spec.name)
    return 0
