"""Rendering a target's templates into tidy source."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from attnc import templates
from attnc.codegen.program import Program
from attnc.dsl.ir import DType, Layout

WIDTH = 100
INDENT = "    "
_OPENERS, _CLOSERS = "([{", ")]}"
# What every target's manual says.
_LAYOUTS = {
    Layout.INTERLEAVED: "A token's row 2g is the key of KV head g, and row 2g + 1 its value.",
    Layout.CONCAT: "A token's row g is the key of KV head g, and then its value.",
}
_PICKING = """\
A row picks the visible positions whose score, summed over the heads, is highest: in rising
order, then -1s. A tie goes to the lower position. A sum of -inf or NaN is never picked, nor is
a key outside the cache's pages. Padding, and a request with wrong lengths, pick nothing."""


@cache
def _environment(target: str) -> jinja2.Environment:
    # What several targets print alike is found by its folder, as in `cpp/formats.j2`.
    root = Path(templates.__file__).parent
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader([root / target, root]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render(target: str, template: str, /, **variables: Any) -> str:
    """A name that a template uses and is not given is an error."""
    return _environment(target).get_template(template).render(variables)


def facts(program: Program) -> dict[str, Any]:
    """The variables that every target's templates have."""
    variant = program.variant
    return {
        "program": program,
        "variant": variant,
        "work": program.work,
        "formats": program.formats,
        "is_e4m3": variant.kv_dtype is DType.E4M3,  # plain elements, with no format
        "cache_layout": _LAYOUTS.get(variant.layout),
        "picking": _PICKING,
        "parameters": lambda function: ", ".join(function.names),
        "results": lambda function: tuple(function.results),
    }


def tidy(source: str) -> str:
    """Break long lines inside their brackets, and drop surplus blank ones.

    It suits any language in which a line may break inside brackets. Templates keep their comments
    and strings short enough to be left alone.
    """
    lines = [piece for line in source.splitlines() for piece in _broken(line.rstrip())]
    return re.sub(r"\n{4,}", "\n\n\n", "\n".join(lines)).strip() + "\n"


def _broken(line: str, bracketed: bool = False) -> Iterator[str]:
    if len(line) <= WIDTH or line.lstrip().startswith("// "):
        yield line
        return
    indent = line[: len(line) - len(line.lstrip())]
    # A line that ends in a comma is part of a list that the template opened.
    if (bracketed or line.endswith(",")) and len(items := _items(line.lstrip())) > 1:
        rows = [indent]
        for item in items:
            if rows[-1] != indent and len(rows[-1] + item.rstrip()) > WIDTH:
                rows.append(indent)
            rows[-1] += item
        for row in rows:
            yield from _broken(row.rstrip(), bracketed=True)
    elif groups := _outer_brackets(line):
        opens, closes = max(groups, key=lambda group: group[1] - group[0])
        yield from _broken(line[: opens + 1])
        yield from _broken(indent + INDENT + line[opens + 1 : closes], bracketed=True)
        yield indent + line[closes:]
    else:
        yield line


def depths(text: str) -> Iterator[tuple[int, str, int]]:
    """Each character, with its index and the number of brackets around it."""
    depth = 0
    for index, character in enumerate(text):
        depth -= character in _CLOSERS
        yield index, character, depth
        depth += character in _OPENERS


def _outer_brackets(line: str) -> list[tuple[int, int]]:
    outer = [at for at, c, depth in depths(line) if not depth and c in _OPENERS + _CLOSERS]
    return [(a, z) for a, z in zip(outer[::2], outer[1::2], strict=False) if z > a + 1]


def _items(text: str) -> list[str]:
    """Cut after the outermost commas or, if there are none, before the outermost operators."""
    outer = [at for at, _, depth in depths(text.rstrip(",")) if not depth]
    cuts = [at + 2 for at in outer if text[at] == ","]
    cuts = cuts or [at + 1 for at in outer if text[at : at + 3] in (" + ", " & ", " | ")]
    return [text[a:z] for a, z in zip([0, *cuts], [*cuts, len(text)], strict=True)]
