"""Whether strided tensors share memory. Exact, so interleaved windows of a buffer are disjoint."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from .calls import Operand

# A stride, and the least and the greatest multiple of it that may be taken.
_Term = tuple[int, int, int]


def overlaps_itself(x: Operand) -> bool:
    """Whether two indices, which first differ on some axis, name one element."""
    axes = sorted(zip(x.strides, x.shape, strict=True), reverse=True)
    # The usual case, which a trace can follow for any sizes.
    if all(outer >= size * inner for (outer, _), (inner, size) in pairwise([*axes, (1, 1)])):
        return False
    free = [(stride, 1 - size, size - 1) for stride, size in axes]
    return 0 not in x.shape and any(
        size > 1 and _can_sum([(stride, 1, size - 1), *free[axis + 1 :]], 0)
        for axis, (stride, size) in enumerate(axes)
    )


def overlap(x: Operand, y: Operand, distance: int) -> bool:
    """Whether a byte belongs to both, when `y` starts `distance` bytes after `x`."""
    backwards = [(stride, -most, 0) for stride, _, most in _byte_terms(y)]
    return _can_sum([*_byte_terms(x), *backwards], distance)


def _byte_terms(x: Operand) -> list[_Term]:
    width = x.dtype.itemsize
    axes = zip(x.strides, x.shape, strict=True)
    return [(1, 0, width - 1), *((stride * width, 0, size - 1) for stride, size in axes)]


def _can_sum(terms: Iterable[_Term], total: int) -> bool:
    """Takes the strides from the largest down, which in usual layouts leaves one or two ways."""
    least: dict[int, int] = defaultdict(int)
    most: dict[int, int] = defaultdict(int)
    for stride, low, high in terms:
        least[stride] += low
        most[stride] += high
    strides = sorted(filter(None, least))
    remainders = {total}
    while strides:
        stride = strides.pop()
        low, high = (sum(s * bound[s] for s in strides) for bound in (least, most))
        remainders = {
            rest - count * stride
            for rest in remainders
            for count in range(
                max(least[stride], -((high - rest) // stride)),
                min(most[stride], (rest - low) // stride) + 1,
            )
        }
    return 0 in remainders
