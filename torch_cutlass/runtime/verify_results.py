"""The record of what `torch-cutlass verify` found, for each GPU model, build and kernel."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from . import packs
from .launcher import installed_launcher
from .notices import warn_once
from .settings import forget_plans
from .stores import Store, StoreError

FORMAT_VERSION = 1

# Whether each kernel passed, by its build and then by its name.
Table = Mapping[str, Mapping[str, bool]]


class RecordWarning(UserWarning):
    """The record is ignored, so no kernel counts as verified."""


STORE = Store(
    "record of verified kernels", "verified.json", "TORCH_CUTLASS_VERIFIED", FORMAT_VERSION
)
record_path = STORE.path


def build_of(kernel: str) -> str:
    """Identifies the pack that holds a loaded kernel, and the launcher."""
    return f"{packs.library_of(kernel).identity}-{installed_launcher().library.identity}"


def save(gpu_name: str, build: str, kernel: str, passed: bool) -> None:
    """Replaces this build's result. Other builds' stay, since several installs share the file."""
    path = record_path()
    with STORE.editing(path, gpu_name) as table:
        # Refuses a damaged record.
        read_table(path, gpu_name)
        table.setdefault(build, {})[kernel] = passed
    stored_table.cache_clear()
    forget_plans()


def read_table(path: Path, gpu_name: str) -> Table:
    file = STORE.open(path)
    table: Table = file.value["gpus"].get(gpu_name, {})
    for build, results in table.items():
        if not (isinstance(results, Mapping) and all(type(x) is bool for x in results.values())):
            cause = "each build must map its kernels to true or false; mend or delete it"
            raise STORE.refusal(path, cause, file.line_of("gpus", gpu_name, build))
    return table


@cache
def stored_table(path: Path, gpu_name: str) -> Table:
    try:
        return read_table(path, gpu_name)
    except StoreError as error:
        warn_once(f"no kernel counts as verified: {error}", RecordWarning)
        return {}
