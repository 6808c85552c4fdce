"""Whether a spec's fields have their types. Their values are printed into C++."""

from collections.abc import Callable
from dataclasses import fields

from ..rule import Rules
from ..spec import KernelSpec, Shape


def _is_size(x: object) -> bool:
    return isinstance(x, int) and abs(x) < 1 << 31


def _all(is_item: Callable[[object], bool], x: object) -> bool:
    return isinstance(x, tuple | list) and all(map(is_item, x))


def _is_word(x: object) -> bool:
    return isinstance(x, str) and x != ""


_TYPES: dict[object, tuple[Callable[[object], bool], str]] = {
    str: (_is_word, "a word"),
    int: (_is_size, "one of the positive integers below 2^31"),
    bool: (lambda x: isinstance(x, int) and x in (0, 1), "True or False"),
    Shape: (lambda x: _all(_is_size, x), "three positive integers below 2^31"),
    tuple[str, ...]: (lambda x: _all(_is_word, x), "a tuple of words"),
}
_TYPES |= {kind | None: _TYPES[kind] for kind in (str, int, Shape)}


def field_types(spec: KernelSpec) -> Rules:
    for field in fields(spec):
        value, (is_right, wanted) = getattr(spec, field.name), _TYPES[field.type]
        yield value is field.default or is_right(value), f"{field.name} must be {wanted}"
