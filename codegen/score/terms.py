"""Choosing the terms of a score that are worth working out apart from it."""

from collections.abc import Iterable
from dataclasses import replace

from attnc.codegen.ir import build as b
from attnc.codegen.ir.hoisting import with_parameters
from attnc.codegen.ir.statements import Function, decided, function
from attnc.codegen.ir.values import SMOOTH, Axis, Prim, Value, ordered
from attnc.codegen.score.distance import Distance, sums, total
from attnc.codegen.score.rewriting import moves, names_of, outermost
from attnc.dsl.ir import Type

Parts = list[tuple[Value, Value]]

# Each takes registers for as long as an item, or a tile, lasts. Further terms stay in the score.
_MOST_STEADY, _MOST_TABLES = 4, 3
# In simple instructions on floats. A table's term costs each pair of a row and a key about two.
_DEAR, _WORTH_A_TABLE = 8, 6
_DEAR_PRIMS = frozenset(
    {Prim.LOAD, Prim.DIV, Prim.POW, Prim.SQRT, Prim.FLOORDIV, Prim.MOD, *SMOOTH}
)


def _cost(value: Value) -> int:
    """Of its last step."""
    if value.prim is Prim.PARAM:
        return _DEAR * str(value.data).startswith("in_")  # a number may be given in a tensor
    if value.prim in (Prim.QUOT, Prim.REM):
        return _WORTH_A_TABLE if value.args[1].is_const else _DEAR
    if value.prim in (Prim.CONST, Prim.NEG, Prim.ABS, Prim.TO_FLOAT):
        return 0
    return _DEAR if value.prim in _DEAR_PRIMS else 1 if value.type is Type.F32 else 2


def steady_terms(roots: Iterable[Value]) -> list[Value]:
    """The dear ones that neither a key nor a tile changes."""

    def is_steady(value: Value) -> bool:
        of_tile = {"k_anchor", "k_first", "k_last"}
        return _cost(value) >= _DEAR and not moves(value) and of_tile.isdisjoint(names_of(value))

    return outermost(roots, is_steady)[:_MOST_STEADY]


def hoist_steady(whole: Function) -> tuple[Function, list[Function]]:
    """`whole`, taking its steady terms as parameters, and a function of that name for each."""
    names = {v: f"steady{n}" for n, v in enumerate(steady_terms(whole.results.values()))}
    deciding, summary = decided(*whole.results.values()), "A term that a walk does not change."
    found = (
        replace(function(name, summary, term=v), feeds_decision=v in deciding)
        for v, name in names.items()
    )
    return with_parameters(whole, names), list(found)


def table_terms(logit: Value, by_head: bool) -> list[Value]:
    """The dear ones of the key alone or the distance alone, and of the head.

    Without `by_head`, a tile's rows may be of several heads, and only terms of the key are shared.
    """

    def is_shared(value: Value) -> bool:
        varying = {str(v.data) for v in ordered(value) if v.prim is Prim.PARAM and v.axes}
        varying -= {"h"} if by_head else set()
        if varying != {"k"} and not (by_head and varying == {"distance"}):
            return False
        return sum(_cost(v) for v in ordered(value) if moves(v)) >= _WORTH_A_TABLE

    return outermost([logit], is_shared)[:_MOST_TABLES]


def gathered(logit: Value, shared: list[Value], distance: Distance) -> tuple[Value | None, Parts]:
    """The first read by row and key, outside the `shared` terms, whose indices come apart."""

    def is_read_by_pair(value: Value) -> bool:
        by_pair = value.prim is Prim.LOAD and Axis.ROW | Axis.KEY in value.axes
        return by_pair and "s" not in names_of(value)

    for load in outermost([logit], lambda value: value in shared or is_read_by_pair(value)):
        if load not in shared and (parts := _index_parts(load, distance)):
            return load, parts
    return None, []


def _index_parts(load: Value, distance: Distance) -> Parts:
    """Each index of a read, unless it is negative, as a part by row plus a part by key."""
    parts = []
    for index in load.args[1:]:
        if index.prim is Prim.SELECT and index.args[0] is b.lt(index.args[2], 0):
            index = index.args[2]
        index = distance.spelled(index)
        terms = sums(index)[index]
        by_key = {term: n for term, n in terms.items() if moves(term)}
        if any(Axis.ROW in term.axes for term in by_key):
            return []
        parts.append((total({t: n for t, n in terms.items() if t not in by_key}), total(by_key)))
    return parts


def hoist_reads(score: Function | None) -> tuple[Function | None, dict[str, Function]]:
    """An indexer's score, and the reads that no key changes, by the parameter that each gives."""
    if score is None:
        return None, {}
    loads = outermost(score.results.values(), lambda v: v.prim is Prim.LOAD and not moves(v))
    names = {load: f"input{n}" for n, load in enumerate(loads[:_MOST_STEADY])}
    summary = "What the score reads whatever the key."
    reads = {name: function(f"read_{name}", summary, given=load) for load, name in names.items()}
    return with_parameters(score, names), reads
