"""The C interface of csrc/launcher."""

from collections.abc import Callable, Sequence
from ctypes import (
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
    py_object,
    sizeof,
)
from functools import cache, cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, NoReturn

import torch

from ..catalog import abi
from ..catalog.features import launcher_stamp
from ..catalog.manifest import LAUNCHER_FILE
from ..compat import hidden_from_dynamo
from ..host import driver
from ..planner.plan import FINISH, LAUNCHER_ENTRIES, Plan, Step
from ..planner.tracing import value_of
from . import packs
from .libraries import REBUILD, LibraryError, c_array, library_folder, open_library
from .options import allows_tf32
from .settings import SETTINGS

# Equal to kProtocolVersion in csrc/launcher/ops.cpp.
PROTOCOL_VERSION = 6
# For each op. A plan with its key takes about 2 KB.
CACHED_PLANS = 4096


class Key(NamedTuple):
    """csrc/launcher/call.h has the layout."""

    form: tuple[int, ...]
    axes: Sequence[int]


class Miss(NamedTuple):
    """A call that the launcher has no program for."""

    key: Key
    # With its leading axes as rows, if the op allows that.
    folded: Key
    # For each argument, its value if it is a float.
    floats: Sequence[float]
    # The addresses of the op's ChoiceTables, and of the Program to fill in.
    tables: int
    program: int


# Fills in the program, and returns whether that is the folded call's.
Planner = Callable[[Miss], bool]

_WORDS = POINTER(c_int64)
# An address and a count.
_ARRAY = c_void_p, c_int64
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "tc_set_carrier": (None, py_object),
    "tc_register_op": (c_bool, *[c_char_p] * 4, *_ARRAY, py_object, py_object, c_void_p, c_int64),
    "tc_add_buffer": (None, c_void_p, c_int32, c_int64, _WORDS, _WORDS),
    "tc_add_step": (None, c_void_p, c_char_p, c_void_p, c_void_p, c_int64, _WORDS, c_int64),
    "tc_set_error": (None, c_void_p, c_char_p),
    "tc_new_table": (c_void_p,),
    "tc_delete_table": (None, c_void_p),
    "tc_put_table": (None, c_void_p, *_ARRAY, c_void_p),
    "tc_select": (c_int64, c_void_p, _WORDS, _WORDS),
    "tc_assign": (None, c_void_p, _WORDS, c_int64),
    "tc_bind": (c_bool, c_void_p, _WORDS, c_void_p),
    "tc_draft": (c_void_p, c_void_p, *_ARRAY, *_ARRAY),
    "tc_add_selector": (None, c_void_p, c_int64, *_ARRAY),
    "tc_add_template": (None, c_void_p, _WORDS, c_int64, *_ARRAY),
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
        self,
        op: str,
        dispatch_key: str,
        signature: str,
        folding_ranks: Sequence[tuple[int, int]],
        planner: Planner,
    ) -> None:
        """Give "namespace::name" a kernel that runs plans."""

        @hidden_from_dynamo
        def plan(*words: int) -> bool:
            *spans, values, tables, program = words
            pairs = zip(spans[::2], spans[1::2], strict=True)
            arrays = [tuple(cast(address, _WORDS)[:length]) for address, length in pairs]
            floats = cast(values, POINTER(c_double))[: len(signature)]
            try:
                return planner(Miss(Key(*arrays[:2]), Key(*arrays[2:]), floats, tables, program))
            except Exception as error:
                if not is_refusal(error):
                    raise
                message = str(error) or repr(error)
                self.library.tc_set_error(program, message.encode(errors="replace"))
                return False

        callbacks = plan, allows_tf32
        _callbacks.append((callbacks, SETTINGS, Carrier))
        texts = (text.encode() for text in (*op.split("::"), dispatch_key, signature))
        ranks = _words([rank for pair in folding_ranks for rank in pair]), len(folding_ranks)
        settings = byref(SETTINGS), CACHED_PLANS
        if not self.library.tc_register_op(*texts, *ranks, *callbacks, *settings):
            raise LibraryError(f"the launcher could not register {op}; {REBUILD}")

    def entry(self, step: Step) -> c_void_p:
        name = step.entry
        library = self.library if name in LAUNCHER_ENTRIES else packs.library_of(name)
        if name == FINISH:
            library = packs.finish_library(step.arguments.epilogue.id) or library
        return cast(library[f"tc_{name}"], c_void_p)

    def preload(self, plan: Plan, device: int) -> None:
        """Spares a later call the loading of a `dsl` kernel. That call reports any failure."""
        step = next((each for each in plan.steps if each.entry == plan.kernel), None)
        if step and plan.family == "dsl":
            arguments = abi.GemmArgs.from_buffer_copy(step.arguments)
            arguments.header.device, arguments.schedule.workers = device, 0
            CFUNCTYPE(c_int, c_void_p)(self.entry(step).value or 0)(byref(arguments))

    def occupancy_probe(self, device: int) -> int:
        """The CUfunction of an empty kernel in the current context, which is on `device`."""
        function = c_void_p()
        if status := self.library.tc_occupancy_probe(byref(function)):
            raise LibraryError(
                f"the launcher cannot run on cuda:{device} (CUDA error {status}); it needs a "
                "CUDA 13 driver and a GPU of an architecture that `torch-cutlass info` lists"
            )
        return function.value or 0

    def fill(self, program: int, plan: Plan, names: Sequence[str]) -> None:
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
    return c_array(c_int64, [value_of(each) for each in values])


def is_refusal(error: Exception) -> bool:
    """A refusal is thrown by the launcher, so that callers in C++ get its message too.

    Any other exception, such as a signal handler's, keeps its type.
    """
    kind, package = type(error), __name__.partition(".")[0]
    return kind is RuntimeError or kind.__module__.startswith(f"{package}.")
