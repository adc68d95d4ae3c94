"""From each row's key intervals to a tile's walk: which tiles of keys it visits, and how.

Key tiles are aligned: tile `n` holds the keys from `n * TILE_KEYS`. A walk's steps count through
the tiles that touch a may interval, in order, each once. A target may move the origin, by taking
it off the intervals and adding it to each tile's start.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import LENGTH, POSITION, Scope
from attnc.codegen.ir.integers import floor_div, floor_mod
from attnc.codegen.ir.statements import Function, function
from attnc.codegen.ir.values import Axis, Prim, Value
from attnc.codegen.mask.keysets import Interval, KeySet, without_empty_ends
from attnc.codegen.mask.spans import Span, Spans
from attnc.codegen.mask.tables import Summaries
from attnc.dsl.ir import INT_MAX, Expr

TILE_KEYS = b.param("TILE_KEYS", (16, 1024))

# The request's candidates: 0 <= k_start, and k_stop <= kv_len.
CANDIDATES = Interval(b.param("k_start", LENGTH), b.param("k_stop", LENGTH))


@dataclass(frozen=True)
class Walk:
    bounds: Function  # of a tile's rows: its may and must intervals
    steps: Function  # of the may intervals: how many key tiles they touch, and where
    tile_start: Function  # of a step: its tile's first key
    reached: Function  # of a key: whether a may interval holds it
    interior: Function  # of a key tile: whether a must interval holds all of it
    may_count: int
    must_count: int
    # Of a tile's rows: the keys that all share, in each may interval whose ends both move. If none
    # is empty, the may intervals have no gaps. None if that cannot be told so.
    common: Function | None


def _named(prefix: str, parts: Sequence[Interval]) -> tuple[dict[str, Value], list[Interval]]:
    """The ends of `parts` as one function's results, and as the next one's parameters."""
    results: dict[str, Value] = {}
    params = []
    for index, part in enumerate(parts):
        lo, hi = f"{prefix}_lo{index}", f"{prefix}_hi{index}"
        results |= {lo: part.lo, hi: part.hi}
        params.append(Interval(b.param(lo, LENGTH), b.param(hi)))
    return results, params


def may_parameters(keys: KeySet) -> list[Interval]:
    """The results of `Walk.bounds`, as a later function takes them."""
    return _named("may", keys.may or [Interval(b.ZERO, b.ZERO)])[1]


def _for_some_row(part: Interval) -> Interval:
    """The hull of the rows' intervals, within the candidates. Empty, it is (0, 0)."""
    if not part.fixed_ends:
        part = without_empty_ends(part.meet(CANDIDATES))
    hull = Interval(b.over_rows(Prim.ROW_MIN, part.lo), b.over_rows(Prim.ROW_MAX, part.hi))
    if part.fixed_ends:
        hull = hull.meet(CANDIDATES)
    holds_keys = b.lt(hull.lo, hull.hi)
    return Interval(b.select(holds_keys, hull.lo, 0), b.select(holds_keys, hull.hi, 0))


def _for_every_row(part: Interval) -> Interval:
    common = Interval(b.over_rows(Prim.ROW_MAX, part.lo), b.over_rows(Prim.ROW_MIN, part.hi))
    return common.meet(CANDIDATES)


def _sorted(parts: list[Interval]) -> list[Interval]:
    for end in range(1, len(parts)):
        for at in range(end, 0, -1):
            x, y = parts[at - 1], parts[at]
            keep = b.le(x.lo, y.lo)
            parts[at - 1] = Interval(b.minimum(x.lo, y.lo), b.select(keep, x.hi, y.hi))
            parts[at] = Interval(b.maximum(x.lo, y.lo), b.select(keep, y.hi, x.hi))
    return parts


def _steps(may: list[Interval]) -> tuple[Function, Function]:
    """Each interval's run of steps starts where the tiles of the earlier ones stop."""
    results: dict[str, Value] = {}
    taken, next_tile = b.ZERO, b.ZERO
    for index, part in enumerate(_sorted(list(may))):
        first = b.maximum(floor_div(part.lo, TILE_KEYS), next_tile)
        last = floor_div(b.maximum(b.sub(part.hi, 1), 0), TILE_KEYS)
        next_tile = b.maximum(b.select(b.lt(0, part.hi), b.add(last, 1), 0), first)
        if index:
            results[f"from_step{index}"] = taken
        results[f"skipped{index}"] = b.sub(first, taken)
        taken = b.add(taken, b.sub(next_tile, first))

    step = b.param("step", POSITION, Axis.KEY)
    skipped = b.param("skipped0")
    for index in range(1, len(may)):
        reached = b.le(b.param(f"from_step{index}"), step)
        skipped = b.select(reached, b.param(f"skipped{index}"), skipped)
    start = b.mul(b.add(step, skipped), TILE_KEYS)
    summary = "How many key tiles the may intervals touch, and how many they skip before each run."
    return (
        function("steps", summary, steps=taken, **results),
        function("tile_start", "The first key of the tile at a step of the walk.", k_first=start),
    )


def walk(keys: KeySet, scope: Scope) -> Walk:
    nothing = [Interval(b.ZERO, b.ZERO)]
    may_results, may = _named("may", [_for_some_row(part) for part in keys.may] or nothing)
    must_results, must = _named("must", [_for_every_row(part) for part in keys.must])
    summary = "The keys that some row of a tile may see, and those that every row must."
    bounds = function("bounds", summary, **may_results, **must_results)

    loose = [part for part in keys.may if not (part.fixed_ends or keys.coarse)]
    common, _ = _named("common", [_for_every_row(part) for part in loose])

    k = scope.index
    reached = b.either(*(b.both(b.le(part.lo, k), b.lt(k, part.hi)) for part in may))
    first, last = _tile()
    inside = b.either(*(b.both(b.le(part.lo, first), b.lt(last, part.hi)) for part in must))
    return Walk(
        bounds,
        *_steps(may),
        function("reached", "Whether a key is one that the tile may read.", live=reached),
        function("interior", "Whether every row sees a whole key tile.", interior=inside),
        len(may),
        len(must),
        function("common", "The keys that all rows may see.", **common) if common else None,
    )


def row_intervals(keys: KeySet) -> Function | None:
    """None unless a row sees exactly the keys of its intervals."""
    may, must = ({(part.lo, part.hi) for part in parts} for parts in (keys.may, keys.must))
    if not may or may != must:
        return None
    results, _ = _named("seen", [part.meet(CANDIDATES) for part in keys.may])
    return function("row_intervals", "Exactly the keys that one row sees.", **results)


def listed_key(key_block: int) -> Function:
    """A row that lists N blocks walks N * key_block entries. `pick` is `entry`'s block."""
    pick, entry = b.param("pick", axes=Axis.KEY), b.param("entry", POSITION, Axis.KEY)
    # The last block below 2**31 may wrap, to keys that are negative and so holes too.
    exists = b.both(b.le(0, pick), b.le(pick, INT_MAX // key_block))
    k = b.select(exists, b.add(b.mul(pick, key_block), floor_mod(entry, key_block)), -1)
    return function("listed_key", "The key at an entry of a list of blocks; negative if none.", k=k)


def _tile() -> Span:
    first = b.param("k_first", POSITION, Axis.KEY)
    return Span(first, b.add(first, b.sub(TILE_KEYS, 1), (15, LENGTH[1])))


def tile_spans(scope: Scope, summaries: Summaries) -> Spans:
    first, last = _tile()
    last_candidate = b.minimum(last, b.maximum(b.sub(CANDIDATES.hi, 1), 0))
    return Spans(scope, Span(first, last_candidate), TILE_KEYS, summaries)


def tile_test(
    mask: Expr, scope: Scope, open_terms: Sequence[Expr], summaries: Summaries
) -> Function | None:
    """A finer verdict on each key tile of the walk; None if it could add nothing.

    `open_terms` are the conditions within `mask` that have no closed form.
    """
    spans = tile_spans(scope, summaries)
    if all(end.is_const for term in open_terms for end in spans.of(term)):
        return None
    return verdict(*spans.of(mask))


def verdict(every_key: Value, some_key: Value) -> Function:
    """A tile test, from what each row sees of a key tile."""
    first, last = _tile()
    whole = b.both(b.le(CANDIDATES.lo, first), b.lt(last, CANDIDATES.hi))
    return function(
        "tile_test",
        "Whether some row may see a key of each key tile, and whether every row sees all of it.",
        wanted=b.over_rows(Prim.ROW_ANY, some_key),
        whole=b.both(b.over_rows(Prim.ROW_ALL, every_key), whole),
    )
