"""Spec text and positions within it."""

import re
from dataclasses import dataclass, field

_EXCERPT_WIDTH = 160
_LINE_END = re.compile("\r{0,2}\n|[\r\x85\u2028\u2029]")


@dataclass(frozen=True)
class Source:
    name: str
    text: str = field(repr=False)


@dataclass(frozen=True)
class Span:
    """`length` characters from a line and a column, both counted from 1."""

    source: Source
    line: int
    column: int
    length: int = 1

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"


def normalise(text: str) -> str:
    """With no byte-order mark, and one kind of line end."""
    return _LINE_END.sub("\n", text.lstrip("\ufeff"))


def excerpt(span: Span) -> str:
    """The span's line, with carets beneath the span; empty if the source has no text."""
    if not span.source.text.strip():
        return ""
    line = span.source.text.split("\n")[span.line - 1]
    start = span.column - 1
    if start > _EXCERPT_WIDTH:
        cut = start - _EXCERPT_WIDTH // 2
        line, start = "..." + line[cut:], start - cut + 3
    if len(line) > start + _EXCERPT_WIDTH:
        line = line[: start + _EXCERPT_WIDTH] + "..."
    line = "".join(c if c.isprintable() or c == "\t" else " " for c in line)
    # Copying the tabs keeps the carets in place at any tab width.
    margin = re.sub(r"[^\t]", " ", line[:start])
    carets = "^" * max(1, min(span.length, len(line) - start))
    return f"  {line.rstrip()}\n  {margin}{carets}"
