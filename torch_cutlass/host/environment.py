"""Paths that the environment names."""

import os
from pathlib import Path


def path_setting(variable: str) -> Path | None:
    """Expands `~` and strips a line end, both of which a .env file leaves in the value."""
    setting = os.environ.get(variable, "").rstrip("\r\n")
    # Path.expanduser raises for an unknown user.
    return Path(os.path.expanduser(setting)) if setting.strip() else None  # noqa: PTH111


def cache_folder() -> Path:
    """Where builds leave their products."""
    default = Path(path_setting("XDG_CACHE_HOME") or Path.home() / ".cache", "torch_cutlass")
    return (path_setting("TORCH_CUTLASS_CACHE") or default).absolute()
