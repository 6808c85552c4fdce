"""The C interface of csrc/launcher."""

from collections.abc import Callable, Sequence
from ctypes import (
    POINTER,
    Array,
    byref,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_int64,
    c_void_p,
    cast,
    py_object,
    sizeof,
)
from functools import cache, cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

import torch

from ..catalog import abi
from ..catalog.features import launcher_stamp
from ..catalog.manifest import LAUNCHER_FILE
from ..compat import hidden_from_dynamo
from ..host import driver
from ..planner.plan import FINISH, LAUNCHER_ENTRIES, Plan, Step
from . import packs
from .libraries import REBUILD, LibraryError, library_folder, open_library
from .options import allows_tf32
from .settings import SETTINGS

# Equal to kProtocolVersion in csrc/launcher/ops.cpp.
PROTOCOL_VERSION = 5
# For each op. A plan with its key takes about 2 KB.
CACHED_PLANS = 4096

# From a call's key and, for each argument, its value if it is a float.
Planner = Callable[[Sequence[int], Sequence[float]], Plan]

_WORDS = POINTER(c_int64)
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "tc_set_carrier": (None, py_object),
    "tc_register_op": (c_bool, *[c_char_p] * 4, py_object, py_object, c_void_p, c_int64),
    "tc_add_buffer": (None, c_void_p, c_int32, c_int64, _WORDS, _WORDS),
    "tc_add_step": (None, c_void_p, c_char_p, c_void_p, c_void_p, c_int64, _WORDS, c_int64),
    "tc_set_error": (None, c_void_p, c_char_p),
    "tc_occupancy_probe": (c_int, POINTER(c_void_p)),
}
# The launcher may call these for as long as the process lives.
_callbacks: list[object] = []


class Carrier:
    """Raises an exception when `isinstance` looks at it. csrc/launcher/python.cpp says why."""

    @hidden_from_dynamo
    def __init__(self, error: BaseException, traceback: TracebackType | None = None) -> None:
        self.errors = [error.with_traceback(traceback)]

    @property  # type: ignore[misc]
    @hidden_from_dynamo
    def __class__(self) -> NoReturn:  # type: ignore[override]
        # This frame joins the traceback, and must not keep the exception in a cycle.
        raise self.errors.pop()


class Launcher:
    def __init__(self, path: Path) -> None:
        self.library = open_library(path)
        # Its kernels serve every pack, so it must match this release exactly.
        for symbol, result, wanted in (
            ("tc_protocol_version", c_int, PROTOCOL_VERSION),
            ("tc_abi_version", c_int, abi.VERSION),
            ("tc_launcher_stamp", c_char_p, launcher_stamp().encode()),
        ):
            if self.library.constant(symbol, result) != wanted:
                raise LibraryError(f"{path} is from another release of torch_cutlass; {REBUILD}")
        for symbol, (result, *parameters) in _PROTOTYPES.items():
            function = getattr(self.library, symbol)
            function.restype, function.argtypes = result, parameters
        self.library.tc_set_carrier(Carrier)

    @cached_property
    def dtype_codes(self) -> dict[torch.dtype, int]:
        """The stable ABI's number for each dtype. PyTorch's symbols are found through ours."""
        return {
            dtype: self.library[symbol]()
            for name, dtype in vars(torch).copy().items()
            if isinstance(dtype, torch.dtype)
            for symbol in (f"aoti_torch_dtype_{name}", f"torch_dtype_{name}")
            if hasattr(self.library, symbol)
        }

    def install(
        self, op: str, dispatch_key: str, signature: str, names: Sequence[str], planner: Planner
    ) -> None:
        """Give "namespace::name", whose arguments are `names`, a kernel that runs plans."""

        @hidden_from_dynamo
        def plan(key: int, length: int, values: int, program: int) -> None:
            words, floats = cast(key, _WORDS), cast(values, POINTER(c_double))
            try:
                self._fill(program, planner(words[:length], floats[: len(names)]), names)
            except Exception as error:
                if not _is_refusal(error):
                    raise
                message = str(error) or repr(error)
                self.library.tc_set_error(program, message.encode(errors="replace"))

        callbacks = plan, allows_tf32
        _callbacks.append((callbacks, SETTINGS, Carrier))
        texts = (text.encode() for text in (*op.split("::"), dispatch_key, signature))
        if not self.library.tc_register_op(*texts, *callbacks, byref(SETTINGS), CACHED_PLANS):
            raise LibraryError(f"the launcher could not register {op}; {REBUILD}")

    def entry(self, step: Step) -> c_void_p:
        name = step.entry
        library = self.library if name in LAUNCHER_ENTRIES else packs.library_of(name)
        if name == FINISH:
            library = packs.finish_library(step.arguments.epilogue.id) or library
        return cast(library[f"tc_{name}"], c_void_p)

    def occupancy_probe(self, device: int) -> int:
        """The CUfunction of an empty kernel in the current context, which is on `device`."""
        function = c_void_p()
        if status := self.library.tc_occupancy_probe(byref(function)):
            raise LibraryError(
                f"the launcher cannot run on cuda:{device} (CUDA error {status}); it needs a "
                "CUDA 13 driver and a GPU of an architecture that `torch-cutlass info` lists"
            )
        return function.value or 0

    def _fill(self, program: int, plan: Plan, names: Sequence[str]) -> None:
        buffers = (*plan.results, *plan.workspace)
        for buffer in buffers:
            dtype = getattr(torch, buffer.dtype.torch_name)
            # PyTorch's deterministic mode fills new tensors, and raises if they are FP4.
            code = self.dtype_codes[torch.uint8 if dtype == torch.float4_e2m1fn_x2 else dtype]
            shape, strides = _words(buffer.shape), _words(buffer.strides)
            self.library.tc_add_buffer(program, code, len(shape), shape, strides)
        sources = {name: i for i, name in enumerate([*names, *(b.name for b in buffers)])}
        for step in plan.steps:
            pairs = [word for r in step.relocations for word in (r.position, sources[r.source])]
            self.library.tc_add_step(
                *(program, step.entry.encode(), self.entry(step)),
                *(byref(step.arguments), sizeof(step.arguments)),
                *(_words(pairs), len(step.relocations)),
            )


@cache
def installed_launcher() -> Launcher:
    if reason := driver.why_too_old():
        raise LibraryError(reason)
    return Launcher(library_folder() / LAUNCHER_FILE)


def _words(values: Sequence[int]) -> "Array[c_int64]":
    return (c_int64 * len(values))(*values)


def _is_refusal(error: Exception) -> bool:
    """A refusal is thrown by the launcher, so that callers in C++ get its message too.

    Any other exception, such as a signal handler's, keeps its type.
    """
    kind, package = type(error), __name__.partition(".")[0]
    return kind is RuntimeError or kind.__module__.startswith(f"{package}.")
