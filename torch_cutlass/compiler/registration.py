"""Names the backend to Dynamo where no entry point is installed, without importing Dynamo."""

import sys

from ..ops.machinery.imports import after_import

_REGISTRY = "torch._dynamo.backends.registry"


def _add_entry_point() -> None:
    """Dynamo lets one entry point replace another, whereas it refuses a second function."""
    from importlib.metadata import EntryPoint  # Slow to import.

    entry_point = EntryPoint("cutlass", f"{__package__}.backend:backend", "torch_dynamo_backends")
    sys.modules[_REGISTRY]._BACKENDS.setdefault(entry_point.name, entry_point)


after_import(_REGISTRY, _add_entry_point)
