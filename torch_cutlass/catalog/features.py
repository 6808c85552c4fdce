"""What compiled code knows of the run-time arguments: the activations, and the structs' fields.

A kernel takes an unknown activation for another, and never reads a field that was added after it
was built. So each pack and the launcher carry a record of these.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from ctypes import Array, Structure
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

from . import abi, blas3_abi, conv_abi, sparse_abi, support_abi
from .activations import FORMULAS
from .dtypes import DTYPES

# A field that a later release may put to use.
RESERVED = "reserved"
_KERNEL_ARGUMENTS = (abi.GemmArgs, conv_abi.ConvArgs, blas3_abi.Blas3Args, sparse_abi.SparseArgs)


class Features(NamedTuple):
    # In the order of their codes, from 1.
    activations: list[str]
    # By the struct's name, in order.
    fields: dict[str, list[str]]


# Those of the packs of release 0.1.0, whose manifests have no record. Never add to these.
UNRECORDED = Features(
    ["relu", "gelu", "gelu_tanh", "silu"],
    {
        struct: fields.split()
        for struct, fields in {
            "Header": "version size kind device stream dependent_launch reserved",
            "Matrix": "data batch_stride row_stride column_stride dtype is_conjugate",
            "Epilogue": "operation activation alpha beta bias c pre pre_up out out_up strip_sums",
            "Schedule": "workers along_m group whole_tiles sharers tma_stores partials counters "
            "cluster_split is_dynamic",
            "Scales": "a b zeros k_shift n_shift",
            "Groups": "table index source_rows workspace",
            "GemmArgs": "header batch m n k a b b_up epilogue schedule scales groups global_scale",
            "ConvAxis": "x_size y_size weight_size taps start stride dilation first_tap tap_step",
            "ConvTensor": "data group outer spatial channel dtype reserved",
            "ConvArgs": "header batch groups channels filters axes activation out_bits workers "
            "splits split_steps first_part summed_parts parts x weight y scale bias",
            "Blas3Args": "header batch m n k a b out alpha",
            "SparseArgs": "header m n k values meta b bias out schedule",
        }.items()
    },
)


@cache
def pack_features() -> Features:
    """Those of a pack that is built now."""
    return Features(list(FORMULAS), _field_names(_KERNEL_ARGUMENTS))


@cache
def launcher_stamp() -> str:
    """The same for the launcher, whose kernels also switch on the dtype."""
    modules = (abi, blas3_abi, conv_abi, sparse_abi, support_abi)
    structs = (struct for module in modules for struct in _entry_structs(module))
    codes = {name: dtype.code for name, dtype in DTYPES.items()}
    return json.dumps([list(FORMULAS), _field_names(structs), codes], sort_keys=True)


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


def _entry_structs(module: ModuleType) -> Iterator[type[Structure]]:
    return (x for x in vars(module).values() if isinstance(x, type) and hasattr(x, "KIND"))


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
