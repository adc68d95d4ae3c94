"""Rendering a target's templates into tidy source."""

import re
from collections.abc import Iterator
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from attnc import templates

WIDTH = 100
_INDENT = "    "
_CLOSERS = {"(": ")", "[": "]"}


@cache
def _environment(target: str) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(templates.__file__).parent / target),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render(target: str, template: str, context: Any) -> str:
    """`context` is a frozen dataclass, whose fields are the template's only variables."""
    variables = {field.name: getattr(context, field.name) for field in fields(context)}
    return _environment(target).get_template(template).render(variables)


def tidy(source: str) -> str:
    """Break long lines inside their brackets, and drop surplus blank ones.

    It suits any language in which a line may break inside brackets. Templates keep their comments
    and strings short enough to be left alone.
    """
    lines = [piece for line in source.splitlines() for piece in _broken(line.rstrip())]
    return re.sub(r"\n{4,}", "\n\n\n", "\n".join(lines)).strip() + "\n"


def _broken(line: str) -> Iterator[str]:
    groups = _outer_brackets(line) if len(line) > WIDTH else []
    if not groups:
        yield line
        return
    opens, closes = max(groups, key=lambda group: group[1] - group[0])
    indent = line[: len(line) - len(line.lstrip())]
    yield from _broken(line[: opens + 1])
    packed = ""
    for item in _items(line[opens + 1 : closes]):
        if packed and len(indent + _INDENT + packed + item.rstrip()) > WIDTH:
            yield from _broken(indent + _INDENT + packed.rstrip())
            packed = ""
        packed += item
    yield from _broken(indent + _INDENT + packed.rstrip())
    yield indent + line[closes:]


def _depths(text: str) -> Iterator[tuple[int, str, int]]:
    """Each character, with its index and the number of brackets around it."""
    depth = 0
    for index, character in enumerate(text):
        depth -= character in _CLOSERS.values()
        yield index, character, depth
        depth += character in _CLOSERS


def _outer_brackets(line: str) -> list[tuple[int, int]]:
    outer = [
        index for index, character, depth in _depths(line) if not depth and character in "()[]"
    ]
    return [(a, z) for a, z in zip(outer[::2], outer[1::2], strict=False) if z > a + 1]


def _items(text: str) -> list[str]:
    cuts = [
        index + 2 for index, character, depth in _depths(text) if not depth and character == ","
    ]
    return [text[a:z] for a, z in zip([0, *cuts], [*cuts, len(text)], strict=True)]
