"""Sizes for the cases of `verify` that the emulator gets through quickly."""

from torch_cutlass.testing.cases import Size, Sizes, gemm, grouped, quantized
from torch_cutlass.testing.cases.grouped import Routed, Routings

SMALL = Sizes(Size(40, 48, 24), Size(9, 11, 13), Size(5, 16, 8, (3,)), Size(3, 8, 520))
SMALL_NARROW = Sizes(Size(40, 48, 24), Size(9, 11, 13), Size(5, 130, 130), Size(3, 8, 520))
SMALL_ROUTINGS = Routings(
    Routed((0, 1, 30), Size(40, 48, 24)),
    Routed((-5, 8, -1, 99), Size(9, 11, 13)),
    Routed((3, 0, 1), Size(5, 136, 144)),
    Routed((1, 0, 2), Size(4, 8, 16)),
    Routed((2,), Size(3, 8, 264)),
    Routed((0,), Size(4, 8, 16)),
)


def shrink_cases(monkeypatch):
    for name in ("LARGE", "DECODE", "BLACKWELL"):
        monkeypatch.setattr(gemm, name, SMALL)
        monkeypatch.setattr(quantized, name, SMALL_NARROW)
    for name in ("GEMV", "SMALL"):
        monkeypatch.setattr(gemm, name, SMALL)
    monkeypatch.setattr(grouped, "ROUTINGS", SMALL_ROUTINGS)
