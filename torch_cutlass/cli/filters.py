"""Lists of globs of kernel names, from the command line or from files."""

import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import translate
from pathlib import Path

from ..catalog.spec import FAMILIES, KernelSpec
from ..runtime.user_files import ContentError, place, quoted
from .console import note
from .lines import name_of, naming, note_title, read_lines

LONGEST_GLOB = 256
# Each is tried on every kernel. Whole names are looked up, so they do not count.
MOST_WILDCARD_GLOBS = 1_000
UNMATCHED_NAMED = 10
_WILDCARD = re.compile(r"[*?[]")
# A separator inside brackets is one of a set of characters.
_WORD = re.compile(rf"""(?:\[[^][\s]{{1,{LONGEST_GLOB}}}\]|[^\s,;|"'])+""")
_GLOB = re.compile(r"(?:[a-z0-9_*?]|\[[a-z0-9_!,-]+\])+")


class Glob(str):
    """It knows where it was written."""

    __slots__ = ("source",)
    source: str


def split_globs(text: str, source: str) -> list[Glob]:
    globs = [Glob(word) for word in _WORD.findall(text.lower())]
    for glob in globs:
        if len(glob) > LONGEST_GLOB:
            raise ContentError(f"a glob is over the limit of {LONGEST_GLOB} characters")
        glob.source = source
    return globs


def read_globs(path: Path) -> list[Glob]:
    globs: list[Glob] = []
    titles: dict[int, str] = {}
    with naming(path):
        for number, line in read_lines(path):
            try:
                words = split_globs(line, place(name_of(path), number))
            except ContentError as error:
                raise ContentError(str(error), number) from None
            strays = [word for word in words if not _could_match(word)]
            if not strays:
                globs += words
            elif not re.search(r"[\w*?]", line):
                continue  # A rule.
            elif globs or re.search(r"\*|sm\d+_", line):
                cause = "can match no kernel's whole name; a comment starts with #"
                raise ContentError(f"{quoted(str(strays[0]))} {cause}", number)
            else:
                titles[number] = line
        if titles and not globs:
            cause = "it has no kernel's name and no glob, such as *bf16_rc*"
            raise ContentError(cause, min(titles))
    for number, line in titles.items():
        note_title(path, number, line)
    return globs


def _could_match(word: str) -> bool:
    """A row of stars is more likely a rule than a wish for every kernel."""
    start, *rest = _WILDCARD.split(word, maxsplit=1)
    stems = [f"{family}_sm" for family in FAMILIES]
    starts_well = any(start.startswith(x) or (rest and x.startswith(start)) for x in stems)
    return starts_well and bool(_GLOB.fullmatch(word)) and "***" not in word


class _List:
    def __init__(self, globs: Sequence[str], flag: str) -> None:
        self._sources = {glob: getattr(glob, "source", flag) for glob in globs}
        self._unmatched = set(globs)
        wild = list(filter(_WILDCARD.search, self._sources))
        if len(wild) > MOST_WILDCARD_GLOBS:
            raise ValueError(
                f"{self._sources[wild[MOST_WILDCARD_GLOBS]]}: a list is over the limit of "
                f"{MOST_WILDCARD_GLOBS:,} globs with wildcards"
            )
        # These never backtrack into an earlier star, so their time is not exponential.
        self._patterns = {glob: re.compile(translate(glob)).match for glob in wild}

    def matches(self, name: str) -> bool:
        found = [glob for glob, match in self._patterns.items() if match(name)]
        found += [name] if name in self._sources else []
        self._unmatched.difference_update(found)
        return bool(found)

    def unmatched(self) -> list[str]:
        sources = self._sources.items()
        return [f"{source}: {quoted(glob)}" for glob, source in sources if glob in self._unmatched]


def filtered(
    specs: Iterable[KernelSpec], include: Sequence[str], exclude: Sequence[str]
) -> Iterator[KernelSpec]:
    """Those that match one `include`, if any, and no `exclude`. Then it notes the idle globs."""
    kept, dropped = _List(include, "--include"), _List(exclude, "--exclude")
    has_any = False
    for spec in specs:
        is_kept, is_dropped = kept.matches(spec.name) or not include, dropped.matches(spec.name)
        if is_kept and not is_dropped:
            has_any = True
            yield spec
    # An empty selection has an error of its own.
    unmatched = [*kept.unmatched(), *dropped.unmatched()] if has_any else []
    for glob in unmatched[:UNMATCHED_NAMED]:
        note(f"{glob} matches none of the kernels on offer")
    if others := unmatched[UNMATCHED_NAMED:]:
        note(f"nor do {len(others):,} more")
