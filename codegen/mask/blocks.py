"""A faster tile test, for masks with terms that tell rows apart only by blocks of queries.

`table[h, q // 64, k // 64]` has one verdict for 64 queries, so a few rows can speak for a tile's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd

from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import Scope
from attnc.codegen.ir.statements import Function, function
from attnc.codegen.mask.tables import Summaries
from attnc.codegen.mask.walk import tile_spans, verdict
from attnc.dsl.ir import Apply, Builtin, Const, Expr, Op, operands, walk

# Smaller blocks would spare little. A term that reads no query gets the largest.
_LEAST_GRAIN, _MOST_GRAIN = 16, 1024


@dataclass(frozen=True)
class BlockTest:
    """A tile is wanted, or whole, if both functions say so."""

    grain: int  # queries with the same `q // grain` get the same verdict from `blocks`
    key_grain: int  # likewise, of keys
    blocks: Function  # of one row and a key tile, for the terms that go by blocks
    rest: Function  # the tile test of the other terms


def _terms(mask: Expr) -> Iterator[Expr]:
    pending = [mask]
    while pending:
        term = pending.pop()
        if isinstance(term, Apply) and term.op is Op.AND:
            pending += reversed(term.args)
        else:
            yield term


def grain(name: str, *roots: Expr) -> int:
    """The largest size of aligned blocks within which `roots` do not change with that built-in."""
    found = _MOST_GRAIN
    for node in walk(*roots):
        for place, operand in enumerate(operands(node)):
            if not (isinstance(operand, Builtin) and operand.name == name):
                continue
            last = operands(node)[-1]
            if place or not isinstance(node, Apply) or not isinstance(last, Const):
                return 1
            if node.op is Op.FLOORDIV and last.value > 0:
                found = gcd(found, int(last.value))
            elif node.op is Op.SHR:
                found = gcd(found, 1 << int(last.value) % 32)
            else:
                return 1
    return found


def block_test(
    mask: Expr, scope: Scope, open_terms: Sequence[Expr], summaries: Summaries
) -> BlockTest | None:
    """None unless one of the terms that `and` joins at the mask's top goes by blocks."""
    by_blocks: list[Expr] = []
    others: list[Expr] = []
    unsolved = set(open_terms)
    for term in _terms(mask):
        coarse = "t" not in scope.builtins_of(term) and grain("q", term) >= _LEAST_GRAIN
        (by_blocks if coarse and not unsolved.isdisjoint(walk(term)) else others).append(term)
    spans = tile_spans(scope, summaries)
    every, some = (b.both(*(spans.of(term)[end] for term in by_blocks)) for end in (0, 1))
    if some.is_const:
        return None
    summary = "Whether the terms that go by blocks let a row see some of a key tile, and all of it."
    return BlockTest(
        grain("q", *by_blocks),
        grain("k", *by_blocks),
        function("block_test", summary, some=some, every=every),
        verdict(*(b.both(*(spans.of(term)[end] for term in others)) for end in (0, 1))),
    )
