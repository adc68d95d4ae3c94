"""What makes a walk right, as claims that are each small enough for z3.

Together: a key that some row sees lies in a may interval, the walk steps once on its tile, and
neither the search nor the tile test skips that. A tile that goes unmasked holds only keys that
every row sees, and what takes the mask's place in the other tiles agrees with it.
"""

from collections.abc import Iterator

import z3

from attnc.codegen.ir.statements import Function, function
from attnc.codegen.ir.values import Axis, Prim, Value, ordered
from attnc.dsl.ir import INT_MAX
from attnc.proof.bits import of_bits
from attnc.proof.claim import Claim, any_bounds, are_sound, ends, is_candidate, is_seen, within
from attnc.proof.ranges import MOST_KEYS, of_key_order, of_search, of_token_order
from attnc.proof.stages import Stages
from attnc.proof.summaries import is_seen_by_summaries, of_leaves
from attnc.proof.terms import Term
from attnc.proof.tile import Tile

# Every width that a target gives a tile of keys.
WIDTHS = (*range(16, 193, 16), 256, 512, 1024)


def claims(stages: Stages) -> Iterator[Claim]:
    yield from _of_intervals(stages)
    yield _of_interior(stages)
    yield from _of_row_intervals(stages)
    yield from _of_speakers(stages)
    if stages.variant.keys is not None:
        return
    for width in WIDTHS:
        yield from _of_steps(stages, width)
    yield from of_key_order(stages)
    yield from of_token_order(stages)
    yield from of_leaves(stages)
    yield from of_search(stages)
    yield from of_tests(stages)
    yield from of_bits(stages)


def _of_intervals(stages: Stages) -> Iterator[Claim]:
    tile = Tile(stages.variant, stages.along)
    bounds = tile.call(stages.walk.bounds)
    seen, live = is_seen(stages, tile), tile.call(stages.walk.reached, **bounds)["live"]
    must = within(tile.index, ends(bounds, "must"))
    yield Claim("every visible key is in a may interval", tile, z3.Implies(seen, live))
    yield Claim("every key of a must interval is visible", tile, z3.Implies(must, seen))
    yield Claim("only the request's keys are read", tile, z3.Implies(live, is_candidate(tile)))
    yield Claim("intervals are in order or empty", tile, are_sound(tile, bounds))


def _any_tile(stages: Stages, narrowest: int) -> tuple[Tile, Term]:
    """With the first key of a tile of any width, that starts anywhere and holds `k`."""
    tile = Tile(stages.variant, stages.along)
    first, width, k = (
        tile.unknown("k_first"),
        tile.unknown("TILE_KEYS", narrowest, max(WIDTHS)),
        tile.index,
    )
    tile.assume(first <= k, k < first + width, first + width - 1 <= INT_MAX)
    return tile, first


def _of_interior(stages: Stages) -> Claim:
    """A listed key is a tile of one."""
    tile, _ = _any_tile(stages, 1)
    bounds, k = any_bounds(stages, tile), tile.index
    interior = tile.call(stages.walk.interior, **bounds)["interior"]
    must = within(k, ends(bounds, "must"))
    return Claim("an interior tile is in a must interval", tile, z3.Implies(interior, must))


def _of_row_intervals(stages: Stages) -> Iterator[Claim]:
    if stages.row_intervals is None:
        return
    tile = Tile(stages.variant, stages.along)
    inside = within(tile.index, ends(tile.call(stages.row_intervals), "seen"))
    seen = is_seen(stages, tile)
    yield Claim("a row's own intervals hold every key it sees", tile, z3.Implies(seen, inside))
    yield Claim("a row's own intervals hold no other key", tile, z3.Implies(inside, seen))


def _tile_of_keys(stages: Stages, width: int, origin: Term = 0) -> tuple[Tile, Term]:
    """With the first key of the tile that holds `k`."""
    tile = Tile(stages.variant, stages.along)
    tile.names["TILE_KEYS"] = z3.IntVal(width)
    ends_even = z3.And(2**31 % width == 0, origin == 0)
    tile.assume(z3.Or(ends_even, tile.names["k_stop"] <= MOST_KEYS))
    first = origin + tile.integers.quotient(tile.index - origin, width) * width
    tile.assume(first < tile.names["k_stop"])
    return tile, first


def _of_steps(stages: Stages, width: int) -> Iterator[Claim]:
    """A walk that may move its origin may put it at any key up to its first."""
    walk = stages.walk
    moves = stages.walks_one_interval
    origin = z3.Int("origin") if moves else 0
    tile, first = _tile_of_keys(stages, width, origin)
    bounds = any_bounds(stages, tile)
    if moves:
        tile.assume(tile.unknown("origin") >= 0, origin <= bounds["may_lo0"])
    moved = {name: end - origin for name, end in bounds.items() if name.startswith("may")}
    steps = tile.call(walk.steps, **moved)

    def start(step: Term) -> Term:
        return origin + tile.call(walk.tile_start, step=step, **steps)["k_first"]

    place = tile.integers.quotient(tile.index - origin, width)
    guesses = [place - skipped for name, skipped in steps.items() if name.startswith("skipped")]
    visited = z3.Or(*(z3.And(n >= 0, n < steps["steps"], start(n) == first) for n in guesses))
    live = tile.call(walk.reached, **bounds)["live"]
    yield Claim(f"tiles of {width} cover the may intervals", tile, z3.Implies(live, visited))

    step = z3.Int("step")
    follows = z3.Implies(
        z3.And(step >= 0, step + 1 < steps["steps"]), start(step) + width <= start(step + 1)
    )
    yield Claim(f"no tile of {width} is visited twice", tile, follows)


def of_tests(stages: Stages) -> Iterator[Claim]:
    """A scan's length is the tile's width, so a test that has one is proved width by width."""
    tests = {"tile": [stages.tile_test]} if stages.tile_test else {}
    if by_blocks := stages.block_test:
        tests["block"] = [by_blocks.blocks, by_blocks.rest]
    for name, parts in tests.items():
        scans = any(value.prim is Prim.SCAN for part in parts for value in part.values)
        for width in WIDTHS if scans else [None]:
            tile, first = _tile_of_keys(stages, width) if width else _any_tile(stages, 16)
            seen = is_seen_by_summaries(stages, tile)
            verdicts = (tile.call(part, k_first=first).values() for part in parts)
            wanted, whole = (z3.And(*each) for each in zip(*verdicts, strict=True))
            test_in, where = f"the {name} test", f" in tiles of {width}" if width else ""
            yield Claim(f"{test_in} skips no visible key{where}", tile, z3.Implies(seen, wanted))
            yield Claim(f"{test_in} unmasks no hidden key{where}", tile, z3.Implies(whole, seen))


def _of_row_alone(fn: Function) -> list[Value]:
    """The largest parts that vary by row alone. Rows that agree on them get the same results."""
    mixed = (value for value in ordered(*fn.results.values()) if value.axes != Axis.ROW)
    parts = (*fn.results.values(), *(arg for value in mixed for arg in value.args))
    return [part for part in dict.fromkeys(parts) if part.axes == Axis.ROW]


def _of_speakers(stages: Stages) -> Iterator[Claim]:
    """So any row of a block may speak for the others: for those of its head, if that is read."""
    if (test := stages.block_test) is None:
        return
    tile = Tile(stages.variant, stages.along)
    tile.names["TILE_KEYS"] = z3.Int("TILE_KEYS")
    speaker = tile.new_row()
    tile.assume(speaker["q"] / test.grain == tile.names["q"] / test.grain)
    if "h" in test.blocks.names:
        tile.assume(speaker["h"] == tile.names["h"])
    parts = function("", "", **{f"v{n}": v for n, v in enumerate(_of_row_alone(test.blocks))})
    own, spoken = tile.call(parts), tile.call(parts, **speaker)
    agree = z3.And(*(own[name] == spoken[name] for name in own), True)
    yield Claim("the block test cannot tell a block's rows apart", tile, agree)
