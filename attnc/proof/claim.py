"""A claim, and the terms that claims of several kinds are made of."""

from dataclasses import dataclass

import z3

from attnc.proof.stages import Stages
from attnc.proof.terms import Term, is_an_i32
from attnc.proof.tile import Names, Tile


@dataclass(frozen=True)
class Claim:
    text: str
    tile: Tile
    holds: Term


def ends(bounds: Names, kind: str) -> list[tuple[Term, Term]]:
    starts = (name for name in bounds if name.startswith(f"{kind}_lo"))
    return [(bounds[name], bounds[name.replace("_lo", "_hi")]) for name in starts]


def within(k: Term, intervals: list[tuple[Term, Term]]) -> Term:
    return z3.Or(*(z3.And(lo <= k, k < hi) for lo, hi in intervals), False)


def is_candidate(tile: Tile) -> Term:
    return within(tile.index, [(tile.names["k_start"], tile.names["k_stop"])])


def is_seen(stages: Stages, tile: Tile) -> Term:
    visible = tile.call(stages.visible)["seen"] if stages.visible else True
    return z3.And(is_candidate(tile), visible)


def are_sound(tile: Tile, bounds: Names) -> Term:
    """All that the claims about later stages assume of the intervals."""
    may, must, k_stop = ends(bounds, "may"), ends(bounds, "must"), tile.names["k_stop"]
    return z3.And(
        *(
            z3.And(lo >= 0, hi <= k_stop, z3.Or(lo < hi, z3.And(lo == 0, hi == 0)))
            for lo, hi in may
        ),
        *(z3.And(lo >= 0, is_an_i32(lo), is_an_i32(hi), hi <= k_stop) for lo, hi in must),
    )


def any_bounds(stages: Stages, tile: Tile) -> Names:
    bounds = {name: z3.Int(name) for name in stages.walk.bounds.results}
    tile.assume(are_sound(tile, bounds))
    return bounds
