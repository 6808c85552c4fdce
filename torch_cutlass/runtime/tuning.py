"""Measured choices of kernel, which the planner takes over its own estimates."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, fields
from functools import cache
from pathlib import Path
from typing import Any

from ..planner.planning import Choice
from ..planner.schedules import Schedule
from .json_files import folded, spelling
from .notices import warn_once
from .settings import forget_plans
from .stores import Store, table_of
from .user_files import place, quoted

FORMAT_VERSION = 1
_RETUNE = "`torch-cutlass tune` measures it again"
_DAMAGED_ENTRIES_NAMED = 5
# The file's names for a schedule's fields.
_STORED = {"stream_k_workers": "sharers", "swizzle": "group"}
_FIELDS = {_STORED.get(field.name, field.name): field for field in fields(Schedule)}

_applied: list[Mapping[str, Choice]] = []


class TuningError(RuntimeError):
    """A tuning file cannot be read or written. The message says why."""


class TuningWarning(UserWarning):
    """A tuning file or an entry is ignored, and the planner makes its own choice."""


_STORE = Store("tuning file", "tuning.json", "TORCH_CUTLASS_TUNING", FORMAT_VERSION, TuningError)


class _Choices(Mapping[str, Choice]):
    """Finds a key however the file spells it."""

    def __init__(self, choices: Mapping[str, Choice]) -> None:
        self._choices = choices
        self._spellings = {folded(key): key for key in choices}

    def __getitem__(self, key: str) -> Choice:
        return self._choices[self._spellings[folded(key)]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._choices)

    def __len__(self) -> int:
        return len(self._choices)


def tuning_path() -> Path:
    return _STORE.path()


def tuned_choices(gpu_name: str) -> Mapping[str, Choice]:
    """By tuning key: the file's choices for this GPU model, under those of `applied`."""
    layers: list[Any] = [*reversed(_applied), _stored(tuning_path(), gpu_name)]
    return ChainMap(*layers)


def stored_choice(gpu_name: str, key: str, path: Path) -> Choice | None:
    return _stored(path, gpu_name).get(key)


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


def entry_of(choice: Choice) -> dict[str, Any]:
    """As the file holds it."""
    schedule = {name: getattr(choice.schedule, field.name) for name, field in _FIELDS.items()}
    return {"kernel": choice.kernel, "schedule": schedule}


def save(gpu_name: str, choices: Mapping[str, Choice], path: Path | None = None) -> Path:
    """Merge `choices` into the file. A file that cannot be read is left as it is."""
    path = (path or tuning_path()).resolve()
    with _STORE.editing(path, gpu_name) as entries:
        for key, choice in choices.items():
            key, measured = spelling(key, entries), entry_of(choice)
            earlier = entries[key] if isinstance(entries.get(key), dict) else {}
            # Members that the user has added, such as a note, stay.
            others = {name: x for name, x in earlier.items() if folded(name) not in measured}
            entries[key] = others | measured
    _stored.cache_clear()
    forget_plans()
    return path


def read_document(path: Path) -> dict[str, Any]:
    """The file's JSON, with its entries unchecked. A file that does not exist is empty."""
    return dict(_STORE.open(path).value)


def warn_stale(key: str, choice: Choice) -> None:
    source = "" if any(key in layer for layer in _applied) else f" of {place(tuning_path())}"
    _warn_once(
        f"ignoring the tuned entry {key!r}{source}: {quoted(choice.kernel)} is not loaded or "
        f"cannot run it with that schedule; {_RETUNE}"
    )


@cache
def _stored(path: Path, gpu_name: str) -> Mapping[str, Choice]:
    try:
        file = _STORE.open(path)
    except TuningError as error:
        _warn_once(str(error))
        return {}
    choices, faults = {}, []
    for key, entry in table_of(file, gpu_name).items():
        members = _members(entry)
        kernel, schedule = members.get("kernel", ""), _members(members.get("schedule"))
        if cause := _why_damaged(kernel, schedule):
            faults.append((key, cause))
        else:
            given = {_FIELDS[name].name: value for name, value in schedule.items()}
            choices[key] = Choice(folded(kernel), Schedule(**given))
    if faults:
        first, others = faults[:_DAMAGED_ENTRIES_NAMED], faults[_DAMAGED_ENTRIES_NAMED:]
        named = [f"{place(path, file.line_of(gpu_name, x))}, {x!r}: {why}" for x, why in first]
        named += [f"and {len(others)} more"] if others else []
        _warn_once(f"ignoring damaged entries: {'; '.join(named)}; {_RETUNE}")
    return _Choices(choices)


def _why_damaged(kernel: object, schedule: dict[str, Any]) -> str | None:
    if not (kernel and isinstance(kernel, str)):
        return 'it has no "kernel"'
    known = {name: field.default for name, field in _FIELDS.items()}
    for name, value in (known | schedule).items():
        if name not in known:
            return f"a schedule has no {quoted(name)}"
        if value is MISSING:
            return f'it has no "schedule" with "{name}"'
        if not (isinstance(value, int) or (isinstance(value, float) and value.is_integer())):
            return f'"{name}" must be an integer, true or false, not {quoted(value)}'
    return None


def _members(value: object) -> dict[str, Any]:
    return {folded(name): x for name, x in value.items()} if isinstance(value, dict) else {}


def _warn_once(message: str) -> None:
    warn_once(message, TuningWarning)
