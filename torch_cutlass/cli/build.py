"""Compile the default packs, or the selected kernels into an extra pack."""

import os
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..catalog.manifest import PACKS, pack_file
from ..codegen.build import build_default, build_launcher, build_pack
from ..codegen.cache import digest
from ..runtime.libraries import library_folder
from .parsing.console import CommandError
from .parsing.selection import add_selection, has_selection, selected_specs


def add_arguments(parser: ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument("--name", help="of the extra pack (default: from a hash of its kernels)")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FOLDER",
        help="where to write (default: the folder that torch_cutlass loads its packs from)",
    )


def run(arguments: Namespace) -> int:
    folder = arguments.output or library_folder()
    _check_writable(folder)
    if has_selection(arguments) or arguments.name is not None:
        built = _build_extra(arguments, folder)
    else:
        built = build_default(folder)
    for path in built:
        print(f"{path} ({path.stat().st_size / 1e6:.1f} MB)")
    if not built:
        print("Nothing was built, as TORCH_CUTLASS_PACKS is none.")
    return 0


def _check_writable(folder: Path) -> None:
    """Before the compilers run, since an installed copy often belongs to someone else."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise CommandError(
            f"cannot write to {folder}; build with --output FOLDER, and then set "
            "TORCH_CUTLASS_LIB_DIR to that folder, or give its pack to torch_cutlass.load_pack"
        )


def _build_extra(arguments: Namespace, folder: Path) -> list[Path]:
    specs = list(selected_specs(arguments))
    name = arguments.name
    if name is None:
        name = f"extra-{digest(*sorted(spec.name for spec in specs))[:8]}"
    elif name in PACKS:
        raise CommandError(f"--name {name} is a standard pack, which a selection must not replace")
    elif not re.fullmatch(r"\w[\w.-]*", name):
        raise CommandError(f"--name takes letters, digits, '_', '.' and '-', not {name!r}")
    return [build_launcher(folder), build_pack(specs, folder / pack_file(name))]
