"""Which term of a mask hides most of the scores that are computed in vain."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.codegen.ir import evaluate
from attnc.codegen.ir.expressions import Scope, builtins
from attnc.codegen.ir.statements import function
from attnc.dsl.ir import Apply, Expr, Op, Variant, walk
from attnc.explain.survey import Sample


def to_blame(variant: Variant, sample: Sample, open_terms: list[Expr]) -> Expr | None:
    """Of terms that must all hold, the one that most often does not. Of those of which one must,
    the one whose keys bring in the emptiest tiles.
    """
    scope, unsolved = Scope(builtins(variant)), set(open_terms)

    def holds(term: Expr, sense: bool) -> NDArray[Any]:
        found = evaluate.run(function("term", "", holds=scope.lower(term)), sample.names)["holds"]
        return np.asarray(sample.exists & (found == sense))

    def hides(term: Expr, sense: bool, wasted: NDArray[Any]) -> int:
        return int(np.count_nonzero(wasted & ~holds(term, sense)))

    def brings(term: Expr, sense: bool, wasted: NDArray[Any]) -> int:
        # A tile with nothing visible is there for a term that the analysis could not decide.
        tiles = holds(term, sense).any((1, 2)) | (are_empty & (not unsolved.isdisjoint(walk(term))))
        return int(np.count_nonzero(wasted[tiles]))

    term, sense, seen = variant.mask, True, holds(variant.mask, True)
    wasted, are_empty = sample.exists & ~seen, ~seen.any((1, 2))
    if not wasted.any():
        return None
    while isinstance(term, Apply) and term.op in (Op.AND, Op.OR, Op.NOT):
        weigh = hides if (term.op is Op.AND) == sense else brings
        sense ^= term.op is Op.NOT
        term = term.args[int(np.argmax([weigh(arg, sense, wasted) for arg in term.args]))]
        wasted &= ~holds(term, sense)
    return term
