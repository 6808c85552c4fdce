"""Writes docs/api.md from the docstrings of the public names. `make docs` runs it."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor

import torch_cutlass
from torch_cutlass import custom, nn

PAGE = Path(__file__).with_name("api.md")
WIDTH = 100
METHODS = re.compile(r"from_\w+|forward|dequantize|build|explain")
HEAD = """# API reference

`make docs` writes this page from the docstrings. [The manual](../README.md#manual) has the
examples, the promises and the limits, and [the glossary](glossary.md) has the terms.
"""


def public_names(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """Each class is followed by those of its methods that are for users."""
    for name in sorted(module.__all__, key=str.lower):
        value = getattr(module, name)
        if name.startswith("__") or inspect.ismodule(value):
            continue
        yield name, value
        for member in vars(value) if inspect.isclass(value) else ():
            method = getattr(value, member)
            if METHODS.fullmatch(member) and method.__doc__:
                yield f"{name}.{member}", method


def docstring(name: str, value: Any) -> str:
    """Its own, not an inherited one. A constant has the comment above its assignment."""
    if callable(value):
        return inspect.cleandoc(value.__doc__ or "")
    sources = Path(torch_cutlass.__file__).parent.rglob("*.py")
    found = (re.search(rf"^# (.*)\n{name}\b", x.read_text("utf-8"), re.MULTILINE) for x in sources)
    return next((match[1] for match in found if match), "")


def _signature(name: str, value: Any) -> str:
    found = inspect.signature(value)
    bare = [x.replace(annotation=x.empty) for x in found.parameters.values() if x.name != "self"]
    text = str(found.replace(parameters=bare, return_annotation=found.empty)).replace("'", '"')
    # A long default, such as the list of all ops, changes with the catalog.
    text = re.sub(r"=\([^)]{40,}\)", "=...", text)
    lines = textwrap.fill(name + text, WIDTH, subsequent_indent="    ", break_long_words=False)
    return f"```text\n{lines}\n```"


def _markdown(paragraph: str) -> str:
    if paragraph.startswith(("Args:\n", "Attributes:\n")):
        entries = re.split(r"\n {4}(?=\S)", paragraph)[1:]
        pairs = (" ".join(entry.split()).split(": ", 1) for entry in entries)
        return "\n".join(f"- `{names}`: {text}" for names, text in pairs)
    return f"```text\n{textwrap.dedent(paragraph)}\n```" if paragraph[0] == " " else paragraph


def page() -> str:
    parts = [HEAD.rstrip()]
    for module in (torch_cutlass, nn, custom):
        parts.append(f"## `{module.__name__}`")
        for name, value in public_names(module):
            parts.append(f"{'####' if '.' in name else '###'} `{name}`")
            # Users never construct exceptions or quantized weights.
            is_made = not (inspect.isclass(value) and issubclass(value, Exception | Tensor))
            if callable(value) and is_made:
                parts.append(_signature(name, value))
            parts += map(_markdown, filter(None, docstring(name, value).split("\n\n")))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
