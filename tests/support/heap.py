"""How much the C heap has handed out."""

from ctypes import CDLL, Structure, c_size_t


class _Mallinfo(Structure):
    _fields_ = (
        ("_counts", c_size_t * 4),
        ("mapped_bytes", c_size_t),
        ("_small", c_size_t * 2),
        ("used_bytes", c_size_t),
        ("_free", c_size_t * 2),
    )


_LIBC = CDLL(None)


def heap_bytes():
    mallinfo = _LIBC.mallinfo2
    mallinfo.restype = _Mallinfo
    info = mallinfo()
    return info.used_bytes + info.mapped_bytes
