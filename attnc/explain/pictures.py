"""A survey as text, as SVG and as PNG. Queries run down, and keys across."""

import io
import re
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from attnc.explain.survey import PIXELS, Cell, Survey
from attnc.targets.base import required

_LEGEND = {
    Cell.SKIPPED: ("·", "#e9ecef", "skipped"),
    Cell.UNMASKED: ("█", "#1c5fb0", "unmasked"),
    Cell.MASKED: ("▒", "#74b3f2", "masked, visible"),
    Cell.WASTED: ("x", "#f59f3b", "masked, hidden"),
}
_COLUMNS, _LINES = 64, 24
_LEFT, _TOP, _KEY_WIDTH = 56, 28, 150
_SIZE = _LEFT + PIXELS + _KEY_WIDTH, _TOP + PIXELS + 12
_SVG_START = (
    f'<svg xmlns="http://www.w3.org/2000/svg" width="{_SIZE[0]}" height="{_SIZE[1]}" '
    'font-family="sans-serif" font-size="12" shape-rendering="crispEdges">'
)
# How a picture of ours starts.
MARK = re.escape(_SVG_START.encode()) + rb"|(?s:\x89PNG.{33})tEXtSoftware\0attnc"

# Left, top, width, height and colour; and left, baseline and words.
_Box = tuple[float, float, float, float, str]
_Label = tuple[float, float, str]


def as_text(survey: Survey) -> str:
    """A character shows the commonest cell that is not skipped, so no thin stripe is lost."""
    lines = []
    for band in np.array_split(survey.cells, min(_LINES, len(survey.cells))):
        blocks = np.array_split(band, min(_COLUMNS, band.shape[1]), axis=1)
        counts = (np.bincount(block.ravel(), minlength=len(Cell))[1:] for block in blocks)
        lines.append(
            "".join(_LEGEND[Cell(int(n.argmax()) + 1 if n.any() else 0)][0] for n in counts)
        )
    return "\n".join([*lines, "   ".join(f"{mark} {words}" for mark, _, words in _LEGEND.values())])


def _boxes(survey: Survey) -> Iterator[_Box]:
    yield 0, 0, *_SIZE, "#ffffff"
    yield _LEFT, _TOP, PIXELS, PIXELS, _LEGEND[Cell.SKIPPED][1]
    height, width = (PIXELS / size for size in survey.cells.shape)
    for y, line in enumerate(survey.cells):
        x = 0
        for cell, run in groupby(line):
            length = len(list(run))
            if cell != Cell.SKIPPED:
                yield _LEFT + x * width, _TOP + y * height, length * width, height, _LEGEND[cell][1]
            x += length
    for cell, (_, colour, _) in _LEGEND.items():
        yield _LEFT + PIXELS + 16, _TOP + 22 * cell, 14, 14, colour


def _labels(survey: Survey) -> Iterator[_Label]:
    q_len, kv_len = survey.request
    last = f"k = {kv_len - 1}"
    yield _LEFT, _TOP - 8, "k = 0"
    yield _LEFT + PIXELS - 6.5 * len(last), _TOP - 8, last
    yield 4, _TOP + 12, f"q = {kv_len - q_len}"
    yield 4, _TOP + PIXELS, str(kv_len - 1)
    for cell, (_, _, words) in _LEGEND.items():
        yield _LEFT + PIXELS + 36, _TOP + 22 * cell + 12, words


def as_svg(survey: Survey) -> bytes:
    paths: dict[str, list[str]] = {}
    for x, y, width, height, colour in _boxes(survey):
        paths.setdefault(colour, []).append(f"M{x:g} {y:g}h{width:g}v{height:g}h-{width:g}z")
    lines = [
        _SVG_START,
        *(f'<path fill="{colour}" d="{"".join(steps)}"/>' for colour, steps in paths.items()),
        *(f'<text x="{x:g}" y="{y:g}">{words}</text>' for x, y, words in _labels(survey)),
        "</svg>\n",
    ]
    return "\n".join(lines).encode()


def as_png(survey: Survey) -> bytes:
    required("a PNG", "PIL", "png", "Pillow")
    from PIL import Image, ImageDraw, PngImagePlugin

    image = Image.new("RGB", (2 * _SIZE[0], 2 * _SIZE[1]))
    draw = ImageDraw.Draw(image)
    for x, y, width, height, colour in _boxes(survey):
        draw.rectangle((2 * x, 2 * y, 2 * (x + width) - 1, 2 * (y + height) - 1), colour)
    for x, y, words in _labels(survey):
        draw.text((2 * x, 2 * y), words, "black", anchor="ls", font_size=24)
    file, notes = io.BytesIO(), PngImagePlugin.PngInfo()
    notes.add_text("Software", "attnc")
    image.save(file, "PNG", pnginfo=notes)
    return file.getvalue()
