"""Versioned JSON files in the user's cache, with a table for each GPU model."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..host.environment import path_setting
from .json_files import JsonFile, Members, members_of, read_json
from .user_files import ContentError, place, quoted, replace_text


class StoreError(RuntimeError):
    """The file cannot be read or written. The message says why."""


@dataclass
class Store:
    # What messages call the file.
    title: str
    file_name: str
    # The environment variable that names another file.
    variable: str
    version: int

    def path(self) -> Path:
        cache_home = path_setting("XDG_CACHE_HOME") or Path.home() / ".cache"
        default = cache_home / "torch_cutlass" / self.file_name
        return (path_setting(self.variable) or default).absolute()

    def open(self, path: Path) -> JsonFile:
        """The file's JSON, with its entries unchecked. A file that does not exist is empty."""
        try:
            # Opening a pipe would block the first GEMM forever.
            if path.exists() and not path.is_file():
                raise self.refusal(path, "it is not a regular file")
            return self._checked(read_json(path), path)
        except FileNotFoundError:
            return JsonFile({"version": self.version, "gpus": {}})
        except OSError as error:
            raise self.refusal(path, error.strerror) from None
        except ContentError as error:
            raise self.refusal(path, f"{error}; mend or delete it", error.line) from None

    def refusal(self, path: Path, cause: object, line: int | None = None) -> Exception:
        return StoreError(f"cannot read the {self.title} {place(path, line)}: {cause}")

    @contextmanager
    def editing(self, path: Path, gpu_name: str) -> Iterator[Members[Any]]:
        """A model's table, to change under a lock. A file that cannot be read is left as it is."""
        from filelock import FileLock  # Slow to import, and only writers need it.

        path = path.resolve()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                file = self.open(path)
                yield file.value["gpus"].setdefault(gpu_name, Members())
                text = json.dumps(file.value, indent=1, sort_keys=True, default=dict)
                replace_text(path, f"{file.title}{text}\n")
        except OSError as error:
            cause = error.strerror or error
            raise StoreError(f"cannot write the {self.title} {place(path)}: {cause}") from None

    def _checked(self, file: JsonFile, path: Path) -> JsonFile:
        if (version := members_of(file.value).get("version")) != self.version:
            cause = f"its version is {quoted(version)}, and this release reads {self.version}"
            raise self.refusal(path, cause, file.line_of("version"))
        cause = '"gpus" must map each GPU model to its entries'
        if not isinstance(gpus := file.value.get("gpus"), Members):
            raise ContentError(cause, file.line_of("gpus"))
        for name, table in gpus.items():
            if not isinstance(table, Members):
                raise ContentError(cause, file.line_of("gpus", name))
        return file
