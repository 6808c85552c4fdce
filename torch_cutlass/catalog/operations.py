"""The operations that GEMM kernels compute, gathered from epilogues/definitions."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from .epilogues import definitions
from .epilogues.backward import backward, saving
from .epilogues.graph import Epilogue
from .epilogues.operation import Operation

GROUPED = "grouped_"
# The op of a kernel for a user's epilogue, which its spec carries.
CUSTOM = "epilogue"


def _defined() -> Iterator[tuple[str, Operation]]:
    for module in iter_modules(definitions.__path__, f"{definitions.__name__}."):
        for name, each in import_module(module.name).OPERATIONS.items():
            yield name, replace(each, epilogue=saving(each.epilogue)) if each.is_derived else each


OPERATIONS = dict(_defined())
OPERATIONS |= {
    GROUPED + name: replace(operation, is_grouped=True, pack="grouped")
    for name, operation in OPERATIONS.items()
    if operation.has_groups
}


@cache
def custom_operation(text: str) -> Operation:
    return Operation(Epilogue.parse(text), pack=CUSTOM)


def shipped_finishes() -> list[Epilogue]:
    """The epilogues that the launcher runs on their own. Linear operations share gemm's."""
    own = [each for name, each in OPERATIONS.items() if name == "gemm" or not each.is_linear]
    gradients = [backward(each.epilogue) for each in own if each.is_derived]
    return list(dict.fromkeys([*(each.epilogue for each in own), *gradients]))
