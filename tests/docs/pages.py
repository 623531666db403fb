"""Reads the manual as GitHub shows it: the code, links and headings of each page."""

import re
from collections import Counter
from pathlib import Path

import attrs
from markdown_it import MarkdownIt

from tests import ROOT


@attrs.frozen
class Snippet:
    """A fenced block of code."""

    path: Path
    line: int  # Of its opening fence.
    heading: str  # The last one before it.
    language: str
    code: str

    def __str__(self):
        return f"{self.path.name}:{self.line}"


class Page:
    def __init__(self, path):
        self.path = path
        self._tokens = MarkdownIt("commonmark").enable("table").parse(path.read_text())
        self._inline = [each for token in self._tokens for each in token.children or ()]

    def __str__(self):
        return str(self.path.relative_to(ROOT))

    def snippets(self, language):
        heading = ""
        for index, token in enumerate(self._tokens):
            if token.type == "heading_open":
                heading = self._heading_at(index)
            elif token.type == "fence" and token.info == language:
                yield Snippet(self.path, token.map[0] + 1, heading, language, token.content)

    @property
    def languages(self):
        return {token.info for token in self._tokens if token.type == "fence"}

    @property
    def links(self):
        """The targets of its links and images."""
        targets = (each.attrGet("href") or each.attrGet("src") for each in self._inline)
        return [target for target in targets if target]

    @property
    def anchors(self):
        """The names that GitHub gives its headings. One that repeats is numbered."""
        counts = Counter(
            re.sub(r"[^\w\- ]", "", self._heading_at(index).lower()).replace(" ", "-")
            for index, token in enumerate(self._tokens)
            if token.type == "heading_open"
        )
        return {f"{name}-{n}" if n else name for name in counts for n in range(counts[name])}

    @property
    def quoted(self):
        """All that stands in backticks outside its snippets, with a line for each."""
        return "\n".join(each.content for each in self._inline if each.type == "code_inline")

    def _heading_at(self, index):
        return "".join(each.content for each in self._tokens[index + 1].children)


PAGES = [Page(path) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])]
