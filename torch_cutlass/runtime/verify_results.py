"""The record of what `torch-cutlass verify` found, for each GPU model, build and kernel."""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from ..catalog.spec import KernelSpec
from . import packs
from .json_files import folded, spelling
from .launcher import installed_launcher
from .notices import warn_once
from .settings import forget_plans
from .stores import Store, table_of

FORMAT_VERSION = 1

# Whether each kernel passed, by its build and then by its name.
Table = Mapping[str, Mapping[str, bool]]


class RecordError(RuntimeError):
    """The record cannot be read or written. The message says why."""


class RecordWarning(UserWarning):
    """The record is ignored, so no kernel counts as verified."""


_STORE = Store(
    "record of verified kernels",
    "verified.json",
    "TORCH_CUTLASS_VERIFIED",
    FORMAT_VERSION,
    RecordError,
)


def record_path() -> Path:
    return _STORE.path()


def build_of(kernel: str) -> str:
    """Identifies the pack that holds a loaded kernel, and the launcher."""
    return f"{packs.library_of(kernel).identity}-{installed_launcher().library.identity}"


def results_on(specs: Iterable[KernelSpec], gpu_name: str) -> dict[str, bool]:
    """Whether each kernel passed, by name, for those whose present build was tried."""
    if not (table := _stored(record_path(), gpu_name)):
        return {}
    tried = {name for results in table.values() for name in results}
    names = (spec.name for spec in specs if spec.name in tried)
    found = {name: table.get(build_of(name), {}).get(name) for name in names}
    return {name: passed for name, passed in found.items() if passed is not None}


def save(gpu_name: str, build: str, kernel: str, passed: bool) -> None:
    """Replaces this build's result. Other builds' stay, since several installs share the file."""
    path = record_path()
    with _STORE.editing(path, gpu_name) as table:
        # Refuses a damaged record.
        read_table(path, gpu_name)
        results = table.setdefault(spelling(build, table), {})
        results[spelling(kernel, results)] = passed
    _stored.cache_clear()
    forget_plans()


def read_table(path: Path, gpu_name: str) -> Table:
    file = _STORE.open(path)
    table = {}
    for build, results in table_of(file, gpu_name).items():
        if not (isinstance(results, dict) and all(type(x) is bool for x in results.values())):
            cause = "each build must map its kernels to true or false; mend or delete it"
            raise _STORE.refusal(path, cause, file.line_of("gpus", gpu_name, build))
        table[folded(build)] = {folded(kernel): passed for kernel, passed in results.items()}
    return table


@cache
def _stored(path: Path, gpu_name: str) -> Table:
    try:
        return read_table(path, gpu_name)
    except RecordError as error:
        warn_once(f"no kernel counts as verified: {error}", RecordWarning)
        return {}
