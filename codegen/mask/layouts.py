"""Choosing `Runs` for a mask: each order that its digits suggest is tried on a few tiles."""

from collections.abc import Callable, Iterator
from functools import cache
from math import gcd
from typing import Any

import numpy as np

from attnc.codegen.ir.evaluate import run
from attnc.codegen.ir.expressions import Along, Scope
from attnc.codegen.ir.statements import Function
from attnc.codegen.mask import visits
from attnc.codegen.mask.runs import MOST_STRIDE, Runs
from attnc.codegen.mask.search import Search
from attnc.codegen.mask.spans import period_of
from attnc.dsl.ir import Apply, Const, Expr, Op, walk

# The tiles that are tried, the lines of the tallest box, and the most periods tried.
_SAMPLES, _TALLEST, _MOST_PERIODS = (0.19, 0.43, 0.71), 128, 4
_LONGEST = 1 << 16
# Each trial runs the whole mask on thousands of keys, so one of more terms keeps the plain order.
_MOST_TERMS = 400
# Beside a run of consecutive keys, one that is copied key by key costs this much. So does a box.
_STRIDE_COST, _BOX_COST = 1.3, 1.1


def _periods(mask: Expr) -> list[int]:
    """Of the positions: `q // 48 % 16` has 768."""
    found, nodes = set(), list(walk(mask))
    for node in nodes if len(nodes) <= _MOST_TERMS else ():
        if (period := period_of(node)) and isinstance(node, Apply):
            x = node.args[0]
            if isinstance(x, Apply) and x.op is Op.FLOORDIV and isinstance(x.args[1], Const):
                period *= abs(int(x.args[1].value))
            found.add(period)
    return sorted(period for period in found if 1 < period <= _LONGEST // 4)[:_MOST_PERIODS]


def _options(periods: list[int], tokens: int) -> Iterator[Runs]:
    tallest = max(_TALLEST, tokens)
    for period in periods:
        heights = (1 << n for n in range(1, tallest.bit_length()))
        yield from (Runs(1, period, height) for height in heights if height < tokens)
        if period <= MOST_STRIDE:
            yield Runs(period)
            yield Runs(period, period, tallest)
    if len(periods) > 1 and 1 < (shared := gcd(*periods)) < periods[0]:
        yield Runs(min(shared, MOST_STRIDE), shared, tallest)


def runs_visited(
    search: Search, bounds: Function, runs: Runs, along: Along, tokens: int, length: int = _LONGEST
) -> int:
    """By a few tiles of `tokens` rows, in a request of `length`. Inputs count as unknown."""
    sizes, count = {"q_len": length, "kv_len": length, "k_stop": length}, 0
    functions = [bounds, search.test, *filter(None, [search.extremes, search.strided_test])]
    # With sizes of 0, a read gives 0.
    wanted = {"k_start", *(name for each in functions for name in each.names)}
    names: dict[str, Any] = {name: np.int32(sizes.get(name, 0)) for name in wanted}
    for table in (table for each in functions for table in each.tables):
        shape = [dim if isinstance(dim, int) else 0 for dim in table.dims]
        names[f"in_{table.name}"] = np.broadcast_to(np.zeros((), table.type.element), shape)
    for part in _SAMPLES:
        places = np.arange(tokens, dtype=np.int32) + int(part * length) // tokens * tokens
        rows = visits.in_order(runs, places, length)
        given = names | dict.fromkeys(("q", "t") if along == "k" else ("k",), rows)
        given["h"] = np.zeros_like(rows) if along == "k" else np.int32(0)
        count += len(visits.gathered(search, runs, given | run(bounds, given))[0])
    return count


def choose(
    mask: Expr, scope: Scope, bounds: Function, searching: Callable[[int], Search], tokens: int
) -> Runs:
    """`searching` takes a stride, and a tile has `tokens`."""
    searching, periods = cache(searching), _periods(mask)
    # The longest period may be half of a request, or one of its many lines.
    longest = max(periods, default=1)
    lengths = {max(2 * longest, _LONGEST // 16), min(max(16 * longest, _LONGEST // 4), _LONGEST)}

    @cache
    def cost(runs: Runs, length: int) -> float:
        count = runs_visited(searching(runs.stride), bounds, runs, scope.along, tokens, length)
        return count * _STRIDE_COST ** (runs.stride > 1) * _BOX_COST ** (runs.height > 1)

    def beside_plain(runs: Runs) -> float:
        return sum(cost(runs, length) / max(cost(Runs(), length), 1) for length in lengths)

    return min([Runs(), *_options(periods, tokens)], key=beside_plain) if periods else Runs()
