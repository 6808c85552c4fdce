"""The structs of csrc/kernels/blas3_abi.h and csrc/launcher/mirror.cu, which document them."""

from ctypes import Structure, c_double, c_int32, c_int64

from .abi import Header, Matrix

SYMMETRIC, SYMMETRISED, TRIANGULAR, UNIT_TRIANGULAR, GENERAL = range(5)


class Blas3Args(Structure):
    KIND = 11
    _fields_ = (
        ("header", Header),
        ("batch", c_int64),
        ("m", c_int64),
        ("n", c_int64),
        ("k", c_int64),
        ("a", Matrix),
        ("b", Matrix),
        ("out", Matrix),
        ("alpha", c_double),
    )


class MirrorArgs(Structure):
    KIND = 12
    _fields_ = (
        ("header", Header),
        ("batch", c_int64),
        ("m", c_int64),
        ("n", c_int64),
        ("source", Matrix),
        ("c", Matrix),
        ("out", Matrix),
        ("beta", c_double),
        ("form", c_int32),
        ("is_hermitian", c_int32),
        ("conjugates", c_int32),
        ("reserved", c_int32),
    )
