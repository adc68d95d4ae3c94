"""The bundled variants, a file a model family."""

import re
from pathlib import Path


def bundled() -> dict[str, Path]:
    """Each bundled `attention` block's name, and the file that holds it."""
    return _blocks("attention")


def bundled_blocks() -> dict[str, Path]:
    """As `bundled`, with the indexers too."""
    return _blocks("attention|indexer")


def _blocks(kinds: str) -> dict[str, Path]:
    # Bundled files open each block at the start of a line, so listing them needs no parser.
    opening = re.compile(rf"^(?:{kinds}) (\w+)", re.MULTILINE)
    files = sorted(Path(__file__).parent.glob("*.attn"))
    return {name: file for file in files for name in opening.findall(file.read_text("utf-8"))}
