"""How many ways a request's keys are split, and which steps of a walk fall to each split.

`room` relies on two bounds. No tile has more than `most_splits`. And a request's split items are at
most its part of the load, times the waves, times the workers.
"""

from attnc.codegen.ir.expressions import LENGTH
from attnc.codegen.ir.statements import Function
from attnc.codegen.ir.values import Prim
from attnc.codegen.mask.walk import TILE_KEYS
from attnc.codegen.work import machine as m
from attnc.codegen.work.requests import token_count
from attnc.codegen.work.survey import LOADS
from attnc.codegen.work.terms import (
    Like,
    Term,
    apply,
    ceil,
    divide_up,
    floor,
    integer,
    least,
    most,
    real,
    rule,
    term,
    to_float,
    where,
    whole,
)
from attnc.codegen.work.tiles import Tiles
from attnc.dsl.ir import INT_MAX, Variant

# A batch-invariant variant splits by a request's own lengths, whatever the load: one of up to
# OWN_TOKENS tokens gets a split for every OWN_KEYS keys, up to OWN_SPLITS.
OWN_TOKENS, OWN_KEYS, OWN_SPLITS = 4, 1024, 8

keys, mean_keys = integer("keys", LENGTH), real("mean_keys")
forced = integer("forced", LENGTH)  # splits; 0 lets the rules choose
tall_tiles, tall_most, tall_mean, short_most = map(real, LOADS)


def most_splits(variant: Variant) -> Term:
    return least(m.short_workers // variant.kv_heads + 3, m.short_workers)


def fair_splits(keys: Term, load: Term, items: Term, least_keys: Term, limit: Term) -> Term:
    """Rounding down keeps the splits of all tiles that are split at or below `items`."""
    return least(whole(keys / most(load / items, least_keys), 1), limit)


class Splitting:
    def __init__(self, tiles: Tiles, skips: bool) -> None:
        """`skips`: a tile test may skip most of the keys counted, so that waves are not known."""
        self.tiles, self.skips = tiles, skips
        self._variant, self._q_len = tiles.variant, token_count(tiles.variant, "q_len")

    def _rule(self, name: str, summary: str, splits: Term, piece: Like, kept: Like) -> Function:
        """`piece` is the keys of each split but the last, or 0 if they share evenly. The first
        `kept` tokens are not split. A part is one split's result for one token.
        """
        splits = where(forced > 0, forced, splits)
        piece, kept = (where((forced > 0) | splits.equals(1), 0, x) for x in (piece, kept))
        return rule(
            name,
            summary,
            splits=splits,
            piece=piece,
            whole_tokens=kept,
            parts=where(splits > 1, ((self._q_len - kept) * splits).within(*LENGTH), 0),
            listings=where(self._q_len > 0, where((piece > 0) | (kept > 0), 2, 1), 0),
        )

    def own(self) -> Function:
        count = where(self._q_len <= OWN_TOKENS, least(most(keys // OWN_KEYS, 1), OWN_SPLITS), 1)
        return self._rule("split_alone", "A request's splits, the same in any batch.", count, 0, 0)

    def _count(self, rows: Term) -> Term:
        return most(self.tiles.count(self._q_len, rows) * self._variant.kv_heads, 1)

    def _limit(self, rows: Term, spare: int) -> Term:
        """Past one item a worker, more splits of the same request would only lengthen its merge."""
        return least(most(m.short_workers // self._count(rows), 2) + spare, m.short_workers)

    def short(self, in_teams: bool) -> Function:
        """`in_teams`: the worker that ends a tile's last split merges them all."""
        limit, piece = self._limit(m.SHORT_ROWS, 0), term(0)
        if in_teams:  # merging should take no longer than walking one split
            rows = most(self._q_len * self._variant.group, 1)
            limit = least(limit, 1 + whole(apply(Prim.SQRT, 6.0 * keys / rows), 0))
        items = m.short_workers * m.SHORT_WAVES
        splits = fair_splits(keys, short_most, items, m.LEAST_KEYS, limit)
        if in_teams and self._variant.kv_dtype is not self._variant.dtype:
            # Workers that convert keep memory busy only if nearly all work, and so end together.
            span = most(1.06 * short_most / m.short_workers, 256)
            is_coarse = tall_tiles.equals(0) & (keys > span) & (splits < least(limit, 8))
            splits = where(is_coarse, most(whole(ceil(keys / (span + 128)), 1), splits), splits)
            piece = where(is_coarse, _piece(span, 128, splits), 0)
        name = "split_for_teams" if in_teams else "split_short"
        return self._rule(name, "Gives a short request its share of the workers.", splits, piece, 0)

    def tall(self) -> Function:
        alike = abs(tall_mean - keys * tall_tiles) <= 0.1 * tall_mean
        alike &= short_most <= 0.05 * tall_mean
        if self.skips:
            alike &= tall_tiles < m.tall_workers
        (splits, kept), (uneven, piece) = self._last_wave(), self._uneven()
        summary = "Splits a tall request only where it would end well after the others."
        chosen = where(alike, splits, uneven), where(alike, 0, piece), where(alike, kept, 0)
        return self._rule("split_tall", summary, *chosen)

    def _part_keys(self) -> Term:
        """Starting a tall item, or storing and merging its part, takes as long as so many keys."""
        filled = least(self._q_len * self._variant.group / m.TALL_ROWS, 1)
        return where(self._variant.value_dim > 256, 200, 150 + 300 * filled)

    def _last_wave(self) -> tuple[Term, Term]:
        """Tiles that are all alike run in waves. A thin last one may be split to fill it."""
        variant, q_len, rows = self._variant, self._q_len, m.TALL_ROWS
        waves = most(tall_tiles, 1) / m.tall_workers
        own = most(self.tiles.count(q_len, rows), 1)
        if variant.keys:
            kept = whole(q_len * floor(waves) / waves, 0)
        else:
            kept = most(whole(own * floor(waves) / waves, 0) * rows, 0) // variant.group
        kept = least(kept, q_len)
        rest = waves * self.tiles.count((q_len - kept).within(*q_len.value.range), rows) / own
        whole_waves = ceil(waves * self.tiles.count(kept, rows) / own - 0.001)
        fewest = whole(least(1 / most(rest, 1e-6), keys / (2 * m.TALL_KEYS)), 2)
        budget = m.TALL_WAVES * (keys * tall_tiles / most(tall_most, 1))

        best, best_time = term(1), 0.97 * ceil(waves) * keys
        for splits in (fewest + more for more in range(4)):
            parts = rest * splits
            part_waves = ceil(parts - 0.001)
            time = (whole_waves + part_waves / splits) * keys
            time += (part_waves - 0.5 + parts) * self._part_keys()
            fits = (rest > 0) & (parts <= budget) & (splits <= most_splits(variant))
            better = fits & (time < best_time)
            best, best_time = where(better, splits, best), where(better, time, best_time)
        return best, kept

    def _uneven(self) -> tuple[Term, Term]:
        workers, part_keys = m.tall_workers, self._part_keys()
        span = most((tall_mean + 1.5 * short_most) / workers, 256)
        budget = to_float(keys) * (workers * m.TALL_WAVES) / most(tall_most, 1)
        splits = whole(least(ceil(keys / (1.08 * span + part_keys)), budget), 1)
        splits = least(splits, self._limit(m.TALL_ROWS, 1))
        gain = keys - most(span, keys / splits)
        cost = (0.5 + 2.0 * self._count(m.TALL_ROWS) * splits / workers) * part_keys
        splits = where(gain < cost, 1, splits)
        return splits, where(mean_keys >= 0.75 * keys, _piece(span, m.TALL_KEYS, splits), 0)


def _piece(span: Term, step: Like, splits: Term) -> Term:
    """Whole spans go first, and what is left fills the gaps."""
    piece = ceil(span / step) * step
    left = keys - (splits - 1) * piece
    return where((left > 0) & (left < 0.8 * span), whole(piece, 0), 0)


def evenly() -> Function:
    """For an indexer, whose splits need no merge."""
    items = integer("items", (1, INT_MAX))
    splits = fair_splits(keys, real("load"), items, m.LEAST_KEYS, items)
    return rule("split_evenly", "Gives a tile its share of `items`.", splits=splits)


def share(has_pieces: bool) -> Function:
    steps, split = integer("steps", LENGTH), integer("split", (0, INT_MAX - 1))
    splits, piece = integer("splits", (1, INT_MAX)), integer("piece", (0, 2**30))
    each, spare = steps // splits, steps % splits
    begin, end = ((n * each + least(n, spare)).within(*LENGTH) for n in (split, split + 1))
    if has_pieces:
        size = divide_up(piece, Term(TILE_KEYS))
        first = least((split * size).within(*LENGTH), steps)
        last = where(split + 1 < splits, first + least(size, steps - first), steps)
        begin, end = where(piece > 0, first, begin), where(piece > 0, last, end)
    return rule("share", "The steps of a walk that fall to one split.", begin=begin, end=end)
