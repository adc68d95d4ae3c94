"""How the CUDA kernels' lanes share out the rows of a cache that has a format."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from attnc.codegen.cache import Cache
from attnc.codegen.cache.fetches import CHUNK, Chunk, Share, share
from attnc.codegen.cache.reading import Channels
from attnc.codegen.program import lower
from attnc.dsl.elements import Element
from attnc.dsl.ir import WIDEST, DType, Variant
from attnc.targets.cuda.pairs import Pairing, pairings
from attnc.targets.cuda.tiles import PANEL, round_up

# The registers that hold loaded words: of a thread that copies wide latent rows, and of others.
_MANY_WORDS, _WORDS = 48, 24
_SECTOR = 32


@dataclass(frozen=True)
class Staged:
    """One plane of a row in a team's shared memory: the sectors that may hold it."""

    size: int
    stride: int
    start: int  # the strides of the planes before it
    is_skewed: bool  # whether it may start inside a sector


def alignments(variant: Variant) -> dict[str, int]:
    """What each cache's rows must start on for the tensor cores, in bytes.

    A latent cache is large beside its queries, so it is read a word at a time if need be.
    """
    most = 4 if variant.latent else WIDEST
    return {x: min(most, format.full_alignment) for x, format in variant.formats.items()}


def staged(cache: Cache) -> list[Staged]:
    found, start = [], 0
    for plane, size in enumerate(cache.format.planes):
        alignment = cache.format.plane_alignment(plane)
        is_skewed = alignment < WIDEST or size % _SECTOR > 0
        stride = round_up(size + _SECTOR - alignment, _SECTOR) if is_skewed else size
        found.append(Staged(size, stride, start, is_skewed))
        start += stride
    return found


def tile_share(cache: Cache) -> Share | None:
    """Of the eight lanes that convert a row for a tile. None if they load each element alone."""
    return share(cache.reader, range(0, cache.format.dim, PANEL), 8, CHUNK)


@lru_cache(maxsize=64)
def team_shares(variant: Variant) -> tuple[Share, Share] | None:
    """Of keys and of values, as a team's products take them. None if they cannot."""
    formats = lower(variant).formats
    assert formats is not None

    def of(x: str, lanes: int) -> Share | None:
        format, reader = formats[x].format, formats[x].reader
        planes = range(len(format.planes))
        if min(map(format.plane_alignment, planes)) < 4 or not reader.is_finite_at_zero:
            return None
        # Lanes that load single words meet in fewer banks if their runs are short.
        runs = (32, 16, 8) if format.plane_alignment(0) > 4 else (8,)
        for run in (n for n in runs if format.dim % (lanes * n) == 0):
            starts = range(0, format.dim, lanes * run)
            firsts = [start + n for start in starts for n in range(0, run, CHUNK)]
            if found := share(reader, firsts, lanes, run, formats.factor(x) is not None):
                return found
        return None

    keys, values = of("k", 4), of("v", 8)
    return (keys, values) if keys and values else None


class Shares:
    """What the templates ask about the formats of one source."""

    def __init__(self, variant: Variant, tiled: bool, teamed: bool) -> None:
        formats = lower(variant).formats
        assert formats is not None
        self._variant, self._formats, self._teamed = variant, formats, teamed
        self._own = variant.dtype.stored_as.fields
        self.alignments = alignments(variant)
        self.staged = {x: staged(formats[x]) for x in "kv"}
        self._shares: dict[Cache, dict[str, Share]] = {each: {} for each in formats.distinct}
        self._scalars: dict[Cache, dict[str, Channels]] = {each: {} for each in formats.distinct}
        for cache in formats.distinct if tiled else ():
            if found := tile_share(cache):
                self._shares[cache]["Share"] = found
            else:
                self._scalars[cache]["operand"] = cache.reader.operands(np.arange(cache.format.dim))
        if teamed and (both := team_shares(variant)):
            self._shares[formats.k]["KeyShare"], self._shares[formats.v]["ValueShare"] = both
            for x in "kv":
                if factor := formats.factor(x):
                    self._scalars[formats[x]]["factor"] = factor

    def of(self, cache: Cache) -> dict[str, Share]:
        """By the name of a struct."""
        return self._shares[cache]

    def scalars(self, cache: Cache) -> dict[str, Channels]:
        """By the name of a function that reads one element at a time."""
        return self._scalars[cache]

    @cached_property
    def _chunks(self) -> list[Chunk]:
        shares = (share for each in self._shares.values() for share in each.values())
        return [chunk for each in shares for chunk in each.chunks]

    @property
    def read(self) -> list[Channels]:
        if self._variant.scales_sums:
            return []
        whole = (cache.reader.whole for cache in self._formats.distinct)
        scalars = (x for each in self._scalars.values() for x in each.values())
        return [*whole, *scalars, *(chunk.channels for chunk in self._chunks)]

    @property
    def held(self) -> list[Element]:
        return list(dict.fromkeys(x.element for chunk in self._chunks for x in chunk.operands))

    def pairings(self, cache: Cache, name: str) -> list[Pairing | None]:
        """Of each chunk of a share. Only a team can make up for operands that are too small."""
        return pairings(self._shares[cache][name], self._variant.dtype.stored_as, name != "Share")

    @cached_property
    def _pairings(self) -> list[Pairing]:
        shares = ((cache, name) for cache, names in self._shares.items() for name in names)
        return [each for share in shares for each in self.pairings(*share) if each]

    @property
    def paired(self) -> list[Element]:
        """The types of codes that are converted two at a time."""
        return list(dict.fromkeys(x.codes.element for x in self._pairings if not x.offset))

    @property
    def has_offsets(self) -> bool:
        return any(each.offset for each in self._pairings)

    def together(self, share: Share) -> int:
        """How many rows a thread loads at once: a power of two."""
        words = _MANY_WORDS if self._variant.value_dim > 256 else _WORDS
        return 1 << max((words // share.words).bit_length() - 1, 0)

    @staticmethod
    def field_mask(element: Element) -> str:
        """Of a small float's sign and fields, in an f32."""
        return hex(1 << 31 | 2 ** (element.bits - 1) - 1 << 23 - element.fields.mantissa)

    def lack(self, element: Element) -> int:
        """A small float's fields, moved into an operand's, are this power of two too small."""
        return 0 if element.is_int or element.bits == 16 else self._own.bias - element.fields.bias

    def pair_of_power(self, exponent: int) -> str:
        return hex((self._own.bias + exponent << self._own.mantissa) * 0x10001)

    def field_shift(self, element: Element) -> int:
        """From a small float's fields to an operand's."""
        return self._own.mantissa - element.fields.mantissa

    def pair_mask(self, element: Element) -> str:
        """Of its sign and fields, in a pair of operands."""
        return hex((0x8000 | 2 ** (element.bits - 1) - 1 << self.field_shift(element)) * 0x10001)

    @property
    def types(self) -> tuple[DType, ...]:
        """Those whose conversions the source needs, beside the queries'."""
        if self._variant.scales_sums:
            return (DType.E4M3,)
        through_f16 = self.has_offsets or {Element.F16, Element.E4M3} & set(self.held)
        return (DType.F16,) if through_f16 else ()
