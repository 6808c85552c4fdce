"""Measured choices of kernel, which the planner takes over its own estimates."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from ..planner.planning import Choice
from ..planner.schedules import Schedule
from .settings import forget_plans

FORMAT_VERSION = 1
_RETUNE = "`torch-cutlass tune` measures it again"

_applied: list[Mapping[str, Choice]] = []


class TuningError(RuntimeError):
    """A tuning file cannot be read or written. The message says why."""


class TuningWarning(UserWarning):
    """A tuning file or an entry is ignored, and the planner makes its own choice."""


def tuning_path() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    default = Path(cache_home, "torch_cutlass", "tuning.json")
    return Path(os.environ.get("TORCH_CUTLASS_TUNING") or default).absolute()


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
    from filelock import FileLock  # Slow to import, and only tuning needs it.

    path = (path or tuning_path()).resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            document = read_document(path)
            entries = document["gpus"].setdefault(gpu_name, {})
            entries.update({key: asdict(choice) for key, choice in choices.items()})
            partial = Path(f"{path}.partial")
            with partial.open("w", encoding="utf-8") as file:
                file.write(json.dumps(document, indent=1, sort_keys=True) + "\n")
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    except OSError as error:
        raise TuningError(f"cannot write the tuning file {path}: {error}") from None
    _stored.cache_clear()
    forget_plans()
    return path


def read_document(path: Path) -> dict[str, Any]:
    """The file's JSON, with its entries unchecked. A file that does not exist is empty."""

    def refusal(cause: object) -> TuningError:
        return TuningError(f"cannot read the tuning file {path}: {cause}")

    try:
        # Given bytes, the parser detects the encoding and a byte order mark.
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {"version": FORMAT_VERSION, "gpus": {}}
    except OSError as error:
        raise refusal(error.strerror) from None
    except ValueError as error:
        raise refusal(f"it is cut short or not JSON ({error}); mend or delete it") from None
    version = document.get("version") if isinstance(document, dict) else None
    if version != FORMAT_VERSION:
        raise refusal(f"its version is {version}, and this release reads {FORMAT_VERSION}")
    gpus = document.get("gpus")
    if not (isinstance(gpus, dict) and all(isinstance(table, dict) for table in gpus.values())):
        raise refusal('"gpus" must map each GPU model to its entries; mend or delete it')
    return dict(document)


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


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, TuningWarning, stacklevel=2)
