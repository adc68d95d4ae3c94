"""How a SYCL kernel brings the rows of a cache that has a format to local memory."""

import numpy as np

from attnc.codegen.cache import Cache, Formats
from attnc.codegen.cache.fetches import CHUNK, Share, share
from attnc.codegen.cache.reading import Channels
from attnc.dsl.elements import Element
from attnc.dsl.ir import Variant

_MOST_SEGMENTS = 4


class Staging:
    def __init__(self, formats: Formats, variant: Variant) -> None:
        read = () if variant.scales_sums else formats.distinct
        self._shares = {each: _shares(each) for each in read}
        self._chunks = [x for own in self._shares.values() for each in own for x in each.chunks]

    def shares(self, cache: Cache) -> list[Share]:
        """One for each run of channels that read the same parts; none if loads cannot be wide."""
        return self._shares[cache]

    @staticmethod
    def operands(cache: Cache) -> Channels:
        return cache.reader.operands(np.arange(cache.format.dim))

    @property
    def read(self) -> list[Channels]:
        return [*map(self.operands, self._shares), *(chunk.channels for chunk in self._chunks)]

    @property
    def held(self) -> list[Element]:
        return list(dict.fromkeys(x.element for chunk in self._chunks for x in chunk.operands))


def _shares(cache: Cache) -> list[Share]:
    found, segments = [], cache.reader.segments
    for segment in segments if len(segments) <= _MOST_SEGMENTS else ():
        runs = (n for n in (2 * CHUNK, CHUNK) if len(segment) % n == 0)
        options = (
            share(cache.reader, segment[:run:CHUNK], len(segment) // run, run) for run in runs
        )
        if (own := next(filter(None, options), None)) is None:
            return []
        found.append(own)
    return found
