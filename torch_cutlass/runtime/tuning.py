"""Measured choices of kernel, which the planner takes over its own estimates."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from ..planner.planning import Choice
from ..planner.schedules import Schedule
from .notices import warn_once
from .settings import forget_plans
from .stores import Store

FORMAT_VERSION = 1
_RETUNE = "`torch-cutlass tune` measures it again"

_applied: list[Mapping[str, Choice]] = []


class TuningError(RuntimeError):
    """A tuning file cannot be read or written. The message says why."""


class TuningWarning(UserWarning):
    """A tuning file or an entry is ignored, and the planner makes its own choice."""


_STORE = Store("tuning file", "tuning.json", "TORCH_CUTLASS_TUNING", FORMAT_VERSION, TuningError)


def tuning_path() -> Path:
    return _STORE.path()


def tuned_choices(gpu_name: str) -> Mapping[str, Choice]:
    """By tuning key: the file's choices for this GPU model, under those of `applied`."""
    choices = _stored(tuning_path(), gpu_name)
    for layer in _applied:
        choices = {**choices, **layer}
    return choices


@contextmanager
def applied(choices: Mapping[str, Choice]) -> Iterator[None]:
    """Have the ops use `choices`, by tuning key, without storing them."""
    _applied.append(dict(choices))
    forget_plans()
    try:
        yield
    finally:
        _applied.pop()
        forget_plans()


def save(gpu_name: str, choices: Mapping[str, Choice], path: Path | None = None) -> Path:
    """Merge `choices` into the file. A file that cannot be read is left as it is."""
    path = (path or tuning_path()).resolve()
    with _STORE.editing(path, gpu_name) as entries:
        entries.update({key: asdict(choice) for key, choice in choices.items()})
    _stored.cache_clear()
    forget_plans()
    return path


def read_document(path: Path) -> dict[str, Any]:
    """The file's JSON, with its entries unchecked. A file that does not exist is empty."""
    return _STORE.read(path)


def warn_stale(key: str, choice: Choice) -> None:
    _warn_once(
        f"ignoring the tuned entry {key!r}: {choice.kernel} is not loaded or cannot run it with "
        f"that schedule; {_RETUNE}"
    )


@cache
def _stored(path: Path, gpu_name: str) -> Mapping[str, Choice]:
    try:
        entries = read_document(path)["gpus"].get(gpu_name, {})
    except TuningError as error:
        _warn_once(str(error))
        return {}
    choices = {key: _choice(entry) for key, entry in entries.items()}
    if damaged := [key for key, choice in choices.items() if choice is None]:
        _warn_once(f"ignoring damaged entries of {path}: {damaged}; {_RETUNE}")
    return {key: choice for key, choice in choices.items() if choice is not None}


def _choice(entry: Any) -> Choice | None:
    try:
        kernel, fields = entry["kernel"], entry["schedule"]
        is_typed = isinstance(kernel, str) and all(isinstance(x, int) for x in fields.values())
        return Choice(kernel, Schedule(**fields)) if is_typed else None
    except (AttributeError, KeyError, TypeError):
        return None


def _warn_once(message: str) -> None:
    warn_once(message, TuningWarning)
