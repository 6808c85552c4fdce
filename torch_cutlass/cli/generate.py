"""Write the C++ sources of the selected kernels."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..codegen import emit
from ..codegen.cache import digest
from ..codegen.toolchain import CSRC
from ..runtime.user_files import place
from .parsing.console import CommandError, counted
from .parsing.selection import add_selection, selected_specs

REGISTRY_FILE = "registry.cpp"
_STAMP = "// From `torch-cutlass generate`, which replaces it while it has this hash: "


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
    parser.add_argument("--force", action="store_true", help="also replace files that were edited")


def run(arguments: Namespace) -> int:
    specs = list(selected_specs(arguments))
    instances = [spec for spec in specs if spec.family == "cutlass"]
    folder: Path = arguments.output
    sources = {folder / f"{spec.name}.cu": emit.cutlass_source([spec]) for spec in instances}
    sources[folder / REGISTRY_FILE] = emit.registry_source(instances)
    folder.mkdir(parents=True, exist_ok=True)
    for path, source in sources.items():
        if not (arguments.force or _may_replace(path, source)):
            raise CommandError(
                f"{place(path)} is not as `generate` wrote it, so nothing is written; "
                "name another --output, or add --force"
            )
    for path, source in sources.items():
        path.write_text(_stamped(source))
    written = f"{counted(len(instances), 'CUTLASS instance')} and {REGISTRY_FILE}"
    print(f"Wrote {written} to {place(folder)}.")
    print(f"They include headers from {CSRC}.")
    if left_out := len(specs) - len(instances):
        print(f"Left out {counted(left_out, 'DSL kernel')}, which only `build` can make.")
    if others := set(folder.glob("*.cu")) - set(sources):
        print(f"The folder also has {counted(len(others), '.cu file')} that the registry omits.")
    return 0


def _stamped(source: str) -> str:
    return f"{_STAMP}{digest(source)[:16]}\n{source}"


def _may_replace(path: Path, source: str) -> bool:
    if not path.is_file():
        return not path.exists()
    text = path.read_text(errors="replace")
    return text in (source, _stamped(text.partition("\n")[2]))
