"""Reads the Markdown pages: their code blocks, code spans, links and anchors."""

import re
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
_FENCE = re.compile(r"^( *)```(\w*) ?(.*)\n((?:.*\n)*?)\1```$", re.MULTILINE)
_SPAN = re.compile(r"`([^`]+)`")


class Block(NamedTuple):
    language: str
    # After the language: "output" for what the block before prints, or the name of a file.
    label: str
    line: int
    text: str

    @property
    def need(self):
        """What a first line such as `# Needs a compiler.` names."""
        found = re.match(r"# Needs (.+)\.\n", self.text)
        return found and found[1]


class Command(NamedTuple):
    variables: dict[str, str]
    words: list[str]

    @classmethod
    def of(cls, line):
        words, variables = shlex.split(line, comments=True), {}
        while words and (found := re.fullmatch(r"([A-Z_]+)=(.*)", words[0])):
            variables[found[1]] = found[2]
            words.pop(0)
        return cls(variables, words)


@dataclass(frozen=True)
class Page:
    path: Path

    def __str__(self):
        return self.path.name

    @cached_property
    def text(self):
        return self.path.read_text(encoding="utf-8")

    @cached_property
    def prose(self):
        return _FENCE.sub("", self.text)

    @cached_property
    def blocks(self):
        return [
            Block(found[2], found[3], self.text.count("\n", 0, found.start(4)), found[4])
            for found in _FENCE.finditer(self.text)
        ]

    @cached_property
    def spans(self):
        return [" ".join(span.split()) for span in _SPAN.findall(self.prose)]

    @cached_property
    def shell_lines(self):
        texts = (block.text.replace("\\\n", "") for block in self.blocks if block.language == "sh")
        return [line.strip() for text in texts for line in text.splitlines()]

    @cached_property
    def links(self):
        found = re.findall(r'\]\(([^)\s]+)\)|src="([^"]+)"', _SPAN.sub("", self.prose))
        return [link or image for link, image in found]

    @cached_property
    def anchors(self):
        """As GitHub makes them."""
        headings = re.findall(r"^#+ (.+)", self.prose, re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    def samples(self, need):
        """The Python blocks with this need, each with the output that the page shows, or None."""
        return [
            (block, after.text if after and after.label == "output" else None)
            for block, after in zip(self.blocks, [*self.blocks[1:], None], strict=True)
            if block.language == "python" and block.need == need
        ]


README, CONTRIBUTING = Page(ROOT / "README.md"), Page(ROOT / "CONTRIBUTING.md")
DOCS = {path.name: Page(path) for path in sorted(ROOT.glob("docs/*.md"))}
PAGES = [README, CONTRIBUTING, *DOCS.values()]
