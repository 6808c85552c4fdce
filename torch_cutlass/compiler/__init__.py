"""The `torch.compile` backend. Importing this package registers it, but does not load Dynamo."""

from ..compat import DYNAMO_REGISTRY, name_backend
from ..ops.dispatch.imports import after_import
from .report import Outcome, Report, compile_report

__all__ = ["Outcome", "Report", "compile_report"]


def _add_entry_point() -> None:
    """Dynamo lets one entry point replace another, whereas it refuses a second function."""
    from importlib.metadata import EntryPoint  # Slow to import.

    entry_point = EntryPoint("cutlass", f"{__package__}.backend:backend", "torch_dynamo_backends")
    name_backend(entry_point.name, entry_point)


# For a checkout, which has no entry point installed.
after_import(DYNAMO_REGISTRY, _add_entry_point)
