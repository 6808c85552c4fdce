"""What compiled code knows: activations, epilogues, and the layout of its arguments.

A kernel would take an unknown activation for another, and misread a struct that has changed. So
each pack and the launcher carry a record of these.
"""

import hashlib
import json
from collections.abc import Iterable
from ctypes import Array, Structure
from functools import cache
from typing import Any, NamedTuple

from . import abi
from .dtypes import DTYPES
from .epilogues.activations import FORMULAS
from .operations import OPERATIONS, shipped_finishes


class Features(NamedTuple):
    # In the order of their codes, from 1.
    activations: list[str]
    # A hash of the names, types and order of the fields of its kernels' argument structs.
    layout: str
    # The id of each operation's epilogue.
    epilogues: dict[str, int]


@cache
def pack_features() -> Features:
    """Those of a pack that is built now."""
    epilogues = {name: operation.epilogue.id for name, operation in OPERATIONS.items()}
    # The first starts with TcGemmArgs.
    structs = abi.HeadsGemmArgs, abi.FinishArgs, abi.ConvArgs, abi.Blas3Args, abi.SparseArgs
    return Features(list(FORMULAS), layout_hash(structs), epilogues)


@cache
def launcher_stamp() -> str:
    """The same for the launcher, whose kernels also switch on the dtype."""
    codes = {name: dtype.code for name, dtype in DTYPES.items()}
    finishes = [epilogue.id for epilogue in shipped_finishes()]
    return json.dumps([list(FORMULAS), layout_hash(abi.STRUCTS.values()), codes, finishes])


def layout_hash(structs: Iterable[type[Structure]]) -> str:
    return hashlib.sha256(repr([_layout(x) for x in structs]).encode()).hexdigest()[:16]


def _layout(kind: Any) -> object:
    if issubclass(kind, Structure):
        return [(field[0], _layout(field[1])) for field in kind._fields_]
    return (_layout(kind._type_), kind._length_) if issubclass(kind, Array) else kind._type_
