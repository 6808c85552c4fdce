"""Warnings that a process gives only once."""

import warnings

_given: dict[str, object] = {}


class NeverRunWarning(UserWarning):
    """The kernels for this GPU's architecture have been compiled, but never run."""


def warn_once(message: str, category: type[Warning]) -> None:
    """Where warnings are errors it raises, but also only once: the same call then succeeds."""
    token = object()
    # One step, so that racing threads cannot both be first.
    if _given.setdefault(message, token) is token:
        warnings.warn(message, category, stacklevel=3)
