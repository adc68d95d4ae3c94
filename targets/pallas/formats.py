"""How a Pallas kernel turns lines of a format's bytes into lines of channels.

A TPU gathers only within a line. So each part is first widened, a line of its elements at a time,
and each line of channels then picks from those.
"""

from dataclasses import dataclass

import numpy as np

from attnc.codegen.cache import Cache
from attnc.codegen.cache.accesses import Access
from attnc.codegen.cache.reading import Channels, part_of
from attnc.dsl.ir import LANES, Part


@dataclass(frozen=True)
class Elements:
    """One line of a part's."""

    name: str
    part: Part
    byte: int  # where they start, in a row whose planes lie together
    count: int


@dataclass(frozen=True)
class Line:
    first: int
    channels: Channels
    # Each access, the lines that it picks from, and how many elements lie before those.
    reads: list[tuple[Access, list[Elements], int]]

    @property
    def needs_channel(self) -> bool:
        whole = ((x.repeat, x.first) == (1, skipped) or x.is_steady for x, _, skipped in self.reads)
        return "c" in self.channels.function.names or not all(whole)


class Decoding:
    def __init__(self, cache: Cache) -> None:
        self._format = cache.format
        self.lines: list[Line] = []
        for first in range(0, self._format.dim, LANES):
            channels = cache.reader.operands(np.arange(first, min(first + LANES, self._format.dim)))
            self.lines.append(Line(first, channels, list(map(self._read, channels.accesses))))
        used = (each for line in self.lines for _, sources, _ in line.reads for each in sources)
        self.elements = list(dict.fromkeys(used))

    def _read(self, access: Access) -> tuple[Access, list[Elements], int]:
        format, part = self._format, part_of(access)
        start, number = sum(format.planes[: part.plane]) + part.offset, format.parts.index(part)
        skipped = int(access.table.min()) // LANES * LANES
        sources = [
            Elements(
                f"part{number}_{at}",
                part,
                start + at * part.element.bits // 8,
                min(part.count - at, LANES),
            )
            for at in range(skipped, int(access.table.max()) + 1, LANES)
        ]
        return access, sources, skipped
