"""What makes a walk right, as claims that are each small enough for z3.

Together: a key that some row sees lies in a may interval, the walk steps once on its tile, and the
tile test does not skip that. A tile that goes unmasked holds only keys that every row sees.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import z3

from attnc.codegen.lower import Lowered
from attnc.dsl.ir import INT_MAX
from attnc.proof.terms import Term, is_an_i32
from attnc.proof.tile import Names, Tile

# Every width that a target gives a tile of keys.
WIDTHS = (16, 32, 48, 64, 80, 128, 256, 512, 1024)
# A target whose width does not divide 2**31 reads no key past this.
_MOST_KEYS = 2**31 - 4096


@dataclass(frozen=True)
class Claim:
    text: str
    tile: Tile
    holds: Term


def claims(lowered: Lowered) -> Iterator[Claim]:
    yield from _of_intervals(lowered)
    for width in WIDTHS if lowered.variant.keys is None else ():
        yield from _of_steps(lowered, width)
        yield from _of_tile_test(lowered, width)


def _ends(bounds: Names, kind: str) -> list[tuple[Term, Term]]:
    starts = (name for name in bounds if name.startswith(f"{kind}_lo"))
    return [(bounds[name], bounds[name.replace("_lo", "_hi")]) for name in starts]


def _within(k: Term, intervals: list[tuple[Term, Term]]) -> Term:
    return z3.Or(*(z3.And(lo <= k, k < hi) for lo, hi in intervals), False)


def _is_candidate(tile: Tile) -> Term:
    return _within(tile.names["k"], [(tile.names["k_start"], tile.names["k_stop"])])


def _is_seen(lowered: Lowered, tile: Tile) -> Term:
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


def _of_intervals(lowered: Lowered) -> Iterator[Claim]:
    tile = Tile(lowered.variant)
    bounds = tile.call(lowered.walk.bounds)
    seen, live = _is_seen(lowered, tile), tile.call(lowered.walk.reached, **bounds)["live"]
    must = _within(tile.names["k"], _ends(bounds, "must"))
    yield Claim("every visible key is in a may interval", tile, z3.Implies(seen, live))
    yield Claim("every key of a must interval is visible", tile, z3.Implies(must, seen))
    yield Claim("only the request's keys are read", tile, z3.Implies(live, _is_candidate(tile)))
    yield Claim("intervals are in order or empty", tile, _are_sound(tile, bounds))


def _tile_of_keys(lowered: Lowered, width: int) -> tuple[Tile, Term]:
    """With the first key of the tile that holds `k`."""
    tile = Tile(lowered.variant)
    tile.names["TILE_KEYS"] = z3.IntVal(width)
    tile.assume(tile.names["k_stop"] <= (_MOST_KEYS if 2**31 % width else INT_MAX))
    first = tile.names["k"] / width * width
    tile.assume(first < tile.names["k_stop"])
    return tile, first


def _of_steps(lowered: Lowered, width: int) -> Iterator[Claim]:
    walk, (tile, first) = lowered.walk, _tile_of_keys(lowered, width)
    bounds = {name: z3.Int(name) for name in walk.bounds.results}
    tile.assume(_are_sound(tile, bounds))
    k, steps = tile.names["k"], tile.call(walk.steps, **bounds)

    def start(step: Term) -> Term:
        return tile.call(walk.tile_start, step=step, **steps)["k_first"]

    guesses = [k / width - skipped for name, skipped in steps.items() if name.startswith("skipped")]
    visited = z3.Or(*(z3.And(n >= 0, n < steps["steps"], start(n) == first) for n in guesses))
    live = tile.call(walk.reached, **bounds)["live"]
    yield Claim(f"tiles of {width} cover the may intervals", tile, z3.Implies(live, visited))

    step = z3.Int("step")
    follows = z3.Implies(
        z3.And(step >= 0, step + 1 < steps["steps"]), start(step) + width <= start(step + 1)
    )
    yield Claim(f"no tile of {width} is visited twice", tile, follows)

    interior = tile.call(walk.interior, k_first=first, **bounds)["interior"]
    must = _within(k, _ends(bounds, "must"))
    yield Claim(
        f"an interior tile of {width} is in a must interval", tile, z3.Implies(interior, must)
    )


def _of_tile_test(lowered: Lowered, width: int) -> Iterator[Claim]:
    if lowered.tile_test is None:
        return
    tile, first = _tile_of_keys(lowered, width)
    verdict, seen = tile.call(lowered.tile_test, k_first=first), _is_seen(lowered, tile)
    skips = f"the tile test skips no visible key in tiles of {width}"
    yield Claim(skips, tile, z3.Implies(seen, verdict["wanted"]))
    unmasks = f"the tile test unmasks no hidden key in tiles of {width}"
    yield Claim(unmasks, tile, z3.Implies(verdict["whole"], seen))
