"""What compiled code knows: activations, epilogues and structs' fields.

A kernel takes an unknown activation for another, and never reads a field that was added after it
was built. So each pack and the launcher carry a record of these.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from ctypes import Array, Structure
from functools import cache
from typing import Any, NamedTuple

from . import abi
from .dtypes import DTYPES
from .epilogues.activations import FORMULAS
from .operations import OPERATIONS, shipped_finishes

# A field that a later release may put to use.
RESERVED = "reserved"
_KERNEL_ARGUMENTS = (abi.GemmArgs, abi.ConvArgs, abi.Blas3Args, abi.SparseArgs)


class Features(NamedTuple):
    # In the order of their codes, from 1.
    activations: list[str]
    # By the struct's name, in order.
    fields: dict[str, list[str]]
    # The id of each operation's epilogue.
    epilogues: dict[str, int]


@cache
def pack_features() -> Features:
    """Those of a pack that is built now."""
    epilogues = {name: operation.epilogue.id for name, operation in OPERATIONS.items()}
    return Features(list(FORMULAS), _field_names(_KERNEL_ARGUMENTS), epilogues)


@cache
def launcher_stamp() -> str:
    """The same for the launcher, whose kernels also switch on the dtype."""
    structs = (struct for struct in abi.STRUCTS.values() if hasattr(struct, "KIND"))
    codes = {name: dtype.code for name, dtype in DTYPES.items()}
    finishes = [epilogue.id for epilogue in shipped_finishes()]
    return json.dumps([list(FORMULAS), _field_names(structs), codes, finishes], sort_keys=True)


def check_layouts(built: Features) -> None:
    """Raises ValueError unless the code finds each field that it knows where we put it."""
    ours, growing = pack_features().fields, {struct.__name__ for struct in _KERNEL_ARGUMENTS}
    for struct in ours.keys() & built.fields.keys():
        theirs = built.fields[struct]
        # Only an outermost struct can grow and leave the others' fields in place.
        known = ours[struct][: len(theirs)] if struct in growing else ours[struct]
        if not _are_alike(theirs, known):
            raise ValueError(f"its {struct} has other fields than this release's")


def leaves(struct: Structure, offset: int = 0) -> Iterator[tuple[Structure, str, int]]:
    """Each field at any depth, with the struct that holds it and that struct's offset."""
    for name, *_ in struct._fields_:
        yield struct, name, offset
        value, start = getattr(struct, name), offset + getattr(type(struct), name).offset
        for index, part in enumerate(value if isinstance(value, Array) else [value]):
            if isinstance(part, Structure):
                yield from leaves(part, start + index * len(bytes(part)))


def _are_alike(theirs: Sequence[str], ours: Sequence[str]) -> bool:
    pairs = zip(theirs, ours, strict=False)
    return len(theirs) == len(ours) and all(x == y or RESERVED in (x, y) for x, y in pairs)


def _field_names(structs: Iterable[type[Structure]]) -> dict[str, list[str]]:
    """Of these structs, and of those inside them."""
    names: dict[str, list[str]] = {}
    waiting: list[Any] = list(structs)
    while waiting:
        kind = waiting.pop()
        if issubclass(kind, Array):
            waiting.append(kind._type_)
        elif issubclass(kind, Structure) and kind.__name__ not in names:
            names[kind.__name__] = [field[0] for field in kind._fields_]
            waiting += [field[1] for field in kind._fields_]
    return names
