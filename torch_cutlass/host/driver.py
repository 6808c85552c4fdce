"""Asks NVIDIA's driver itself: the torch in pip's isolated build may be one that sees no GPU."""

from ctypes import CDLL, PyDLL, byref, c_char_p, c_int
from functools import cache

CUDA_MAJOR = 13
# The first release of the driver that supports CUDA_MAJOR.
FIRST_RELEASE = 580
LIBRARY = "libcuda.so.1"
# The CUdevice_attribute of each part of the compute capability.
_MAJOR, _MINOR = 75, 76
# For `forbids_tf32`, which runs at every TF32 call. `os.environ.get` is several times slower.
_getenv = PyDLL(None).getenv
_getenv.restype = c_char_p


def cuda_version() -> tuple[int, int] | None:
    """The latest that the driver supports. Asking does not initialise CUDA."""
    number = _ask("cuDriverGetVersion")
    return (number // 1000, number % 1000 // 10) if number else None


def why_too_old() -> str | None:
    version = cuda_version()
    if version is None or version[0] >= CUDA_MAJOR:
        return None
    return (
        f"the NVIDIA driver supports CUDA {version[0]}.{version[1]}, and the kernels need CUDA "
        f"{CUDA_MAJOR}; update the driver to release {FIRST_RELEASE} or later"
    )


def forbids_tf32() -> bool:
    """NVIDIA's switch for all of its libraries, which overrides what a program asks of them."""
    return bool(_getenv(b"NVIDIA_TF32_OVERRIDE") == b"0")


def visible_capabilities() -> list[str]:
    """Such as "9.0", for each GPU that CUDA_VISIBLE_DEVICES leaves."""
    library = _open(LIBRARY)
    if library is None or library.cuInit(0):
        return []
    devices = (_ask("cuDeviceGet", index) for index in range(_ask("cuDeviceGetCount")))
    return [
        ".".join(str(_ask("cuDeviceGetAttribute", part, device)) for part in (_MAJOR, _MINOR))
        for device in devices
    ]


def _ask(function: str, *arguments: int) -> int:
    """0 if there is no driver, or it has no answer."""
    library, answer = _open(LIBRARY), c_int()
    return 0 if library is None or library[function](byref(answer), *arguments) else answer.value


@cache
def _open(name: str) -> CDLL | None:
    try:
        return CDLL(name)
    except OSError:
        return None
