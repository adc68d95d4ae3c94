"""Claims about the search, and about the orders in which runs take keys and tokens."""

from collections.abc import Iterator

import z3

from attnc.codegen.ir.expressions import POSITION
from attnc.codegen.ir.values import Prim
from attnc.codegen.mask.runs import RUN
from attnc.dsl.ir import Type
from attnc.proof.claim import Claim, any_bounds, ends, within
from attnc.proof.stages import Stages
from attnc.proof.summaries import is_seen_by_summaries
from attnc.proof.tile import Tile

# A target reads no key past this if a tile, or a band of runs, could then reach across 2**31.
MOST_KEYS = 2**31 - 4096


def of_search(stages: Stages) -> Iterator[Claim]:
    """Of a range of any width, that starts anywhere."""
    if (search := stages.search) is None:
        return
    if search.extremes:
        tile = Tile(stages.variant, stages.along)
        ints = [x for x in search.extremes.results.values() if x.type is Type.I32]
        own = [
            (x, tile.value(x.args[0] if x.prim in (Prim.ROW_MIN, Prim.ROW_MAX) else x))
            for x in ints
        ]
        holds = z3.And(*(z3.And(x.lo <= term, term <= x.hi) for x, term in own), True)
        yield Claim("the rows' extremes lie in their declared ranges", tile, holds)
    strided = search.strided_test, stages.runs.stride if stages.runs else 1
    for name, (test, stride) in ("search", (search.test, 1)), ("strided search", strided):
        if test is None:
            continue
        tile = Tile(stages.variant, stages.along)
        seen, bounds = is_seen_by_summaries(stages, tile), any_bounds(stages, tile)
        first, last, k = (
            *(tile.unknown(end, *POSITION) for end in ("k_first", "k_last")),
            tile.index,
        )
        tile.assume(first <= k, k <= last)
        tile.assume(*(end == first + stride * z3.FreshInt() for end in (k, last) if stride > 1))
        extremes = tile.extremes(search.extremes) if search.extremes else {}
        wanted, whole = tile.call(test, **bounds, **extremes).values()
        reached = z3.And(seen, within(k, ends(bounds, "may")))
        yield Claim(f"the {name} skips no visible key", tile, z3.Implies(reached, wanted))
        yield Claim(f"the {name} unmasks no hidden key", tile, z3.Implies(whole, seen))


def of_key_order(stages: Stages) -> Iterator[Claim]:
    """A band's runs have as many places as it has keys, so if each key has one, it has no other."""
    if (runs := stages.runs) is None or runs.first_key is None:
        return
    tile = Tile(stages.variant, stages.along)
    k = tile.index
    tile.assume(k < MOST_KEYS)
    place = k - k % runs.band + k % runs.stride * RUN
    past = k - tile.call(runs.first_key, place=place)["k_first"]
    holds = z3.And(past >= 0, past < RUN * runs.stride, past % runs.stride == 0)
    yield Claim("a band's runs hold each of its keys once", tile, holds)


def of_token_order(stages: Stages) -> Iterator[Claim]:
    """No two places of a band share a token, and none takes one from another band."""
    if (runs := stages.runs) is None or (token := runs.token) is None:
        return
    tile, band = Tile(stages.variant, stages.along), runs.period * runs.height
    count, places = tile.unknown("count"), [tile.unknown(name) for name in ("place", "other")]
    start = band * tile.integers.quotient(places[0], band)
    tile.assume(*(z3.And(start <= x, x < start + band, x < count) for x in places))
    # Two truths about division by an unknown, which is otherwise only sketched.
    times = z3.Function("times", *[z3.IntSort()] * 3)
    for division in (v for v in token.values if v.prim is Prim.QUOT and not v.args[1].is_const):
        for place in places:
            x, y = (tile.value(arg, place=place) for arg in division.args)
            quotient, rest = (tile.apply(prim, [x, y]) for prim in (Prim.QUOT, Prim.REM))
            tile.assume(x == times(quotient, y) + rest)
            tile.assume(z3.Implies(z3.And(x >= 0, x < y * runs.period), quotient < runs.period))
    own, other = (tile.call(token, place=place)["token"] for place in places)
    stays = z3.And(start <= own, own < start + band, own < count)
    yield Claim("each place takes a token of its own band", tile, stays)
    yield Claim(
        "no two places take one token", tile, z3.Implies(own == other, places[0] == places[1])
    )
