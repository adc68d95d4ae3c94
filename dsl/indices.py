"""Which elements a format's expression reads, for each value of its one variable."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.dsl.folding import on_arrays
from attnc.dsl.ir import Apply, Builtin, Const, Expr, Op, Read, operands

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]


def in_order(root: Expr) -> list[Expr]:
    """Every node beneath `root`, once, after its operands."""
    done: dict[Expr, None] = {}
    stack = [(root, False)]
    while stack:
        expr, expanded = stack.pop()
        if expanded:
            done.setdefault(expr)
        elif expr not in done:
            stack += [(expr, True), *((each, False) for each in reversed(operands(expr)))]
    return list(done)


def known_values(root: Expr, places: Ints) -> dict[Expr, NDArray[Any]]:
    """Of each node that reads no part and no row, with the variable at each of `places`."""
    known: dict[Expr, NDArray[Any]] = {}
    for expr in in_order(root):
        if isinstance(expr, Const):
            known[expr] = np.full(places.shape, expr.exact)
        elif isinstance(expr, Builtin):
            known[expr] = places
        elif isinstance(expr, Apply) and all(arg in known for arg in expr.args):
            known[expr] = on_arrays(expr, [known[arg] for arg in expr.args])
    return known


def live_reads(root: Expr, places: Ints) -> dict[Read, Bools]:
    """At which places each read can matter: not on the other side of a condition that is known."""
    known = known_values(root, places)
    live = {root: np.ones(places.shape, np.bool_)}
    for expr in reversed(in_order(root)):
        shares = [live[expr]] * len(operands(expr))
        if isinstance(expr, Apply) and expr.op is Op.SELECT and expr.args[0] in known:
            condition = known[expr.args[0]]
            shares[1:] = live[expr] & condition, live[expr] & ~condition
        for operand, share in zip(operands(expr), shares, strict=True):
            live[operand] = live.get(operand, share) | share
    return {expr: where for expr, where in live.items() if isinstance(expr, Read)}
