"""Runs the Python blocks of a page of the manual, so that a recipe cannot rot."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
_HEADING_OR_BLOCK = re.compile(r"^(#+) ([^\n]*)$|^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, section=None):
    """The blocks of `docs/PAGE`, or those under one heading and its subheadings.

    Each is padded with empty lines, so that a traceback points into the page.
    """
    text = (DOCS / page).read_text()
    found, headings = [], {}
    for match in _HEADING_OR_BLOCK.finditer(text):
        marks, title, language, code = match.groups()
        if marks:
            headings = {depth: name for depth, name in headings.items() if depth < len(marks)}
            headings[len(marks)] = title
        elif language == "python" and (section is None or section in headings.values()):
            found.append("\n" * text.count("\n", 0, match.start(4)) + code)
    assert found, f"docs/{page} has no Python block" + (f" under {section!r}" if section else "")
    return found


def run(page, section=None, /, **names):
    """Runs the blocks in order, in one namespace that starts as `names`, and returns it."""
    for code in blocks(page, section):
        exec(compile(code, str(DOCS / page), "exec"), names)
    return names
