"""Breaking long C++ statements where a person would. `tidy` breaks the rest, inside brackets."""

import re
from collections.abc import Iterator

from attnc.codegen.render import INDENT, WIDTH, depths


def wrap(source: str) -> str:
    return "\n".join(piece for line in source.splitlines() for piece in _broken(line))


def _broken(line: str) -> Iterator[str]:
    text = line.lstrip()
    is_code = not text.startswith("#") and "//" not in text and '"' not in text
    pieces = _pieces(line) if len(line) > WIDTH and is_code and text.endswith((";", "}")) else []
    if not pieces:
        yield line
    for piece in pieces:
        yield from _broken(piece)


def _pieces(line: str) -> list[str]:
    """Empty if the line has no good place to break."""
    text = line.lstrip()
    indent = line[: len(line) - len(text)]
    inner = indent + INDENT
    outline = "".join(" " if depth else character for _, character, depth in depths(text))
    if body := re.fullmatch(r"(.*\) (?:const )?\{) *\}(;?)", outline):
        statements = text[body.end(1) : body.start(2) - 1].strip()
        return [indent + text[: body.end(1)], inner + statements, f"{indent}}}{body[2]}"]
    if head := re.match(r"((?:else )?(?:if|for|while) \( *\)) (?!\{)", outline):
        return [indent + text[: head.end(1)], inner + text[head.end() :]]
    equals = re.search(r" [-+|&]?= ", outline)
    if equals and len(inner + text[equals.end() :]) <= WIDTH:
        return [indent + text[: equals.end() - 1], inner + text[equals.end() :]]
    if (choice := re.fullmatch(r"([^?]*) (\? [^?]*) (: .*)", outline)) is not None:
        test, *arms = (text[slice(*choice.span(n))] for n in (1, 2, 3))
        return [indent + test, *(inner + arm for arm in arms)]
    return []
