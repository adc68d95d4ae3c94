"""Sets of keys for one query row, as a few intervals with symbolic ends."""

from dataclasses import dataclass, replace
from enum import Flag, auto

from attnc.codegen.ir import build as b
from attnc.codegen.ir.values import Axis, Value
from attnc.dsl.ir import INT_MAX

# The cap keeps analysis linear in the mask's length, where a normal form would be exponential.
MOST_INTERVALS = 4

END = b.const(INT_MAX)


class Motion(Flag):
    """How an interval moves from one query to the next, apart from limits that all rows share."""

    UNKNOWN = 0
    SLIDES = auto()  # both ends move by one
    HOLDS_QUERY = auto()  # it contains k == q
    ANY = SLIDES | HOLDS_QUERY


@dataclass(frozen=True)
class Interval:
    """The keys `lo <= k < hi`. It may be empty, and its ends may lie outside the cache."""

    lo: Value
    hi: Value
    motion: Motion = Motion.UNKNOWN

    @property
    def fixed_ends(self) -> int:
        return sum(Axis.ROW not in end.axes for end in (self.lo, self.hi))

    @property
    def gapless(self) -> bool:
        """Whether the intervals of consecutive rows are sure to leave no gap between them."""
        return self.fixed_ends > 0 or bool(self.motion)

    def meet(self, other: "Interval") -> "Interval":
        motion = self._motion_in_meet & other._motion_in_meet
        return Interval(_later(self.lo, other.lo), b.minimum(self.hi, other.hi), motion)

    @property
    def _motion_in_meet(self) -> Motion:
        return Motion.ANY if self.fixed_ends == 2 else self.motion


def _later(x: Value, y: Value) -> Value:
    # No key is negative, so a start of 0 bounds nothing.
    return y if x is b.ZERO else x if y is b.ZERO else b.maximum(x, y)


@dataclass(frozen=True)
class KeySet:
    """Two unions of intervals: `may` holds every key of the set, and `must` only keys of it."""

    may: tuple[Interval, ...]
    must: tuple[Interval, ...]
    # Whether intervals of `may` were merged to meet the cap, letting in the keys between them.
    coarse: bool = False
    # Whether some part of the condition could not be solved, though others may have been.
    partial: bool = False

    @property
    def both(self) -> tuple[tuple[Interval, ...], tuple[Interval, ...]]:
        return self.may, self.must

    def moving(self, motion: Motion) -> "KeySet":
        return replace(self, may=tuple(replace(part, motion=motion) for part in self.may))


_ALL = (Interval(b.ZERO, END),)
UNKNOWN = KeySet(may=_ALL, must=(), partial=True)


def between(lo: Value, hi: Value) -> KeySet:
    parts = _tidy([Interval(lo, hi)])
    return KeySet(parts, parts)


def everything_if(condition: Value) -> KeySet:
    return between(b.ZERO, b.select(condition, END, 0))


def trusted_if(condition: Value, keys: KeySet) -> KeySet:
    """`keys` where `condition` holds, and nothing known elsewhere."""
    if condition is b.TRUE:
        return keys
    if not keys.may:
        return replace(keys, may=everything_if(b.negate(condition)).may, must=())
    first, *rest = keys.may
    widened = replace(
        first, lo=b.select(condition, first.lo, 0), hi=b.select(condition, first.hi, END)
    )
    must = [replace(part, hi=b.select(condition, part.hi, 0)) for part in keys.must]
    return replace(keys, may=_tidy([widened, *rest]), must=_tidy(must))


def intersection(x: KeySet, y: KeySet) -> KeySet:
    may = [p.meet(q) for p in x.may for q in y.may]
    must = [p.meet(q) for p in x.must for q in y.must]
    return _capped(may, must, x, y)


def union(x: KeySet, y: KeySet) -> KeySet:
    return _capped([*x.may, *y.may], [*x.must, *y.must], x, y)


def _capped(may: list[Interval], must: list[Interval], x: KeySet, y: KeySet) -> KeySet:
    parts = list(_tidy(may))
    coarse = x.coarse or y.coarse or len(parts) > MOST_INTERVALS
    while len(parts) > MOST_INTERVALS:
        parts.append(_hull(parts.pop(), parts.pop()))
    return KeySet(tuple(parts), _tidy(must)[:MOST_INTERVALS], coarse, x.partial or y.partial)


def without_empty_ends(part: Interval) -> Interval:
    """The same keys, with ends that a min of starts and a max of stops ignore when it is empty."""
    holds_keys = b.lt(part.lo, part.hi)
    return Interval(b.select(holds_keys, part.lo, END), b.select(holds_keys, part.hi, 0))


def _hull(x: Interval, y: Interval) -> Interval:
    x, y = without_empty_ends(x), without_empty_ends(y)
    return Interval(b.minimum(x.lo, y.lo), b.maximum(x.hi, y.hi))


def _tidy(parts: list[Interval]) -> tuple[Interval, ...]:
    """The same union, less intervals that are always empty or that share an end with another."""
    kept: list[Interval] = []
    for part in parts:
        if part.lo.hi <= 0:
            part = replace(part, lo=b.ZERO)
        if part.lo is b.ZERO and part.hi is END:
            return _ALL
        if part.hi.hi <= 0 or b.lt(part.lo, part.hi) is b.FALSE:
            continue
        for index, other in enumerate(kept):
            if other.lo is part.lo or other.hi is part.hi:
                kept[index] = Interval(b.minimum(other.lo, part.lo), b.maximum(other.hi, part.hi))
                break
        else:
            kept.append(part)
    return tuple(kept)
