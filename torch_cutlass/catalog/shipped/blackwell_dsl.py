"""Our own Blackwell kernels that a default build compiles."""

from .rows import Row

ROWS: tuple[Row, ...] = ()
