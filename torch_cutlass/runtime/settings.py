"""The numbers that the launcher reads at each call and puts into the key of its plan cache."""

from ctypes import Structure, c_int64
from itertools import count


class Settings(Structure):
    """Settings of csrc/launcher/ops.cpp."""

    _fields_ = (("options", c_int64), ("generation", c_int64))


SETTINGS = Settings()
_generations = count(1)


def forget_plans() -> None:
    """Have every later call planned anew. The old plans age out of the cache."""
    SETTINGS.generation = next(_generations)
