"""The process-wide options that steer the choice of kernel."""

from dataclasses import replace
from enum import Enum
from itertools import count
from typing import Any

import torch

from ..catalog.spec import FAMILIES
from ..compat import hidden_from_dynamo, matmul_precision
from ..host.driver import forbids_tf32
from ..planner.problem import Options
from .layers import Layers
from .settings import SETTINGS


class _Unset(Enum):
    UNSET = "unchanged"

    def __repr__(self) -> str:
        return "<unchanged>"


_UNSET = _Unset.UNSET
# The launcher keys its cache by a number, so plans survive a switch back and forth.
_by_number = {0: Options()}
_numbers = {Options(): 0}
_unused_numbers = count(1)


class options:  # noqa: N801 - it reads as a function, like torch.set_grad_enabled.
    """Set options for the whole process: from now on, or until the `with` block ends.

    An option that is not named keeps its value. Options are read at each launch, so set them
    outside compiled code, and round the backward pass too. Blocks may overlap and end in any order:
    each takes away only its own options, and where two name the same one, the later holds.

    Args:
        family: run only "dsl" or only "cutlass" kernels. At first None, which allows both.
        kernel: run only the kernel of this name. At first None.
        batch_invariant: make a row's bits independent of the other rows. At first False.
        sm_margin: SMs to leave free, for communication. At first 0.
    """

    def __init__(
        self,
        family: str | _Unset | None = _UNSET,
        kernel: str | _Unset | None = _UNSET,
        batch_invariant: bool | _Unset = _UNSET,
        sm_margin: int | _Unset = _UNSET,
    ) -> None:
        _refuse_tracing()
        given: dict[str, Any] = {
            "family": family,
            "kernel": kernel,
            "batch_invariant": batch_invariant,
            "sm_margin": sm_margin,
        }
        self._changes = {name: x for name, x in given.items() if x is not _UNSET}
        _validate(Options(**self._changes))
        _LAYERS.lay(self, self._changes)

    def __enter__(self) -> None:
        _refuse_tracing()
        _LAYERS.enter(self._changes)

    def __exit__(self, *exception: object) -> None:
        _refuse_tracing()
        _LAYERS.exit(self._changes)


def current_options() -> Options:
    number = SETTINGS.options
    return numbered_options(number, allows_tf32(number))


def is_batch_invariant() -> bool:
    """`current_options().batch_invariant`, cheap enough to ask at every call."""
    return _by_number[SETTINGS.options].batch_invariant


def numbered_options(number: int, allow_tf32: bool = False) -> Options:
    return replace(_by_number[number], allow_tf32=allow_tf32)


@hidden_from_dynamo
def allows_tf32(number: int | None = None) -> bool:
    """Under the options of this number, or else under the current ones."""
    # The older switches write this one too, whereas reading them raises once the two are mixed.
    if matmul_precision() != "tf32":
        return False
    if not forbids_tf32():
        return True
    # A kernel that is forced by name still runs.
    return _by_number[SETTINGS.options if number is None else number].kernel is not None


def _validate(chosen: Options) -> None:
    margin = chosen.sm_margin
    for name, is_valid, wanted in (
        ("family", chosen.family in (None, *FAMILIES), f"None or one of {FAMILIES}"),
        ("kernel", isinstance(chosen.kernel, str | None), "None or a name from kernels()"),
        ("batch_invariant", isinstance(chosen.batch_invariant, bool), "True or False"),
        ("sm_margin", type(margin) is int and margin >= 0, "an integer of 0 or more"),
    ):
        if not is_valid:
            raise ValueError(f"options: {name} must be {wanted}, not {getattr(chosen, name)!r}")


def _install(changes: dict[str, Any]) -> None:
    chosen = Options(**changes)
    number = _numbers.setdefault(chosen, next(_unused_numbers))
    _by_number[number] = chosen
    SETTINGS.options = number


_LAYERS = Layers(_install)


def _refuse_tracing() -> None:
    """A graph cannot hold options. Unless it must be whole, Dynamo answers by running eagerly."""
    if torch.compiler.is_compiling():
        raise RuntimeError("options are read at launch: set them outside the compiled code")
