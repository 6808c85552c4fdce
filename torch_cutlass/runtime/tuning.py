"""Measured choices of kernel, which the planner takes over its own estimates."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, fields
from functools import cache
from pathlib import Path
from typing import Any

from ..planner.planning import Config
from ..planner.schedules import Schedule
from .json_files import Members, folded, members_of
from .notices import warn_once
from .settings import forget_plans
from .stores import Store, StoreError
from .user_files import place, quoted

FORMAT_VERSION = 1
_RETUNE = "`torch-cutlass tune` measures it again"
_DAMAGED_ENTRIES_NAMED = 5
# The file's names for a schedule's fields.
_STORED = {"stream_k_workers": "sharers", "swizzle": "group"}
_FIELDS = {_STORED.get(x.name, x.name): x for x in fields(Schedule) if x.compare}

_applied: list[Mapping[str, Config]] = []


class TuningWarning(UserWarning):
    """A tuning file or an entry is ignored, and the planner makes its own choice."""


STORE = Store("tuning file", "tuning.json", "TORCH_CUTLASS_TUNING", FORMAT_VERSION)
tuning_path = STORE.path


def tuned_choices(gpu_name: str) -> Mapping[str, Config]:
    """By tuning key: the file's choices for this GPU model, under those of `applied`."""
    layers: list[Any] = [*reversed(_applied), stored_choices(tuning_path(), gpu_name)]
    return ChainMap(*layers)


@contextmanager
def applied(choices: Mapping[str, Config]) -> Iterator[None]:
    """Have the ops use `choices`, by tuning key, without storing them."""
    _applied.append(dict(choices))
    forget_plans()
    try:
        yield
    finally:
        _applied.pop()
        forget_plans()


def entry_of(choice: Config) -> dict[str, Any]:
    """As the file holds it."""
    schedule = {name: getattr(choice.schedule, field.name) for name, field in _FIELDS.items()}
    return {"kernel": choice.kernel, "schedule": schedule}


def save(gpu_name: str, choices: Mapping[str, Config], path: Path | None = None) -> Path:
    """Merge `choices` into the file. A file that cannot be read is left as it is."""
    path = (path or tuning_path()).resolve()
    with STORE.editing(path, gpu_name) as entries:
        for key, choice in choices.items():
            # Members that the user has added, such as a note, stay.
            entries[key] = members_of(entries.get(key))
            entries[key].update(entry_of(choice))
    stored_choices.cache_clear()
    forget_plans()
    return path


def warn_stale(key: str, choice: Config) -> None:
    source = "" if any(key in layer for layer in _applied) else f" of {place(tuning_path())}"
    _warn_once(
        f"ignoring the tuned entry {key!r}{source}: {quoted(choice.kernel)} is not loaded or "
        f"cannot run it with that schedule; {_RETUNE}"
    )


@cache
def stored_choices(path: Path, gpu_name: str) -> Mapping[str, Config]:
    try:
        file = STORE.open(path)
    except StoreError as error:
        _warn_once(str(error))
        return {}
    choices, faults = Members[Config](), []
    for key, entry in file.value["gpus"].get(gpu_name, {}).items():
        kernel, schedule = map(members_of(entry).get, ("kernel", "schedule"))
        settings = {folded(name): value for name, value in members_of(schedule).items()}
        if cause := _why_damaged(kernel, settings):
            faults.append((key, cause))
        else:
            given = {_FIELDS[name].name: value for name, value in settings.items()}
            choices[key] = Config(folded(str(kernel)), Schedule(**given))
    if faults:
        first, others = faults[:_DAMAGED_ENTRIES_NAMED], faults[_DAMAGED_ENTRIES_NAMED:]
        named = [f"{place(path, file.line_of(gpu_name, x))}, {x!r}: {why}" for x, why in first]
        named += [f"and {len(others)} more"] if others else []
        _warn_once(f"ignoring damaged entries: {'; '.join(named)}; {_RETUNE}")
    return choices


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


def _warn_once(message: str) -> None:
    warn_once(message, TuningWarning)
