"""Versioned JSON files in the user's cache, with a table for each GPU model."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class Store:
    def __init__(
        self, title: str, file_name: str, variable: str, version: int, error: type[Exception]
    ) -> None:
        self.title, self.file_name, self.variable = title, file_name, variable
        self.version, self.error = version, error

    def path(self) -> Path:
        cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        default = Path(cache_home, "torch_cutlass", self.file_name)
        return Path(os.environ.get(self.variable) or default).absolute()

    def read(self, path: Path) -> dict[str, Any]:
        """The file's JSON, with its entries unchecked. A file that does not exist is empty."""
        try:
            # Given bytes, the parser detects the encoding and a byte order mark.
            document = json.loads(path.read_bytes())
        except FileNotFoundError:
            return {"version": self.version, "gpus": {}}
        except OSError as error:
            raise self.refusal(path, error.strerror) from None
        except ValueError as error:
            cause = f"it is cut short or not JSON ({error}); mend or delete it"
            raise self.refusal(path, cause) from None
        version = document.get("version") if isinstance(document, dict) else None
        if version != self.version:
            cause = f"its version is {version}, and this release reads {self.version}"
            raise self.refusal(path, cause)
        gpus = document.get("gpus")
        if not (isinstance(gpus, dict) and all(isinstance(table, dict) for table in gpus.values())):
            cause = '"gpus" must map each GPU model to its entries; mend or delete it'
            raise self.refusal(path, cause)
        return dict(document)

    def refusal(self, path: Path, cause: object) -> Exception:
        return self.error(f"cannot read the {self.title} {path}: {cause}")

    @contextmanager
    def editing(self, path: Path, gpu_name: str) -> Iterator[dict[str, Any]]:
        """A model's table, to change under a lock. A file that cannot be read is left as it is."""
        from filelock import FileLock  # Slow to import, and only writers need it.

        path = path.resolve()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                document = self.read(path)
                yield document["gpus"].setdefault(gpu_name, {})
                partial = Path(f"{path}.partial")
                with partial.open("w", encoding="utf-8") as file:
                    file.write(json.dumps(document, indent=1, sort_keys=True) + "\n")
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
        except OSError as error:
            raise self.error(f"cannot write the {self.title} {path}: {error}") from None
