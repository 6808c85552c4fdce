"""The structs of csrc/kernels/conv/arguments.h, field for field. That header documents them."""

from ctypes import Structure, c_int32, c_int64, c_void_p
from math import prod

from .abi import Header, Matrix


def _integers(names: str) -> tuple[tuple[str, type[c_int32]], ...]:
    return tuple((name, c_int32) for name in names.split())


class ConvAxis(Structure):
    _fields_ = _integers("x_size y_size weight_size taps start stride dilation first_tap tap_step")


class ConvTensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("group", c_int64),
        ("outer", c_int64),
        ("spatial", c_int64 * 3),
        ("channel", c_int64),
        *_integers("dtype reserved"),
    )


class ConvArgs(Structure):
    KIND = 10
    _fields_ = (
        ("header", Header),
        *_integers("batch groups channels filters"),
        ("axes", ConvAxis * 3),
        *_integers("activation out_bits workers splits split_steps first_part summed_parts"),
        ("parts", c_void_p),
        *((name, ConvTensor) for name in ("x", "weight", "y")),
        ("scale", Matrix),
        ("bias", Matrix),
    )

    # A printed plan shows each sample's GEMM.
    m = property(lambda self: prod(axis.y_size for axis in self.axes))
    n = property(lambda self: self.groups * self.filters)
    k = property(lambda self: self.channels * prod(axis.taps for axis in self.axes))


class NibblesArgs(Structure):
    KIND = 15
    _fields_ = (("header", Header), ("source", c_void_p), ("target", c_void_p), ("count", c_int64))
