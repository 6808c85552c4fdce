"""JSON that people may have edited: nothing in it gets lost, and a fault has a line."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .user_files import ContentError, quoted, read_text

MOST_DEPTH = 32
MOST_DIGITS = 64
# Each is looked at in Python. A tuning file of the largest size has fewer.
MOST_TOKENS = 2_000_000
_FIRST_BRACE = re.compile(r"^[ \t]*\{", re.MULTILINE)
# A string's end is optional, so that one with none is not scanned again from each quote in it.
_TOKEN = re.compile(
    r'(?P<string>"[^"\\]*(?:\\.[^"\\]*)*"?)(?P<name>\s*:)?|(?P<open>[{[])|(?P<close>[]}])'
    rf"|(?P<number>(?<![0-9])[0-9]{{{MOST_DIGITS + 1}}})"
)


@dataclass(frozen=True)
class JsonFile:
    # Any lines above the JSON.
    title: str
    value: Any
    # Of each member, by the folded names that lead to it.
    lines: dict[tuple[str, ...], int]

    def line_of(self, *names: str) -> int | None:
        return self.lines.get(tuple(map(folded, names)))


def folded(name: str) -> str:
    """Equal for names that differ only in letter case and spacing."""
    return " ".join(name.lower().split())


def spelling(name: str, names: Iterable[str]) -> str:
    """As `names` has it, if it does."""
    wanted = folded(name)
    return next((each for each in names if folded(each) == wanted), name)


def read_json(path: Path) -> JsonFile:
    with path.open("rb") as file:
        text = read_text(file)
    start = found.start() if (found := _FIRST_BRACE.search(text)) else 0
    title = text[:start]
    body = "\n" * title.count("\n") + text[start:]
    if body.count('"') // 2 + sum(map(body.count, "{}[]")) > MOST_TOKENS:
        raise ContentError(f"it is over the limit of {MOST_TOKENS:,} strings and brackets")
    lines = _member_lines(body)
    try:
        return JsonFile(title, json.loads(body), lines)
    except json.JSONDecodeError as error:
        cause = f"it is cut short or is not JSON ({error.msg}: column {error.colno})"
        raise ContentError(cause, error.lineno) from None


def _member_lines(text: str) -> dict[tuple[str, ...], int]:
    """Also refuses what the parser would choke on, or drop: it keeps the last of two namesakes."""
    lines: dict[tuple[str, ...], int] = {}
    # For each open bracket: the path to it, and the line of each name in it.
    scopes: list[tuple[tuple[str, ...], dict[str, int]]] = [((), {})]
    path: tuple[str, ...] = ()
    line, position = 1, 0
    for token in _TOKEN.finditer(text):
        line, position = line + text.count("\n", position, token.start()), token.start()
        if token["open"]:
            if len(scopes) > MOST_DEPTH:
                raise ContentError(f"it nests deeper than the limit of {MOST_DEPTH}", line)
            scopes.append((path, {}))
        elif token["close"] and len(scopes) > 1:
            path, _ = scopes.pop()
        elif token["number"]:
            raise ContentError(f"a number is over the limit of {MOST_DIGITS} digits", line)
        elif token["name"]:
            (parent, names), name = scopes[-1], folded(_unquoted(token["string"]))
            if name in names:
                raise ContentError(f"{quoted(name)} is also on line {names[name]}", line)
            path = (*parent, name)
            names[name] = lines[path] = line
    return lines


def _unquoted(string: str) -> str:
    if "\\" in string:
        with suppress(ValueError):
            return str(json.loads(string))
    return string[1:-1]
