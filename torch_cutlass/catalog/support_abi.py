"""The structs of csrc/launcher/support_abi.h, field for field. That header documents them."""

from ctypes import Structure, c_int32, c_int64, c_void_p

from .abi import Header, Matrix, Scales

TILE_ROW, TILE_COLUMN, TILE, WHOLE_ROW = range(4)
MAX_WHOLE_ROW_BYTES = 128 << 10


class Quantized(Structure):
    _fields_ = (
        ("values", Matrix),
        ("scales", Matrix),
        ("maxima", c_void_p),
        ("sharing", c_int32),
        ("reserved", c_int32),
    )


class QuantizeArgs(Structure):
    KIND = 5
    _fields_ = (
        ("header", Header),
        ("m", c_int64),
        ("n", c_int64),
        ("source", Matrix),
        ("straight", Quantized),
        ("transposed", Quantized),
        ("global_scale", Matrix),
    )


class ExpandArgs(Structure):
    KIND = 6
    _fields_ = (
        ("header", Header),
        ("k", c_int64),
        ("n", c_int64),
        ("weight", Matrix),
        ("scales", Scales),
        ("out", Matrix),
    )


class RouteArgs(Structure):
    KIND = 7
    _fields_ = (
        ("header", Header),
        ("offs", Matrix),
        ("groups", c_int64),
        ("extent", c_int64),
        ("tile_rows", c_int64),
        ("table", c_void_p),
        ("m", c_int64),
        ("n", c_int64),
        ("zeroed", Matrix * 3),
        ("parts", c_int64),
    )


class TakeArgs(Structure):
    KIND = 8
    _fields_ = (
        ("header", Header),
        ("m", c_int64),
        ("n", c_int64),
        ("source_rows", c_int64),
        ("source", Matrix),
        ("index", Matrix),
        ("weights", Matrix),
        ("out", Matrix),
        ("partners", Matrix),
        ("dots", Matrix),
    )


class CombineArgs(Structure):
    KIND = 9
    _fields_ = (
        ("header", Header),
        ("m", c_int64),
        ("n", c_int64),
        ("source_rows", c_int64),
        ("terms", c_int64),
        ("source", Matrix),
        ("positions", Matrix),
        ("weights", Matrix),
        ("out", Matrix),
        ("bounds", Matrix),
    )
