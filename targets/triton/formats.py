"""How a Triton kernel loads the pieces of rows from a cache that has a format."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from attnc.codegen.cache import Formats
from attnc.codegen.cache.accesses import Access
from attnc.codegen.cache.reading import Channels, Reader, part_of
from attnc.codegen.schedule import Piece, next_power_of_two, pieces
from attnc.dsl.elements import Element

# Triton's own conversions serve these.
NATIVE = (
    Element.I8,
    Element.E4M3,
    Element.E5M2,
    Element.E2M1,
    Element.F16,
    Element.BF16,
    Element.F32,
)
# A piece is a product of its own, so only runs of channels this long get one each.
_LONG_RUN, _MOST_PIECES = 64, 8


def cut(reader: Reader, start: int, stop: int) -> tuple[Piece, ...]:
    """At the edges of parts, and of long runs that share a scale.

    Triton finds no good layout for a wide tile with an axis of runs.
    """
    edges = sorted({start, stop, *(x.start for x in reader.segments if start < x.start < stop)})
    found: list[Piece] = []
    for first, last in pairwise(edges):
        runs = {each.repeat or 1 for each in reader.at(np.arange(first, last)).accesses}
        run = min(runs - {1}, default=1)
        if _LONG_RUN <= run == next_power_of_two(run) and (last - first) % run == 0:
            found += (Piece(at, run, run) for at in range(first, last, run))
        else:
            found += pieces(first, last)
    return tuple(found) if len(found) <= _MOST_PIECES else pieces(start, stop)


@dataclass(frozen=True)
class Load:
    """Of `count` elements from `first`, padded to `width`, each for `repeat` channels.

    With no `repeat`, each channel finds its own element.
    """

    access: Access
    first: int = 0
    count: int = 0
    width: int = 0
    repeat: int = 0


@dataclass(frozen=True)
class Reading:
    """One piece of a tile's rows. Without `piece`, it is the rows' factor."""

    name: str
    cache: str
    piece: Piece | None
    channels: Channels

    @property
    def loads(self) -> list[Load]:
        return [self._load(each) for each in self.channels.accesses]

    def _load(self, access: Access) -> Load:
        if access.is_steady:
            return Load(access, access.first, 1, 1, 1)
        assert self.piece is not None
        repeat = access.repeat
        if not repeat or self.piece.width % repeat:
            return Load(access)
        count, width = -(-self.piece.used // repeat), self.piece.width // repeat
        if part_of(access).element.bits == 4 and (access.first | count | width) % 2:
            return Load(access)
        return Load(access, access.first, count, width, repeat)


def readings(formats: Formats, by_cache: dict[str, tuple[Piece, ...]]) -> dict[object, Reading]:
    """By a cache's name and a piece, or None for its factor. Those that are alike are one."""
    found: dict[object, Reading] = {}
    made: dict[str, Reading] = {}
    for x, own in by_cache.items():
        cache, factor = formats[x], formats.factor(x)
        stem = cache.stem if formats.factor("k") is formats.factor("v") else x
        for piece in own:
            places = np.arange(piece.start, piece.start + piece.used)
            channels = cache.reader.operands(places, factor is not None)
            name = f"_read_{stem}_{piece.start}"
            found[x, piece] = made.setdefault(name, Reading(name, x, piece, channels))
        if factor:
            name = f"_read_{stem}_factor"
            found[x, None] = made.setdefault(name, Reading(name, x, None, factor))
    return found
