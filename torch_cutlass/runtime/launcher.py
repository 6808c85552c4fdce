"""The C interface of csrc/launcher."""

from collections.abc import Callable, Sequence
from ctypes import (
    CDLL,
    CFUNCTYPE,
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
    sizeof,
)
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

from ..catalog import abi
from ..catalog.manifest import LAUNCHER_FILE
from ..compat import hidden_from_dynamo
from ..host import driver
from ..planner.plan import LAUNCHER_ENTRIES, Plan
from . import packs
from .libraries import REBUILD, LibraryError, library_folder, open_library
from .options import allows_tf32
from .settings import SETTINGS

# Equal to kProtocolVersion in csrc/launcher/ops.cpp.
PROTOCOL_VERSION = 4
# For each op. A plan with its key takes about 2 KB.
CACHED_PLANS = 4096

# From a call's key and, for each argument, its value if it is a float.
Planner = Callable[[Sequence[int], Sequence[float]], Plan]

_WORDS = POINTER(c_int64)
_PlanCallback = CFUNCTYPE(None, _WORDS, c_int64, POINTER(c_double), c_void_p)
_Tf32Callback = CFUNCTYPE(None, _WORDS)
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "tc_register_op": (c_bool, *[c_char_p] * 4, _PlanCallback, _Tf32Callback, c_void_p, c_int64),
    "tc_add_buffer": (None, c_void_p, c_int32, c_int64, _WORDS, _WORDS),
    "tc_add_step": (None, c_void_p, c_char_p, c_void_p, c_void_p, c_int64, _WORDS, c_int64),
    "tc_set_error": (None, c_void_p, c_char_p),
    "tc_occupancy_probe": (c_int, c_int, POINTER(c_void_p)),
}
# The launcher may call these for as long as the process lives.
_callbacks: list[object] = []


class Launcher:
    def __init__(self, path: Path) -> None:
        self.library: CDLL = open_library(path)
        versions = {"tc_protocol_version": PROTOCOL_VERSION, "tc_abi_version": abi.VERSION}
        for symbol, version in versions.items():
            if not hasattr(self.library, symbol) or self.library[symbol]() != version:
                raise LibraryError(f"{path} is from another release of torch_cutlass; {REBUILD}")
        for symbol, (result, *parameters) in _PROTOTYPES.items():
            function = getattr(self.library, symbol)
            function.restype, function.argtypes = result, parameters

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
        def plan(key: Any, length: int, floats: Any, program: int) -> None:
            try:
                self._fill(program, planner(key[:length], floats[: len(names)]), names)
                message = ""
            except Exception as error:  # It cannot pass through C.
                message = str(error) or repr(error)
            self.library.tc_set_error(program, message.encode(errors="replace"))

        callbacks = _PlanCallback(plan), _Tf32Callback(_read_tf32)
        _callbacks.append((callbacks, SETTINGS))
        texts = (text.encode() for text in (*op.split("::"), dispatch_key, signature))
        if not self.library.tc_register_op(*texts, *callbacks, byref(SETTINGS), CACHED_PLANS):
            raise LibraryError(f"the launcher could not register {op}; {REBUILD}")

    def entry(self, name: str) -> c_void_p:
        library = self.library if name in LAUNCHER_ENTRIES else packs.library_of(name)
        return cast(library[f"tc_{name}"], c_void_p)

    def occupancy_probe(self, device: int) -> int:
        """The CUfunction of an empty kernel. Leaves `device` current."""
        function = c_void_p()
        if status := self.library.tc_occupancy_probe(device, byref(function)):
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
                *(program, step.entry.encode(), self.entry(step.entry)),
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


@hidden_from_dynamo
def _read_tf32(allowed: Any) -> None:
    allowed[0] = allows_tf32()
