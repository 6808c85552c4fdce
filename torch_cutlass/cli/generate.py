"""Write the C++ sources of the selected kernels."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..codegen import emit
from ..codegen.toolchain import CSRC
from .console import counted
from .selection import add_selection, selected_specs

REGISTRY_FILE = "registry.cpp"


def add_arguments(parser: ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("build", "generated"),
        metavar="FOLDER",
        help="where to write (default: %(default)s)",
    )


def run(arguments: Namespace) -> int:
    specs = list(selected_specs(arguments))
    instances = [spec for spec in specs if spec.family == "cutlass"]
    folder: Path = arguments.output
    folder.mkdir(parents=True, exist_ok=True)
    for spec in instances:
        (folder / f"{spec.name}.cu").write_text(emit.cutlass_source([spec]))
    (folder / REGISTRY_FILE).write_text(emit.registry_source(specs))
    print(f"Wrote {counted(len(instances), 'CUTLASS instance')} and {REGISTRY_FILE} to {folder}.")
    print(f"They include headers from {CSRC}.")
    if exported := len(specs) - len(instances):
        print(f"The registry also enters {counted(exported, 'DSL kernel')}, which `build` exports.")
    return 0
