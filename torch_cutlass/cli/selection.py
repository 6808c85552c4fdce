"""The flags that select kernels."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from itertools import chain

from ..catalog.architectures import ARCHITECTURES
from ..catalog.manifest import ALL_OPS, DEFAULT_OPS, PACKS, Manifest
from ..catalog.spec import KernelSpec
from ..codegen.toolchain import target_archs
from .console import CommandError


def add_filters(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--op", action="append", choices=ALL_OPS, help="only this operation; may repeat"
    )
    for flag, verb in (("--include", "keep only"), ("--exclude", "leave out")):
        parser.add_argument(
            flag,
            action="append",
            default=[],
            metavar="GLOB",
            help=f"{verb} the kernels whose whole name matches; may repeat",
        )


def add_selection(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        action="append",
        type=int,
        choices=list(ARCHITECTURES),
        help="may repeat (default: TORCH_CUDA_ARCH_LIST, else the visible GPUs, else 90)",
    )
    parser.add_argument(
        "--level",
        default="default",
        metavar="default|max|DIGITS",
        help="how much of the space to enumerate. The digits, from the right, add "
        "instruction shapes, tile multipliers and clusters, and turn pruning off",
    )
    parser.add_argument(
        "--cuda",
        type=_version,
        metavar="MAJOR.MINOR",
        help="leave out CUTLASS's Hopper kernels that need a later toolkit",
    )
    add_filters(parser)


def _version(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([0-9]{1,3})\.([0-9]{1,3})", text)):
        raise ArgumentTypeError(f"must be a version such as 12.1, not {text!r}")
    return int(found[1]), int(found[2])


def has_selection(arguments: Namespace) -> bool:
    flags = (arguments.arch, arguments.op, arguments.include, arguments.exclude, arguments.cuda)
    return any(flags) or arguments.level != "default"


def selected_ops(arguments: Namespace, default: tuple[str, ...] = ALL_OPS) -> tuple[str, ...]:
    """An op that runs the kernels of several operations selects them all."""
    ops = tuple(arguments.op or default)
    others = {"grouped_gemm": PACKS["grouped"], "syrk": ("triangular_gemm",)}
    return (*ops, *(other for op in ops for other in others.get(op, ())))


def selected_specs(arguments: Namespace) -> Iterator[KernelSpec]:
    """Lazily, since a level may have a million."""
    manifest = Manifest(
        arguments.arch or target_archs(),
        selected_ops(arguments, DEFAULT_OPS),
        arguments.level,
        arguments.include,
        arguments.exclude,
        arguments.cuda,
    )
    specs = iter(manifest)
    if first := next(specs, None):
        return chain([first], specs)
    raise CommandError(
        "no kernel is selected; a glob must match a whole name, as '*bf16_rc*' does, "
        "and --level max enumerates more kernels"
    )
