"""The bundled variants, a file a model family."""

import re
from pathlib import Path

# Bundled files open each block at the start of a line, so listing them needs no parser.
_BLOCK = re.compile(r"^attention (\w+)", re.MULTILINE)


def bundled() -> dict[str, Path]:
    """Each bundled variant's name, and the file that holds it."""
    files = sorted(Path(__file__).parent.glob("*.attn"))
    return {name: file for file in files for name in _BLOCK.findall(file.read_text("utf-8"))}
