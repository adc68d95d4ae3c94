"""What makes a walk right, as claims that are each small enough for z3.

Together: a key that some row sees lies in a may interval, the walk steps once on its tile, and the
tile test does not skip that. A tile that goes unmasked holds only keys that every row sees, and
what takes the mask's place in the other tiles agrees with it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import z3

from attnc.codegen.ir.statements import Function, function
from attnc.codegen.ir.values import Axis, Value, ordered
from attnc.codegen.program import Program
from attnc.dsl.ir import INT_MAX
from attnc.proof.terms import Term, is_an_i32
from attnc.proof.tile import Names, Tile

# Every width that a target gives a tile of keys.
WIDTHS = (*range(16, 193, 16), 256, 512, 1024)
# A target reads no key past this if its tiles' width or origin lets one reach across 2**31.
_MOST_KEYS = 2**31 - 4096


@dataclass(frozen=True)
class Claim:
    text: str
    tile: Tile
    holds: Term


def claims(lowered: Program) -> Iterator[Claim]:
    yield from _of_intervals(lowered)
    yield _of_interior(lowered)
    yield from _of_row_intervals(lowered)
    yield from _of_speakers(lowered)
    for width in WIDTHS if lowered.variant.keys is None else ():
        yield from _of_steps(lowered, width)
        yield from _of_tests(lowered, width)


def _ends(bounds: Names, kind: str) -> list[tuple[Term, Term]]:
    starts = (name for name in bounds if name.startswith(f"{kind}_lo"))
    return [(bounds[name], bounds[name.replace("_lo", "_hi")]) for name in starts]


def _within(k: Term, intervals: list[tuple[Term, Term]]) -> Term:
    return z3.Or(*(z3.And(lo <= k, k < hi) for lo, hi in intervals), False)


def _is_candidate(tile: Tile) -> Term:
    return _within(tile.names["k"], [(tile.names["k_start"], tile.names["k_stop"])])


def _is_seen(lowered: Program, tile: Tile) -> Term:
    visible = tile.call(lowered.visible)["seen"] if lowered.visible else True
    return z3.And(_is_candidate(tile), visible)


def _are_sound(tile: Tile, bounds: Names) -> Term:
    """All that the claims about steps assume of the intervals."""
    may, must, k_stop = _ends(bounds, "may"), _ends(bounds, "must"), tile.names["k_stop"]
    return z3.And(
        *(
            z3.And(lo >= 0, hi <= k_stop, z3.Or(lo < hi, z3.And(lo == 0, hi == 0)))
            for lo, hi in may
        ),
        *(z3.And(lo >= 0, is_an_i32(lo), is_an_i32(hi), hi <= k_stop) for lo, hi in must),
    )


def _of_intervals(lowered: Program) -> Iterator[Claim]:
    tile = Tile(lowered.variant)
    bounds = tile.call(lowered.walk.bounds)
    seen, live = _is_seen(lowered, tile), tile.call(lowered.walk.reached, **bounds)["live"]
    must = _within(tile.names["k"], _ends(bounds, "must"))
    yield Claim("every visible key is in a may interval", tile, z3.Implies(seen, live))
    yield Claim("every key of a must interval is visible", tile, z3.Implies(must, seen))
    yield Claim("only the request's keys are read", tile, z3.Implies(live, _is_candidate(tile)))
    yield Claim("intervals are in order or empty", tile, _are_sound(tile, bounds))


def _any_bounds(lowered: Program, tile: Tile) -> Names:
    bounds = {name: z3.Int(name) for name in lowered.walk.bounds.results}
    tile.assume(_are_sound(tile, bounds))
    return bounds


def _of_interior(lowered: Program) -> Claim:
    """A tile of any width, that starts anywhere. A listed key is a tile of one."""
    tile = Tile(lowered.variant)
    bounds, k = _any_bounds(lowered, tile), tile.names["k"]
    first, width = tile.unknown("k_first"), tile.unknown("TILE_KEYS")
    tile.assume(first >= 0, first <= k, k < first + width)
    tile.assume(width <= max(WIDTHS), first + width - 1 <= INT_MAX)
    interior = tile.call(lowered.walk.interior, **bounds)["interior"]
    must = _within(k, _ends(bounds, "must"))
    return Claim("an interior tile is in a must interval", tile, z3.Implies(interior, must))


def _of_row_intervals(lowered: Program) -> Iterator[Claim]:
    if lowered.row_intervals is None:
        return
    tile = Tile(lowered.variant)
    inside = _within(tile.names["k"], _ends(tile.call(lowered.row_intervals), "seen"))
    seen = _is_seen(lowered, tile)
    yield Claim("a row's own intervals hold every key it sees", tile, z3.Implies(seen, inside))
    yield Claim("a row's own intervals hold no other key", tile, z3.Implies(inside, seen))


def _tile_of_keys(lowered: Program, width: int, origin: Term = 0) -> tuple[Tile, Term]:
    """With the first key of the tile that holds `k`."""
    tile = Tile(lowered.variant)
    tile.names["TILE_KEYS"] = z3.IntVal(width)
    ends_even = z3.And(2**31 % width == 0, origin == 0)
    tile.assume(z3.Or(ends_even, tile.names["k_stop"] <= _MOST_KEYS))
    first = origin + (tile.names["k"] - origin) / width * width
    tile.assume(first < tile.names["k_stop"])
    return tile, first


def _of_steps(lowered: Program, width: int) -> Iterator[Claim]:
    """A walk that may move its origin may put it at any key up to its first."""
    walk = lowered.walk
    moves = lowered.walks_one_interval
    origin = z3.Int("origin") if moves else 0
    tile, first = _tile_of_keys(lowered, width, origin)
    bounds = _any_bounds(lowered, tile)
    if moves:
        tile.assume(tile.unknown("origin") >= 0, origin <= bounds["may_lo0"])
    moved = {name: end - origin for name, end in bounds.items() if name.startswith("may")}
    steps = tile.call(walk.steps, **moved)

    def start(step: Term) -> Term:
        return origin + tile.call(walk.tile_start, step=step, **steps)["k_first"]

    place = (tile.names["k"] - origin) / width
    guesses = [place - skipped for name, skipped in steps.items() if name.startswith("skipped")]
    visited = z3.Or(*(z3.And(n >= 0, n < steps["steps"], start(n) == first) for n in guesses))
    live = tile.call(walk.reached, **bounds)["live"]
    yield Claim(f"tiles of {width} cover the may intervals", tile, z3.Implies(live, visited))

    step = z3.Int("step")
    follows = z3.Implies(
        z3.And(step >= 0, step + 1 < steps["steps"]), start(step) + width <= start(step + 1)
    )
    yield Claim(f"no tile of {width} is visited twice", tile, follows)


def _of_tests(lowered: Program, width: int) -> Iterator[Claim]:
    for name, test in ("tile", lowered.tile_test), ("block", lowered.block_test):
        if test is None:
            continue
        tile, first = _tile_of_keys(lowered, width)
        if isinstance(test, Function):
            verdict = tile.call(test, k_first=first)
            wanted, whole = verdict["wanted"], verdict["whole"]
        else:
            blocks, rest = (tile.call(part, k_first=first) for part in (test.blocks, test.rest))
            wanted = z3.And(blocks["some"], rest["wanted"])
            whole = z3.And(blocks["every"], rest["whole"])
        seen, where = _is_seen(lowered, tile), f"in tiles of {width}"
        yield Claim(f"the {name} test skips no visible key {where}", tile, z3.Implies(seen, wanted))
        yield Claim(f"the {name} test unmasks no hidden key {where}", tile, z3.Implies(whole, seen))


def _of_row_alone(fn: Function) -> list[Value]:
    """The largest parts that vary by row alone. Rows that agree on them get the same results."""
    mixed = (value for value in ordered(*fn.results.values()) if value.axes != Axis.ROW)
    parts = (*fn.results.values(), *(arg for value in mixed for arg in value.args))
    return [part for part in dict.fromkeys(parts) if part.axes == Axis.ROW]


def _of_speakers(lowered: Program) -> Iterator[Claim]:
    """So any row of a block may speak for the others: for those of its head, if that is read."""
    if (test := lowered.block_test) is None:
        return
    tile = Tile(lowered.variant)
    tile.names["TILE_KEYS"] = z3.Int("TILE_KEYS")
    speaker = tile.new_row()
    tile.assume(speaker["q"] / test.grain == tile.names["q"] / test.grain)
    if "h" in test.blocks.names:
        tile.assume(speaker["h"] == tile.names["h"])
    parts = function("", "", **{f"v{n}": v for n, v in enumerate(_of_row_alone(test.blocks))})
    own, spoken = tile.call(parts), tile.call(parts, **speaker)
    agree = z3.And(*(own[name] == spoken[name] for name in own), True)
    yield Claim("the block test cannot tell a block's rows apart", tile, agree)
