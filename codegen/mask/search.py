"""Finding the keys that a tile of rows may see, where the mask's intervals do not say.

The rows are reduced to their extremes once. A range of keys is then judged in constant time,
whatever its width and however many rows there are, so a kernel judges many ranges at once, and
passes wide ones before it looks at narrow ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import POSITION, Scope
from attnc.codegen.ir.statements import Function, function
from attnc.codegen.ir.values import Axis
from attnc.codegen.mask import scans
from attnc.codegen.mask.extremes import Extremes
from attnc.codegen.mask.keysets import KeySet
from attnc.codegen.mask.spans import Span, Spans, is_square
from attnc.codegen.mask.summaries import JOB_ENTRIES
from attnc.codegen.mask.tables import Summaries
from attnc.codegen.mask.walk import CANDIDATES, may_parameters
from attnc.dsl.ir import COMPARISONS, Apply, Const, Expr, Op, operands, walk

# These take a range of rows and one of keys to a range that holds nothing more.
_LOSSLESS = COMPARISONS | {
    *(Op.ADD, Op.SUB, Op.NEG, Op.ABS, Op.MIN, Op.MAX, Op.FLOAT, Op.SQRT),
    *(Op.AND, Op.OR, Op.NOT, Op.SELECT),
}


@dataclass(frozen=True)
class Search:
    # Of a tile's rows. Across several passes over rows, keep the least of each `row_lo` and the
    # greatest of each `row_hi`. None if the tests need none.
    extremes: Function | None
    test: Function  # of the extremes, the may intervals, and the keys `k_first` to `k_last`
    strided_test: Function | None = None  # the same, of every `stride`-th key

    # Up to this width, a range gets a verdict from any summary.
    far = JOB_ENTRIES


def search(mask: Expr, scope: Scope, keys: KeySet, summaries: Summaries, stride: int = 1) -> Search:
    first, last = (b.param(name, POSITION, Axis.KEY) for name in ("k_first", "k_last"))
    top = b.maximum(b.minimum(last, b.sub(CANDIDATES.hi, 1)), first)
    reached = (b.both(b.le(part.lo, last), b.lt(first, part.hi)) for part in may_parameters(keys))
    reaches, rows = b.either(*reached), Extremes()
    inside = b.both(b.le(CANDIDATES.lo, first), b.lt(last, CANDIDATES.hi))

    def test(name: str, summary: str, stride: int) -> Function:
        every, some = Spans(scope, Span(first, top), None, summaries, rows, stride).of(mask)
        return function(name, summary, wanted=b.both(reaches, some), whole=b.both(inside, every))

    tests = [test("range_test", "Whether a row may see one of some keys, and all see all.", 1)]
    if stride > 1:
        tests += [test("strided_test", f"The same, of keys that lie {stride} apart.", stride)]
    terms = {name[len("row_lo") :] for test in tests for name in test.names if name in rows.results}
    used = {name: x for name, x in rows.results.items() if name[len("row_lo") :] in terms}
    summary = "The least and the greatest, over a tile's rows, of the terms that they decide."
    return Search(function("extremes", summary, **used) if used else None, *tests)


def can_search(scope: Scope, keys: KeySet, terms: Sequence[Expr], summaries: Summaries) -> bool:
    """Whether a search could find more than the intervals do. `terms` have no closed form."""
    ends = (b.param(name, POSITION, Axis.KEY) for name in ("k_first", "k_last"))
    spans = Spans(scope, Span(*ends), None, summaries, Extremes())
    return keys.coarse or not all(end.is_const for term in terms for end in spans.of(term))


def blurs(scope: Scope, terms: Sequence[Expr]) -> bool:
    """Whether asking each row could rule out keys that the rows' extremes let in."""

    def is_lossy(node: Expr) -> bool:
        if not (scope.moves(node) and scope.reads_row(node)):
            return False
        if not isinstance(node, Apply):
            return True
        scales = node.op in (Op.MUL, Op.DIV, Op.FLOORDIV, Op.SHL, Op.SHR)
        is_steady = scales and any(isinstance(arg, Const) for arg in operands(node))
        return not (node.op in _LOSSLESS or is_steady or is_square(node, scope))

    return any(scans.looks_up(term, scope) for term in terms) or any(map(is_lossy, walk(*terms)))
