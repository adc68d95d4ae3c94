"""Mask analysis: which keys a tile of queries can skip, and which it need not mask.

A kernel narrows the keys down in up to three stages, and may leave out either of the last two:

1. `walk`: intervals, solved in closed form.
2. `search`: ranges of keys against the extremes of the rows, with tables read from `summaries`.
3. `tile_test`: one tile of keys against each row, for what the extremes blur.

Where there is a search and no third stage, it may gather its tiles from `runs`.
"""

from dataclasses import dataclass

from attnc.codegen.ir.expressions import Scope
from attnc.codegen.ir.statements import Function
from attnc.codegen.mask import intervals, layouts, scans, search, tables, walk
from attnc.codegen.mask.keysets import KeySet
from attnc.codegen.mask.runs import Runs
from attnc.codegen.mask.search import Search
from attnc.codegen.mask.tables import Summaries
from attnc.codegen.mask.walk import Walk
from attnc.dsl.ir import Expr

# Boxes are shaped for a tile of this many rows, unless a target has its own number.
TILE_ROWS = 128


@dataclass(frozen=True)
class Analysis:
    keys: KeySet
    open_terms: list[Expr]  # the conditions within the mask that have no closed form
    walk: Walk
    summaries: Summaries
    search: Search | None = None
    tile_test: Function | None = None
    runs: Runs | None = None


def analyse(
    mask: Expr, scope: Scope, group: int, is_listed: bool, gathers: bool, rows: int = TILE_ROWS
) -> Analysis:
    """A token has `group` of a tile's `rows`. If keys are listed, there is nothing to search."""
    keys, terms = intervals.solve(mask, scope)
    walking = walk.walk(keys, scope)
    if is_listed:
        return Analysis(keys, terms, walking, {})
    summaries = tables.summarised(mask, scope)

    def searching(stride: int) -> Search:
        return search.search(mask, scope, keys, summaries, stride)

    can_search, blurs = search.can_search(scope, keys, terms, summaries), search.blurs(scope, terms)
    runs = None
    if gathers and (terms or keys.coarse) and not any(scans.looks_up(x, scope) for x in terms):
        runs = layouts.choose(mask, scope, walking.bounds, searching, max(rows // group, 1))
    # A stride makes a remainder the same for a whole tile, so nothing of it is blurred.
    if runs and (runs.stride > 1 or (can_search and not blurs)):
        return Analysis(keys, terms, walking, summaries, searching(runs.stride), None, runs)
    test = walk.tile_test(mask, scope, terms, summaries) if blurs or not can_search else None
    return Analysis(keys, terms, walking, summaries, searching(1) if can_search else None, test)
