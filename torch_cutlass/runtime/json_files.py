"""JSON that people may have edited. Names match in any letter case and spacing."""

import json
import re
from collections import Counter, UserDict
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .user_files import ContentError, quoted, read_text

# Bounds the parser's time and memory. A tuning file of the largest size has fewer.
MOST_TOKENS = 2_000_000
T = TypeVar("T")


class Members(UserDict[str, T]):
    """A JSON object. A name matches however it is spelled, and keeps its first spelling."""

    def __init__(self) -> None:
        super().__init__()
        self._spellings: dict[str, str] = {}

    def __contains__(self, name: object) -> bool:
        return folded(str(name)) in self._spellings

    def __getitem__(self, name: str) -> T:
        return self.data[self._spellings[folded(name)]]

    def __setitem__(self, name: str, value: T) -> None:
        self.data[self._spellings.setdefault(folded(name), name)] = value


class JsonFile(NamedTuple):
    value: Any
    # Any lines above the JSON.
    title: str = ""
    body: str = ""

    def line_of(self, *names: str) -> int | None:
        """For a message: the line of the last name, searching for each after the one before."""
        text, at = "\n".join(map(folded, self.body.split("\n"))), 0
        for name in names:
            if not (at := text.find(f'"{folded(name)}"', at) + 1):
                return None
        return self.title.count("\n") + text.count("\n", 0, at) + 1


def folded(name: str) -> str:
    """Equal for names that differ only in letter case and spacing."""
    return " ".join(name.lower().split())


def members_of(value: object) -> Members[Any]:
    """Anything but an object has none."""
    return value if isinstance(value, Members) else Members()


def read_json(path: Path) -> JsonFile:
    with path.open("rb") as stream:
        text = read_text(stream)
    start = found.start() if (found := re.search(r"^[ \t]*\{", text, re.MULTILINE)) else 0
    file, mentions = JsonFile(None, text[:start], text[start:]), Counter[str]()
    if text.count('"') // 2 + sum(map(text.count, "{}[]")) > MOST_TOKENS:
        raise ContentError(f"it is over the limit of {MOST_TOKENS:,} strings and brackets")

    def without_repeats(pairs: list[tuple[str, Any]]) -> Members[Any]:
        """The parser alone would keep the last of two equal names, and saving would lose one."""
        members: Members[Any] = Members()
        for name, value in pairs:
            mentions[key := folded(name)] += 1
            if name in members:
                line = file.line_of(*[key] * mentions[key])
                raise ContentError(f"{quoted(key)} is named twice in one object", line)
            members[name] = value
        return members

    try:
        return file._replace(value=json.loads(file.body, object_pairs_hook=without_repeats))
    except ContentError:
        raise
    except json.JSONDecodeError as error:
        cause = f"it is cut short or is not JSON ({error.msg}: column {error.colno})"
        raise ContentError(cause, file.title.count("\n") + error.lineno) from None
    except (RecursionError, ValueError):
        raise ContentError("it nests too deeply, or a number in it is too long") from None
