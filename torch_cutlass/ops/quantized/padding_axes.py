"""How a packed weight, or 2:4 metadata, says in its shape how much of its K is padding.

Both are `(rows, blocks, bytes)`. The last axis is split into `(*digits, rest)`, where the digits
spell `padding + 1` in bijective base 2: each is 1 or 2, and the most significant comes first.
No byte moves, and a shape outlasts every copy, slice and file. With no digits, nothing is said.
"""

from math import prod

from torch import Tensor


def with_padding(shape: tuple[int, int, int], padding: int) -> tuple[int, ...]:
    """64 bytes are enough for a padding of up to 127."""
    digits: list[int] = []
    number = int(padding) + 1
    while number:
        number, remainder = divmod(number - 1, 2)
        digits.insert(0, remainder + 1)
    return *shape[:2], *digits, shape[2] // prod(digits)


def padding_of(x: Tensor) -> int | None:
    number = 0
    for digit in x.shape[2:-1]:
        number = 2 * number + digit
    return number - 1 if x.dim() > 3 else None


def plain_shape(x: Tensor) -> tuple[int, ...]:
    """That of `x.flatten(2)`, if it has so many axes."""
    return (*x.shape[:2], prod(x.shape[2:])) if x.dim() > 3 else tuple(x.shape)
