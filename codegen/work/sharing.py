"""Requests whose tables start with the same pages, and whose queries then share tiles.

A segment is a range of keys that some requests, its members, hold in the same pages, and that
closed-form terms hide from none of their rows. So its tiles need no walk, and a mask only for other
terms. A member's rows fill at most half a tall tile. Its segments follow one another, a level each,
and it takes its other keys in slices of its own.

A planner finds segments in rounds. Requests are grouped by the page before a probe. Each finds how
far its table follows that of its group's leader, and `verdict` says whether the least of those ends
a segment. Then `cut` splits segments at the span that `time` likes best.

All that is a hint. A call uses a member's segments only if its own table and `sure` bear them out.

Times are in keys: that of a worker, at its share of memory, for a key of one KV head.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import LENGTH
from attnc.codegen.ir.statements import Function, function
from attnc.codegen.ir.values import Value
from attnc.codegen.mask.keysets import Interval, KeySet
from attnc.codegen.mask.walk import CANDIDATES
from attnc.codegen.work import machine as m
from attnc.codegen.work.splitting import fair_splits, most_splits
from attnc.codegen.work.terms import (
    Term,
    ceil,
    divide_up,
    flag,
    integer,
    least,
    most,
    real,
    rule,
    to_float,
    where,
    whole,
)
from attnc.dsl.ir import Input, Read, Variant, walk

MOST_REQUESTS, LEVELS, ROUNDS = 1024, 6, 12
# Segments start and stop on multiples of GRAIN keys, and have at least _LEAST.
GRAIN, _LEAST = 32, 128
# A key that another request has just read may come from the device's cache.
_REREAD, _WIDE_REREAD = 0.4, 0.7
# Of starting an item; of a member's check and merge; and of a call's having segments at all.
_ITEM_TIME, _MEMBER_TIME, _CALL_TIME = 150, 32, 300
# Each worker adds this to a call's time, divided by the channels of a key and its value. Over an
# H100's 132, that is 12 us.
_WORKER_TIME = 1000
# Segments hold up the prompts, whose waves may then end less evenly. This much of their time.
_PROMPTS_DELAY = 0.1
# Of merging one part of a row.
_PART_TIME = 1.5
# Rows are multiplied this many at a time.
_ROW_STEP = 64
# Of scratch, for the parts that tokens need before anything is split. Past that nothing is shared.
_MOST_WORDS = 2**24

_NOTHING = Interval(b.ZERO, b.ZERO)
_length, _tokens = integer("length", (0, m.MOST)), integer("tokens", (1, 2**20))
_members = integer("members", (1, MOST_REQUESTS))


@dataclass(frozen=True)
class Sharing:
    sure: Function
    seen: Function | None  # None if a row sees all of `sure`, so that tiles need no mask
    first_probe: Function
    weigh: Function
    verdict: Function
    cut: Function
    time: Function
    slices: Function
    room: Function
    sure_count: int
    seen_count: int
    heads_alike: int  # to `sure`
    further_tables: tuple[Input, ...]  # that a plan needs only if it is to share

    most_requests, levels, rounds, grain = MOST_REQUESTS, LEVELS, ROUNDS, GRAIN

    @property
    def functions(self) -> tuple[Function, ...]:
        """Those that a device calls. A host calls `room`."""
        finding = self.sure, self.first_probe, self.weigh, self.verdict
        return *finding, self.cut, self.time, self.slices, *filter(None, [self.seen])


def sharing(variant: Variant, keys: KeySet, survey: Function) -> Sharing | None:
    """None if the variant never shares."""
    # Where closed-form terms leave exactly the `may` intervals, those slots can be read.
    ends = [{(part.lo, part.hi) for part in parts} for parts in keys.both]
    is_masked = ends[0] != ends[1] and not keys.coarse
    parts = keys.may if is_masked else keys.must
    if variant.batch_invariant or variant.dense or variant.keys or not parts:
        return None
    sure = _intervals("sure", "Intervals in which a row's keys may be shared.", parts)
    seen = _intervals("seen", "Intervals that a row wholly sees.", keys.must or [_NOTHING])
    alike = variant.group if "g" in sure.names else variant.heads
    read = (node.input for node in walk(variant.mask) if isinstance(node, Read) and node.indices)
    return Sharing(
        sure=sure,
        seen=seen if is_masked else None,
        first_probe=_first_probe(),
        weigh=_weigh(variant, is_masked),
        verdict=_verdict(variant, is_masked),
        cut=_cut(variant),
        time=_time(variant),
        slices=_slices(variant),
        room=_room(variant),
        sure_count=len(parts),
        seen_count=len(keys.must),
        heads_alike=1 if "h" in sure.names else alike,
        further_tables=tuple(x for x in dict.fromkeys(read) if x not in survey.tables),
    )


def _intervals(name: str, summary: str, parts: Sequence[Interval]) -> Function:
    ends: dict[str, Value] = {}
    for n, part in enumerate(part.meet(CANDIDATES) for part in parts):
        ends |= {f"{name}_lo{n}": part.lo, f"{name}_hi{n}": part.hi}
    return function(f"{name}_keys", summary, **ends)


def _up(x: Term, step: Term | int) -> Term:
    return (divide_up(x, step) * step).within(*LENGTH)


def _first_probe() -> Function:
    """Windows that start near one another get the same probe, and so can meet."""
    lo, hi = integer("sure_lo", (0, m.MOST)), integer("sure_hi", (0, m.MOST))
    step = Term(b.const(GRAIN))
    for wider in 256, 1024, 4096, 16384:
        step = where(hi - lo >= 3 * wider, wider, step)
    probe = (divide_up(lo, GRAIN) + (step // GRAIN - 1)) // (step // GRAIN) * (step // GRAIN)
    return rule(
        "first_probe",
        "Where a request's first segment could start, and the key that it would have to reach.",
        start=_up(lo, GRAIN),
        probe=probe.times(GRAIN).plus(_LEAST),
    )


def _tiles(variant: Variant) -> Term:
    return divide_up(_tokens * variant.group, m.TALL_ROWS)


def _times(variant: Variant, is_masked: bool) -> tuple[Term, Term]:
    """Of a segment's keys for one KV head: in its tiles, and if each member read them.

    `worth` is 1 if the members wholly see them. Otherwise it is half the share that they see: alone
    they might skip the rest, and a mask doubles a tile's time.
    """
    length = to_float(_length)
    again = _WIDE_REREAD if variant.value_dim > 256 else _REREAD
    apart = length * (1 + again * (_members - 1))
    return length * _tiles(variant), apart * real("worth") if is_masked else apart


def _weigh(variant: Variant, is_masked: bool) -> Function:
    together, apart = _times(variant, is_masked)
    return rule("weigh", "The time of a segment, shared or not.", together=together, apart=apart)


def _verdict(variant: Variant, is_masked: bool) -> Function:
    """`reach` is how far the mean member follows the leader. Levels are few, so a segment that is
    a sliver of that is passed over, and its keys go to the smaller groups that come after it.
    """
    together, apart = _times(variant, is_masked)
    start, fair = integer("start", (0, m.MOST)), real("reach") / integer("levels_left", (1, LEVELS))
    pays = apart > together + (_ITEM_TIME * _tiles(variant) + _MEMBER_TIME * _members)
    is_taken = pays & (2.0 * _length >= fair)
    further = most(_length + GRAIN, whole(fair / GRAIN, 0, m.MOST // GRAIN) * GRAIN)
    return rule(
        "verdict",
        "Whether the keys that a whole group holds are a segment, and where to probe next.",
        is_taken=is_taken,
        probe=start.plus(where(is_taken, _length + _LEAST, further)),
    )


def _cut(variant: Variant) -> Function:
    tiles, steps = _tiles(variant), divide_up(_length, m.TALL_KEYS)
    splits = least(whole(ceil(_length / real("span")), 1), most(steps, 1))
    tile_rows = least(_up(divide_up(_tokens * variant.group, tiles), _ROW_STEP), m.TALL_ROWS)
    return rule(
        "cut",
        "A segment's tiles, which share its rows evenly, and its splits of at most `span` keys.",
        tiles=tiles,
        tile_rows=tile_rows,
        splits=splits,
        item_keys=ceil(steps / splits) * m.TALL_KEYS,
    )


def _time(variant: Variant) -> Function:
    """Segments go first, and requests' own keys fill the gaps. Those end unevenly, so the last
    segment should end well before them. A gain that is slight beside them is not trusted.
    `prompts` is the load of the requests that cannot share, for all KV heads.
    """
    heads, workers = variant.kv_heads, m.tall_workers
    own, together, apart = (real(name) * heads / workers for name in ("own", "together", "apart"))
    items = real("items") * heads / workers
    mean = together / items + _ITEM_TIME
    segments = most(real("longest") + _ITEM_TIME, ceil(items - 0.001) * mean)
    merging = real("most_splits") * (_PART_TIME * most(variant.group, 4))
    time = most(own + items * mean, segments + 0.35 * own) + merging + _CALL_TIME
    time += workers * (_WORKER_TIME / (variant.head_dim + variant.value_dim))
    time += _PROMPTS_DELAY * real("prompts") / workers
    summary = (
        "The time of a batch's smaller requests, and whether that is less than with no sharing."
    )
    return rule("time", summary, time=time, pays=time < 0.95 * own + apart)


def _slices(variant: Variant) -> Function:
    keys, start = integer("keys", (0, m.MOST)), integer("start", (0, m.MOST))
    own, tall = real("own"), flag("tall")
    load = where(tall, own + real("together"), own) * variant.kv_heads
    items = where(tall, 2 * m.tall_workers, m.short_workers)
    splits = fair_splits(keys, load, items, where(tall, 256, m.LEAST_KEYS), most_splits(variant))
    piece = most(_up(divide_up(keys, splits), GRAIN), GRAIN)
    later = least(keys, integer("later_keys", (0, m.MOST)))
    after = most(divide_up(later, piece), 1)
    before = where(start > 0, most(divide_up(least(keys - later, start), piece), 1), 0)
    return rule(
        "slices",
        "A member's own keys, in slices that count away from its segments: first those after them.",
        piece=piece,
        after=after,
        slices=after + before,
    )


def _room(variant: Variant) -> Function:
    given = integer("requests", LENGTH)
    requests = where(given > MOST_REQUESTS, 0, given).within(0, MOST_REQUESTS)
    each = m.TALL_ROWS // (2 * variant.group)
    tokens = least(integer("tokens", LENGTH), requests * each)
    most_parts = tokens.times(most_splits(variant))
    spare = least(2 * m.tall_workers * m.TALL_ROWS // variant.heads, most_parts)
    sliced = least(m.short_workers * least(m.short_tokens, 1024) // variant.kv_heads, most_parts)
    unsplit = least(tokens * (LEVELS + 3), _MOST_WORDS // (variant.heads * variant.value_dim))
    parts = unsplit + spare + sliced
    return rule(
        "sharing_room",
        "The most entries, each a token of a segment, and parts. `spare_parts` are for splitting.",
        seekers=requests,
        entries=least(tokens * LEVELS, parts),
        spare_parts=spare,
        parts=parts,
    )
