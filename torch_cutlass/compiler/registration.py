"""Names the backend to Dynamo where no entry point is installed, without importing Dynamo."""

from ..compat import DYNAMO_REGISTRY, name_backend
from ..ops.dispatch.imports import after_import


def _add_entry_point() -> None:
    """Dynamo lets one entry point replace another, whereas it refuses a second function."""
    from importlib.metadata import EntryPoint  # Slow to import.

    entry_point = EntryPoint("cutlass", f"{__package__}.backend:backend", "torch_dynamo_backends")
    name_backend(entry_point.name, entry_point)


after_import(DYNAMO_REGISTRY, _add_entry_point)
