"""Expands packed weights to a 16-bit type, two to an instruction."""

import struct

from ..catalog.dtypes import DTYPES, FP8_TYPES
from . import ptx
from .control_flow import Value

# The least number whose last place is 1: an integer in its mantissa is added to it for free.
UNIT = {"bf16": 128, "f16": 1024}


def twice(dtype: str, value: float) -> int:
    """A word that holds `value` in both halves."""
    half = struct.pack("<e", value) if dtype == "f16" else struct.pack("<f", value)[2:]
    return int.from_bytes(2 * half, "little")


def pairs_in_word(weight: str) -> int:
    return 16 // DTYPES[weight].bits


class ScaleGroup:
    """Weights of type `weight` that share a scale and a zero point, each given twice in a word."""

    def __init__(self, weight: str, dtype: str, scale: Value, zero: Value) -> None:
        self._weight, self._dtype, self._scale = weight, dtype, scale
        # `_shifted` gives each weight plus this.
        self._shift = {"u4": UNIT[dtype], "s8": (UNIT[dtype] + 128) * (dtype == "f16")}.get(
            weight, 0
        )
        shift = twice(dtype, self._shift)
        # Shifting rounds off a fraction of the zero point, so that comes back as an addend.
        self._zero = ptx.paired("add", dtype, zero, shift)
        lost = ptx.paired("sub", dtype, ptx.paired("sub", dtype, self._zero, shift), zero)
        self._addend = ptx.paired("mul", dtype, lost, scale)

    def expand(self, word: Value, pair: int) -> Value:
        centred = ptx.paired("sub", self._dtype, self._shifted(word, pair), self._zero)
        return ptx.paired("fma", self._dtype, centred, self._scale, self._addend)

    def _shifted(self, word: Value, pair: int) -> Value:
        weight, dtype = self._weight, self._dtype
        if weight in FP8_TYPES:
            halves = ptx.fp8_to_halves(weight, ptx.pick_bytes(word, 0x20 + 0x11 * pair))
            return halves if dtype == "f16" else ptx.pack(dtype, ptx.unpack("f16", [halves]))[0]
        bits = DTYPES[weight].bits
        word >>= bits * pair
        if self._shift:
            # For int8 the shift's own bit 7 flips the sign bit, which adds 128.
            return ptx.masked_xor(word, ((1 << bits) - 1) * 0x10001, twice(dtype, self._shift))
        # bf16 has room for seven bits. The sign bit doubles the unit, and so is worth -128.
        unit = twice(dtype, UNIT[dtype])
        low, sign = (ptx.masked_xor(word, mask, unit) for mask in (0x007F007F, 0x00800080))
        return ptx.paired("sub", dtype, low, sign)
