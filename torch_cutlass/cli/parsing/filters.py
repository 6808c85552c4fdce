"""Lists of globs of kernel names, from the command line or from files."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import translate
from itertools import filterfalse
from pathlib import Path

from ...catalog.spec import FAMILIES, KernelSpec
from ...runtime.user_files import ContentError, place, quoted
from .console import note
from .lines import AS_COMMENT, read_lines, reading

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
    word_count = wild_count = 0
    with reading(path) as (name, titles):
        for line in read_lines(path):
            words = _words(line.text, line.number)
            if (word_count := word_count + len(words)) > MOST_WORDS:
                raise ContentError(f"it is over the limit of {MOST_WORDS:,} words", line.number)
            new = [word for word in dict.fromkeys(words) if word not in globs]
            if not (stray := next(filterfalse(_could_match, new), None)):
                wild_count += len(list(filter(_WILDCARD.search, new)))
                if wild_count > MOST_WILDCARD_GLOBS:
                    raise ContentError(_TOO_MANY_WILDCARDS, line.number)
                globs |= dict.fromkeys(new, place(name, line.number))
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


def _matcher(globs: Sequence[Glob]) -> Callable[[str], set[str]]:
    """Finds the globs that match a name."""
    sources = dict(globs)
    wild = list(filter(_WILDCARD.search, sources))
    if len(wild) > MOST_WILDCARD_GLOBS:
        raise ValueError(f"{sources[wild[MOST_WILDCARD_GLOBS]]}: {_TOO_MANY_WILDCARDS}")
    # fnmatch's patterns never backtrack into an earlier star, so matching stays fast.
    patterns = [(glob, re.compile(translate(glob)).match) for glob in wild]
    return lambda name: {glob for glob, match in patterns if match(name)} | sources.keys() & {name}


def filtered(
    specs: Iterable[KernelSpec], include: Sequence[Glob], exclude: Sequence[Glob]
) -> Iterator[KernelSpec]:
    """The specs that match an `include`, if there is one, and no `exclude`. Notes unused globs."""
    keeping, dropping = _matcher(include), _matcher(exclude)
    used, has_any = set[str](), False
    for spec in specs:
        kept_by, dropped_by = keeping(spec.name), dropping(spec.name)
        used |= kept_by | dropped_by
        if (kept_by or not include) and not dropped_by:
            has_any = True
            yield spec
    # An empty selection has an error of its own.
    unmatched = [x for x in dict([*include, *exclude]).items() if has_any and x[0] not in used]
    for glob, source in unmatched[:UNMATCHED_NAMED]:
        note(f"{source}: {quoted(glob)} matches none of the kernels on offer")
    if others := unmatched[UNMATCHED_NAMED:]:
        note(f"nor do {len(others):,} more")
