"""The sizes that kernels are ranked at. Any other size takes the choice of the next above it."""

from .tracing import Ladder

LARGEST = 1 << 31


def _ladder(steps: dict[int, int], per_octave: int) -> Ladder:
    """Powers of two up to 8, then each step up to its size, and then so many rungs to an octave."""
    rungs = [1, 2, 4, 8]
    for last, step in steps.items():
        rungs += range(rungs[-1] + step, last + 1, step)
    while (octave := rungs[-1]) < LARGEST:
        rungs += range(octave + octave // per_octave, 2 * octave + 1, octave // per_octave)
    return tuple(rungs)


# Tiles end at these rungs. With many waves the choice matters less, since stream-K evens them out.
_EVEN = _ladder({64: 8, 256: 16, 768: 32, 2048: 64, 4096: 128, 8192: 256, 16384: 512}, 4)
TOKENS = tuple(sorted({*_EVEN, *range(192, 4096, 192)}))
# For the sides of a weight, most of which are rungs.
FEATURES = _ladder({32: 8, 128: 16, 256: 32, 4096: 64, 16384: 128}, 32)
# For batched products, whose sizes may all change at once.
COARSE = _ladder({16: 8, 64: 16}, 4)
# For tokens along K. A round K splits into even chunks, and so does not stand for those below it.
DEPTHS = tuple(sorted({*COARSE, *(rung - 1 for rung in COARSE if 1024 < rung <= 1 << 17)}))
# For a K that is whole blocks of 128.
BLOCKED_DEPTHS = tuple(128 * rung for rung in _ladder({16: 1, 64: 16}, 4) if 128 * rung <= LARGEST)
OCTAVES = _ladder({}, 1)
# No rung, so each size stands for itself.
EXACT: Ladder = ()
