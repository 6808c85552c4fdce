"""The struct of csrc/kernels/sparse_abi.h, field for field. That header documents it."""

from ctypes import Structure, c_int64

from .abi import Header, Matrix, Schedule


class SparseArgs(Structure):
    KIND = 13
    _fields_ = (
        ("header", Header),
        ("m", c_int64),
        ("n", c_int64),
        ("k", c_int64),
        ("values", Matrix),
        ("meta", Matrix),
        ("b", Matrix),
        ("bias", Matrix),
        ("out", Matrix),
        ("schedule", Schedule),
    )
