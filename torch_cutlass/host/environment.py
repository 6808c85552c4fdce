"""Paths that the environment names."""

import os
from pathlib import Path


def path_setting(variable: str) -> Path | None:
    """A file of settings, unlike a shell, leaves `~` as it is, and may end its lines in CRLF."""
    setting = os.environ.get(variable, "").rstrip("\r\n")
    # Path.expanduser raises for an unknown user.
    return Path(os.path.expanduser(setting)) if setting.strip() else None  # noqa: PTH111
