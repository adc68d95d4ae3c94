"""Wide loads: the bytes of a row that one lane needs for its chunks of eight channels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd

import numpy as np

from attnc.codegen.cache.accesses import Access
from attnc.codegen.cache.reading import Channels, Reader, part_of
from attnc.dsl.elements import Element
from attnc.dsl.ir import WIDEST, Format

CHUNK = 8
_WORD = 4


@dataclass(frozen=True)
class Fetch:
    """Each of the first `lanes` loads `size` bytes from `start + (lane >> shift) * step`."""

    plane: int
    shift: int
    step: int
    lanes: int
    start: int
    size: int
    word: int = 0  # where they are held

    def unit(self, alignment: int) -> int:
        """The most that one access can move, from a row that starts on `alignment`."""
        return gcd(alignment, self.start, self.step, self.size)


@dataclass(frozen=True)
class Operand:
    """Where an access's element is held: for a chunk's first channel and, in a run, the next."""

    name: str
    element: Element
    bit: int
    is_run: bool


@dataclass(frozen=True)
class Chunk:
    first: int  # lane 0's first channel
    lanes: int  # that have one
    channels: Channels
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Share:
    """What each lane holds of a row. Its chunks lie `stride` channels after the previous lane's."""

    lanes: int
    stride: int
    fetches: tuple[Fetch, ...]
    chunks: tuple[Chunk, ...]

    @property
    def words(self) -> int:
        return max(each.word + -(-each.size // _WORD) for each in self.fetches)


def share(
    reader: Reader, firsts: Sequence[int], lanes: int, stride: int, apart: bool = False
) -> Share | None:
    """None unless, in every chunk, each access is one element or a run of eight."""
    format, found = reader.format, []
    for first in firsts:
        starts = np.arange(first, format.dim - CHUNK + 1, stride)[:lanes]
        channels = reader.operands(starts[:, None] + np.arange(CHUNK), apart)
        needs = [_need(each) for each in channels.accesses]
        if None in needs:
            return None
        found.append((Chunk(first, len(starts), channels, ()), [each for each in needs if each]))

    wanted = [fetch for _, needs in found for fetch, _ in needs]
    if not wanted:
        return None
    held: dict[Fetch, Fetch] = {}
    word = 0
    for fetch in dict.fromkeys(_widened(format, each, wanted) for each in wanted):
        held[fetch] = replace(fetch, word=word)
        word += -(-fetch.size // _WORD)

    def placed(need: Fetch, operand: Operand) -> Operand:
        fetch = held[_widened(format, need, wanted)]
        return replace(
            operand, bit=operand.bit + 8 * (_WORD * fetch.word + need.start - fetch.start)
        )

    chunks = (replace(x, operands=tuple(placed(*each) for each in needs)) for x, needs in found)
    return Share(lanes, stride, tuple(held.values()), tuple(chunks))


def _need(access: Access) -> tuple[Fetch, Operand] | None:
    part, table = part_of(access), access.table
    bits, firsts = part.element.bits, table[:, :1]
    is_run = not (table == firsts).all()
    if is_run and not (table == firsts + np.arange(CHUNK)).all():
        return None
    offsets, within = np.divmod(firsts[:, 0] * bits, 8)
    if (within != (0 if is_run else within[0])).any():
        return None
    lanes = np.arange(len(offsets))
    sharing = int((offsets == offsets[0]).sum())
    step = int(offsets[sharing] - offsets[0]) if sharing < len(lanes) else 0
    shift = sharing.bit_length() - 1 if step else 0
    if (offsets != offsets[0] + (lanes >> shift) * step).any():
        return None
    size = bits * CHUNK // 8 if is_run else max(bits // 8, 1)
    fetch = Fetch(part.plane, shift, step, len(lanes), part.offset + int(offsets[0]), size)
    return fetch, Operand(access.name, part.element, int(within[0]), is_run)


def _widened(format: Format, need: Fetch, wanted: Sequence[Fetch]) -> Fetch:
    """The widest aligned fetch around `need`, of bytes that are all wanted."""
    alike = (x for x in wanted if replace(x, start=need.start, size=need.size) == need)
    covered = {at for each in alike for at in range(each.start, each.start + each.size)}
    size = gcd(WIDEST, format.plane_alignment(need.plane), need.step)
    while size > need.size and need.start % need.size == 0:
        start = need.start - need.start % size
        if covered.issuperset(range(start, start + size)):
            return replace(need, start=start, size=size)
        size //= 2
    return need
