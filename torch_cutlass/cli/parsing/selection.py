"""The flags that select kernels."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

from ...catalog.architectures import ARCHITECTURES, dotted
from ...catalog.manifest import ALL_OPS, DEFAULT_OPS, PACKS, Manifest
from ...catalog.spec import KernelSpec
from ...codegen.toolchain import target_archs
from ...runtime.user_files import quoted
from .console import CommandError, message_of
from .filters import Glob, filtered, read_globs, split_globs

T = TypeVar("T")

ARCH_SPELLINGS = {
    spelling: arch
    for arch, facts in ARCHITECTURES.items()
    for digits in (str(arch), facts.target)
    for spelling in (digits, f"sm{digits}", f"sm_{digits}", dotted(arch), f"{arch / 10:.1f}")
}


def add_filters(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--op",
        action="extend",
        type=partial(_choices, {op: op for op in ALL_OPS}),
        metavar="OP",
        help=f"only these operations; may repeat. Any of {', '.join(ALL_OPS)}",
    )
    for name, verb in (("include", "keep only"), ("exclude", "leave out")):
        add = partial(parser.add_argument, action="extend", dest=name, default=[])
        add(
            f"--{name}",
            type=partial(_globs, partial(split_globs, source=f"--{name}"), name),
            metavar="GLOB",
            help=f"{verb} the kernels whose whole name matches; may be a list, and may repeat",
        )
        add(
            f"--{name}-from",
            type=partial(_globs, lambda file: read_globs(Path(file)), name),
            metavar="FILE",
            help="the same for the names and globs in this file; - is standard input",
        )


def add_selection(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        action="extend",
        type=partial(_choices, ARCH_SPELLINGS),
        help=f"any of {', '.join(map(str, ARCHITECTURES))}; may repeat "
        "(default: TORCH_CUDA_ARCH_LIST, else the visible GPUs, else 90)",
    )
    parser.add_argument(
        "--level",
        type=str.lower,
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


def _choices(known: Mapping[str, T], text: str) -> list[T]:
    words = re.findall(r"[^\s,;]+", text.lower()) or [text]
    for word in words:
        if word not in known:
            choices = ", ".join(map(str, dict.fromkeys(known.values())))
            raise ArgumentTypeError(f"invalid choice: {quoted(word)} (choose from {choices})")
    return [known[word] for word in words]


def _globs(parse: Callable[[str], list[Glob]], name: str, text: str) -> list[Glob]:
    try:
        globs = parse(text)
    except (OSError, ValueError) as error:
        raise ArgumentTypeError(message_of(error)) from None
    # An empty list would otherwise select every kernel.
    if name == "include" and not globs:
        raise ArgumentTypeError(f"{quoted(text)} has no kernel's name and no glob")
    return globs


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
        cuda=arguments.cuda,
    )
    specs = filtered(manifest, arguments.include, arguments.exclude)
    if first := next(specs, None):
        return chain([first], specs)
    if arguments.op and not next(iter(replace(manifest, level="max")), None):
        archs = " or ".join(f"sm_{arch}" for arch in manifest.archs)
        raise CommandError(f"no kernel is selected; {archs} has no {' or '.join(arguments.op)}")
    raise CommandError(
        "no kernel is selected; a glob must match a whole name, as '*bf16_rc*' does, "
        "--include-from reads a file of them, and --level max enumerates more kernels"
    )
