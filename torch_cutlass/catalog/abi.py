"""The argument structs of csrc/abi.h, field for field. That header documents them."""

from ctypes import Structure, c_double, c_int32, c_int64, c_uint32, c_void_p

VERSION = 2
MAX_COPY_RANK = 16
MAX_PORTS = 22
MAX_GROUPS = 1024
GROUP_ENTRY_BYTES = 16


class Header(Structure):
    _fields_ = (
        ("version", c_uint32),
        ("size", c_uint32),
        ("kind", c_int32),
        ("device", c_int32),
        ("stream", c_void_p),
        ("dependent_launch", c_int32),
        ("reserved", c_int32),
    )


class Matrix(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("batch_stride", c_int64),
        ("row_stride", c_int64),
        ("column_stride", c_int64),
        ("dtype", c_int32),
        ("is_conjugate", c_int32),
    )


class Epilogue(Structure):
    _fields_ = (
        ("id", c_int64),
        ("activation", c_int32),
        ("reserved", c_int32),
        ("alpha", c_double),
        ("beta", c_double),
        ("bias", Matrix),
        ("c", Matrix),
        ("out", Matrix),
        ("ports", Matrix * MAX_PORTS),
    )


class Schedule(Structure):
    _fields_ = (
        ("workers", c_int32),
        ("along_m", c_int32),
        ("group", c_int32),
        ("whole_tiles", c_int32),
        ("stream_k_workers", c_int32),
        ("tma_stores", c_int32),
        ("partials", c_void_p),
        ("counters", c_void_p),
        ("cluster_split", c_int32),
        ("is_dynamic", c_int32),
    )


class Scales(Structure):
    _fields_ = (
        ("a", Matrix),
        ("b", Matrix),
        ("zeros", Matrix),
        ("k_shift", c_int32),
        ("n_shift", c_int32),
    )


class Groups(Structure):
    _fields_ = (
        ("table", c_void_p),
        ("index", Matrix),
        ("source_rows", c_int64),
        ("workspace", c_void_p),
    )


class GemmArgs(Structure):
    KIND = 1
    _fields_ = (
        ("header", Header),
        ("batch", c_int64),
        ("m", c_int64),
        ("n", c_int64),
        ("k", c_int64),
        ("a", Matrix),
        ("b", Matrix),
        ("b_up", Matrix),
        ("epilogue", Epilogue),
        ("schedule", Schedule),
        ("scales", Scales),
        ("groups", Groups),
        ("global_scale", Matrix),
    )


class FinishArgs(Structure):
    KIND = 2
    _fields_ = (
        ("header", Header),
        ("batch", c_int64),
        ("m", c_int64),
        ("n", c_int64),
        ("terms", c_int64),
        ("term_stride", c_int64),
        ("takes_maximum", c_int32),
        ("strip_rows", c_int32),
        ("product", Matrix),
        ("product_up", Matrix),
        ("epilogue", Epilogue),
    )


class CopyArgs(Structure):
    KIND = 3
    _fields_ = (
        ("header", Header),
        ("source", c_void_p),
        ("target", c_void_p),
        ("element_bytes", c_int32),
        ("rank", c_int32),
        ("sizes", c_int64 * MAX_COPY_RANK),
        ("source_strides", c_int64 * MAX_COPY_RANK),
        ("target_strides", c_int64 * MAX_COPY_RANK),
    )


class ClearArgs(Structure):
    KIND = 4
    _fields_ = (("header", Header), ("words", c_void_p), ("count", c_int64))
