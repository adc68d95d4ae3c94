"""Spec text and positions within it."""

from dataclasses import dataclass, field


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
