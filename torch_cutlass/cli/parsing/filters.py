"""Lists of globs of kernel names, from the command line or from files."""

import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import translate
from itertools import filterfalse
from pathlib import Path

from ...catalog.spec import FAMILIES, KernelSpec
from ...runtime.user_files import ContentError, place, quoted
from .console import note
from .lines import AS_COMMENT, Titles, name_of, naming, read_lines

LONGEST_GLOB = 256
# Each is tried on every kernel. Whole names are looked up, so they do not count.
MOST_WILDCARD_GLOBS = 1_000
# In one file: about as many names as fit in the largest.
MOST_WORDS = 500_000
UNMATCHED_NAMED = 10
_TOO_MANY_WILDCARDS = f"a list is over the limit of {MOST_WILDCARD_GLOBS:,} globs with wildcards"
_STEMS = tuple(f"{family}_sm" for family in FAMILIES)
_WILDCARD = re.compile(r"[*?[]")
# A separator inside brackets is one of a set of characters.
_WORD = re.compile(rf"""(?:[^\s,;|"'[]+|\[[^][\s]{{1,{LONGEST_GLOB}}}\]|\[)+""")
_GLOB = re.compile(r"[a-z0-9_*?]*(?:\[[a-z0-9_!,-]+\][a-z0-9_*?]*)*")


# A glob, and the flag or the file and line that gave it.
Glob = tuple[str, str]


def split_globs(text: str, source: str) -> list[Glob]:
    return [(word, source) for word in _words(text.lower())]


def read_globs(path: Path) -> list[Glob]:
    """The file's distinct globs. Limits are checked line by line, to refuse a huge list early."""
    globs: dict[str, str] = {}
    titles, word_count, wild_count = Titles(), 0, 0
    with naming(path):
        for line in read_lines(path):
            words = _words(line.text, line.number)
            if (word_count := word_count + len(words)) > MOST_WORDS:
                raise ContentError(f"it is over the limit of {MOST_WORDS:,} words", line.number)
            new = [word for word in dict.fromkeys(words) if word not in globs]
            if not (stray := next(filterfalse(_could_match, new), None)):
                wild_count += len(list(filter(_WILDCARD.search, new)))
                if wild_count > MOST_WILDCARD_GLOBS:
                    raise ContentError(_TOO_MANY_WILDCARDS, line.number)
                globs |= dict.fromkeys(new, place(name_of(path), line.number))
            elif not re.search(r"[\w*?]", line.text):
                continue  # A horizontal rule, such as -----.
            elif globs or re.search(r"\*|sm\d+_", line.text):
                cause = f"{quoted(stray)} can match no kernel's whole name; {AS_COMMENT}"
                raise ContentError(cause, line.number)
            else:
                titles.add(line)
        if titles and not globs:
            cause = "it has no kernel's name and no glob, such as *bf16_rc*"
            raise ContentError(cause, min(titles))
    titles.note(path)
    return list(globs.items())


def _words(text: str, line: int | None = None) -> list[str]:
    words: list[str] = _WORD.findall(text)
    if max(map(len, words), default=0) > LONGEST_GLOB:
        raise ContentError(f"a glob is over the limit of {LONGEST_GLOB} characters", line)
    return words


def _could_match(word: str) -> bool:
    """Whether it could match some kernel's name. A row of stars counts as a horizontal rule."""
    starts_well = word.startswith(_STEMS)
    if not starts_well and (wildcard := _WILDCARD.search(word)):
        starts_well = any(stem.startswith(word[: wildcard.start()]) for stem in _STEMS)
    return starts_well and bool(_GLOB.fullmatch(word)) and "***" not in word


class _List:
    def __init__(self, globs: Sequence[Glob]) -> None:
        self._sources = dict(globs)
        self._unmatched = set(self._sources)
        wild = list(filter(_WILDCARD.search, self._sources))
        if len(wild) > MOST_WILDCARD_GLOBS:
            raise ValueError(f"{self._sources[wild[MOST_WILDCARD_GLOBS]]}: {_TOO_MANY_WILDCARDS}")
        # fnmatch's patterns never backtrack into an earlier star, so matching stays fast.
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
    specs: Iterable[KernelSpec], include: Sequence[Glob], exclude: Sequence[Glob]
) -> Iterator[KernelSpec]:
    """The specs that match an `include`, if there is one, and no `exclude`. Notes unused globs."""
    kept, dropped = _List(include), _List(exclude)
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
