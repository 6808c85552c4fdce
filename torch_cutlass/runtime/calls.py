"""A call as the launcher's cache sees it. csrc/launcher/call.cpp writes the keys read here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from math import prod
from typing import Any, NamedTuple

import torch

from ..planner.problem import Options
from ..planner.tracing import is_tracing
from ..planner.views import TMA_ALIGNMENT_BYTES
from .options import numbered_options

_LETTERS = {"Tensor": "T", "float": "F", "int": "I", "bool": "B", "str": "S", "ScalarType": "D"}
_WHOLE_TYPES = {"I": int, "B": bool}
# The stable ABI's numbers. The dispatcher sends a call with any other device elsewhere.
_DEVICE_TYPES = {0: "cpu", 1: "cuda"}


class ArgumentError(ValueError, TypeError):
    """A fault that only the launcher's key shows. The op raises it as a RuntimeError."""


@dataclass(frozen=True)
class Operand:
    """All that a plan may know of a tensor."""

    device: torch.device
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Operand":
        offset_bytes = int(tensor.storage_offset()) * tensor.element_size()
        misalignment = (offset_bytes if tensor.is_meta else tensor.data_ptr()) % TMA_ALIGNMENT_BYTES
        return cls(tensor.device, tensor.dtype, tuple(tensor.shape), tensor.stride(), misalignment)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return prod(self.shape)

    def stand_in(self) -> "torch.Tensor | Operand":
        """For an op's check. No tensor can hold a trace's sizes, so the check then gets this."""
        if is_tracing():
            return self
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


class Call(NamedTuple):
    # By name, with an Operand for each tensor.
    arguments: dict[str, Any]
    # Bytes from a mutated tensor to another, for each such pair whose address ranges meet.
    distances: dict[tuple[str, str], int]
    options: Options
    # SMs that PyTorch asks every product to leave free.
    sm_carveout: int = 0
    # Whether the stream is of a context other than the device's primary one, such as a green one.
    is_partitioned: bool = False

    @property
    def operands(self) -> dict[str, Operand]:
        return {name: x for name, x in self.arguments.items() if isinstance(x, Operand)}


def signature_of(schema: torch.FunctionSchema) -> str:
    """A letter for each argument, in lower case if it may be None."""
    letters = []
    for argument in schema.arguments:
        declared = str(argument.real_type)
        kind = declared.removeprefix("Optional[").removesuffix("]")
        if kind not in _LETTERS:
            raise TypeError(f"{schema.name}: the launcher takes {list(_LETTERS)}, not {declared}")
        letter = "M" if argument.is_write else _LETTERS[kind]
        letters.append(letter if kind == declared else letter.lower())
    return "".join(letters)


def read_call(
    schema: torch.FunctionSchema,
    form: Sequence[int],
    axes: Sequence[int],
    floats: Sequence[float],
    dtype_codes: Mapping[torch.dtype, int],
) -> Call:
    words, axis_words = iter(form), iter(axes)
    dtypes = {code: dtype for dtype, code in dtype_codes.items()}
    names = [argument.name for argument in schema.arguments]
    letters = dict(zip(names, signature_of(schema).upper(), strict=True))

    def read_dtype(name: str) -> torch.dtype:
        if (dtype := dtypes.get(next(words))) is None:
            raise ArgumentError(f"{schema.name}: no kernel takes the dtype of {name}")
        return dtype

    def read_argument(name: str, value: float) -> Any:
        if not next(words):
            return None
        if letters[name] == "F":
            next(words)  # Whether it is 0, 1 or another whole number, which `value` also tells.
            return value
        if letters[name] in _WHOLE_TYPES:
            return _WHOLE_TYPES[letters[name]](next(words))
        if letters[name] == "S":
            return bytes(islice(words, next(words))).decode()
        if letters[name] == "D":
            return read_dtype(name)
        device, dtype = _read_device(words), read_dtype(name)
        misalignment, rank = islice(words, 2)
        own = tuple(islice(axis_words, 2 * rank))
        if missing_bytes := next(words):
            raise ArgumentError(
                f"{schema.name.replace('::', '.')}: the storage of {name} was freed or shrunk, and "
                f"lacks {missing_bytes} bytes for its shape {own[::2]}; restore it before the call"
            )
        return Operand(device, dtype, own[::2], own[1::2], misalignment)

    arguments = {name: read_argument(name, x) for name, x in zip(names, floats, strict=True)}
    distances = _read_distances(words, letters)
    options_number, allow_tf32, sm_carveout, partition, _generation = words
    options = numbered_options(options_number, bool(allow_tf32))
    return Call(arguments, distances, options, sm_carveout, bool(partition))


def _read_distances(words: Iterator[int], letters: Mapping[str, str]) -> dict[tuple[str, str], int]:
    distances = {}
    for pair in ((a, b) for a in letters if letters[a] == "M" for b in letters if b != a):
        spans_meet, distance = islice(words, 2)
        if spans_meet:
            distances[pair] = distance
    return distances


def _read_device(words: Iterator[int]) -> torch.device:
    code, index = islice(words, 2)
    kind = _DEVICE_TYPES[code]
    return torch.device(kind, index) if index >= 0 else torch.device(kind)
